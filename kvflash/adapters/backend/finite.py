"""The check that keeps KV with NaN or infinity out of a store, and out of an engine."""

from kvflash.core.finite import is_finite

__all__ = ["is_finite"]
