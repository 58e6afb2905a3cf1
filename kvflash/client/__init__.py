"""The one data path, and the two faces on it. May import `server` and the layers below that."""
