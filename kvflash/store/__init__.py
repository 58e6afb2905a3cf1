"""The store and its two fronts. May import `log`, `policy`, `io` and `core`."""
