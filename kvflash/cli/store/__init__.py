"""The commands that run, inspect and change a store."""
