"""kvflash as an L2 adapter of LMCache. docs/lmcache.md has the configuration."""

from kvflash.adapters.versions import warn_if_untested

# First, since another release may fail at the import below, or before the adapter is made.
warn_if_untested("lmcache")

from kvflash.adapters.lmcache.adapter import KVFlashAdapter  # noqa: E402

__all__ = ["KVFlashAdapter"]
