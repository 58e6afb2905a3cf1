"""The commands that size a store from a log of requests. May import `sizing`, but no torch."""
