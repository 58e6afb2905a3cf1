"""The commands, a file for each. May import anything."""
