"""The commands that run a model. May import `adapters`, and torch only once a command runs."""
