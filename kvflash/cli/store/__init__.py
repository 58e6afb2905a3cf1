"""The commands that run, inspect and change a store.

May import only those parts of the store that the import contracts in pyproject.toml list.
"""
