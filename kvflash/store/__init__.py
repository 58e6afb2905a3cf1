"""`BlockStore`, the local store, and its async and blocking APIs. May import volume and below."""
