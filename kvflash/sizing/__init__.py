"""Sizing a store: traces, their replay, and the costing model. It uses a store as commands do."""
