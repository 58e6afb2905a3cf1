"""Sizing a store: traces, their replay, and the costing model. May import `store` and below."""
