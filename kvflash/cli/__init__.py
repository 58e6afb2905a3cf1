"""The commands: `main` starts them, and the folders hold the subcommands. May import anything."""
