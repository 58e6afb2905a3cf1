"""Eviction policies: pure logic, no I/O. May import `core`."""

from kvflash.policy.base import EvictionAction, EvictionDestination, EvictionPolicy, TierView

__all__ = ["EvictionAction", "EvictionDestination", "EvictionPolicy", "TierView"]
