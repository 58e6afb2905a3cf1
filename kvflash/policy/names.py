"""The built-in policies, by name."""

from collections.abc import Callable

from kvflash.policy.adaptive import AdaptivePolicy
from kvflash.policy.arc import ArcPolicy
from kvflash.policy.base import EvictionPolicy
from kvflash.policy.fifo import FifoPolicy
from kvflash.policy.lfu import LfuPolicy
from kvflash.policy.lru import LruPolicy
from kvflash.policy.lru_k import LruKPolicy
from kvflash.policy.random import RandomPolicy
from kvflash.policy.size import SizePolicy

POLICIES: dict[str, Callable[[], EvictionPolicy]] = {
    "lru": LruPolicy,
    "fifo": FifoPolicy,
    "lfu": LfuPolicy,
    "random": RandomPolicy,
    "size": SizePolicy,
    "lru-k": LruKPolicy,
    "arc": ArcPolicy,
    "adaptive": AdaptivePolicy,
}
