"""The drives of a store together: membership, shares, striping and resizing. May import log."""
