"""kvflash beside each engine's own disk tiers. docs/tiers.md has the method and the figures."""
