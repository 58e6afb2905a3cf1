"""kvflash as an L2 adapter of LMCache. docs/lmcache.md has the configuration."""

from kvflash.adapters.versions import warn_if_untested

# Warn first: with an untested release, the import below may fail.
warn_if_untested("lmcache")

from kvflash.adapters.lmcache.adapter import KVFlashAdapter  # noqa: E402

__all__ = ["KVFlashAdapter"]
