"""The interface between a tier and its eviction policy."""

import abc
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


class EvictionDestination(enum.Enum):
    FLASH = "flash"
    DISCARD = "discard"


@dataclass(frozen=True)
class EvictionAction:
    keys: Sequence[bytes]
    """The first is the first to go. The tier may take fewer than it is offered."""
    destination: EvictionDestination


class TierView(Protocol):
    """What a policy can see of its tier."""

    @property
    def capacity_bytes(self) -> int:
        """How much the policy may keep."""

    def now(self) -> float:
        """The store's clock, in seconds."""

    def size(self, key: bytes) -> int:
        """A block's bytes; 0 once it has left the tier."""


class EvictionPolicy(abc.ABC):
    """Chooses what one tier gives up. Calls come one at a time, from any thread.

    A key is tracked from `on_keys_created` until `on_keys_removed`, which is also called for
    each key that the tier takes from an eviction action. Keys come in chain order, head first.
    """

    tier: TierView
    destination: EvictionDestination = EvictionDestination.DISCARD

    def attach(self, tier: TierView) -> None:
        """Called once, before all else."""
        self.tier = tier

    def register_eviction_destination(self, destination: EvictionDestination) -> None:
        """Where the tier sends what is evicted: the next tier, or nowhere."""
        self.destination = destination

    @abc.abstractmethod
    def on_keys_created(self, keys: Sequence[bytes]) -> None: ...

    @abc.abstractmethod
    def on_keys_touched(self, keys: Sequence[bytes]) -> None:
        """The tracked keys of one chain were used. A put ends with this call, for its chain."""

    @abc.abstractmethod
    def on_keys_removed(self, keys: Sequence[bytes]) -> None: ...

    @abc.abstractmethod
    def get_eviction_actions(self, expected_ratio: float) -> list[EvictionAction]:
        """About `expected_ratio` of the tracked keys, and at least one if there is any."""

    def admit(self, keys: Sequence[bytes]) -> int:
        """How many leading keys of a put's chain flash should have. Later new ones are dropped.

        Each put starts with this call, for its whole chain.
        """
        return len(keys)

    def lifetime_classes(self, keys: Sequence[bytes]) -> Sequence[int]:
        """From 0 to 3 for each block that flash is about to write or move.

        Blocks of one class share segments. Compaction is cheap if they are evicted together.
        """
        return [0] * len(keys)
