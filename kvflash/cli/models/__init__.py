"""The commands that run a model on a store."""
