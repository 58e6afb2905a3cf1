"""The learned policy: `runs` holds the chains, `classes` sorts them, `hazards` learns."""

from kvflash.policy.adaptive.policy import AdaptivePolicy

__all__ = ["AdaptivePolicy"]
