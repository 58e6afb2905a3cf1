"""kvflash as an L2 adapter of LMCache. docs/lmcache.md has the configuration."""

from kvflash.adapters.lmcache.adapter import KVFlashAdapter

__all__ = ["KVFlashAdapter"]
