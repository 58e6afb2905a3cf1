"""The commands that size a store from a log of requests."""
