"""Sizing a store: traces, their replay, and the model of costs.

May import `core`, `policy` and the store's public API, but no adapter and no command.
"""
