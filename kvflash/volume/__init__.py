"""A store's drives together: membership, shares, striping, resizing. May import log and policy."""
