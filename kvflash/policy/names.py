"""The built-in policies, by name."""

from collections.abc import Callable

from kvflash.policy.base import EvictionPolicy
from kvflash.policy.lru import LruPolicy

POLICIES: dict[str, Callable[[], EvictionPolicy]] = {
    "lru": LruPolicy,
}
