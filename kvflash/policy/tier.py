"""A tier: an index, and the policy that chooses what it gives up."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from kvflash import _native
from kvflash.core.units import whole_pages
from kvflash.policy import EvictionDestination, EvictionPolicy
from kvflash.policy.adaptive import AdaptivePolicy
from kvflash.policy.lru import LruPolicy

logger = logging.getLogger("kvflash")

T = TypeVar("T")

STEP_KEYS = 2048  # Small enough not to keep the GIL from an event loop for long.
# The callback for each kind of change in the journal, in the order of `native/index/index.h`.
_CALLBACKS = (
    "on_keys_created",
    "on_keys_created",  # The policy had given the block up, but it was used before it went.
    "on_keys_touched",
    "on_keys_removed",
    "on_keys_removed",
    None,  # A block that the policy had given up has now gone.
)


def to_ns(seconds: float) -> int:
    """Clamped to what the index and the format can hold, in case the clock is wrong."""
    return int(min(max(0, seconds * 1e9), 2**62))


def predicts_lifetimes(policy: EvictionPolicy | None) -> bool:
    own = getattr(type(policy), "lifetime_classes", None)
    return own not in (None, EvictionPolicy.lifetime_classes)


def _streams_of(lifetime_classes: list[int], moved: bool) -> list[int]:
    return [(2 * each + moved) % _native.STREAMS for each in lifetime_classes]


class Tier:
    """Any thread may call. It is also the `TierView` that its policy gets.

    The index keeps a journal of its changes, which `notify` plays to the policy. So the policy
    hears of them in order, whichever threads made them. The adaptive policy reads it natively.
    """

    def __init__(
        self,
        index: _native.Index,
        capacity_bytes: int,
        clock: Callable[[], float],
        policy: EvictionPolicy | None = None,
        destination: EvictionDestination = EvictionDestination.DISCARD,
    ) -> None:
        """Without a policy, it evicts in the index's own order of use."""
        self.index = index
        self.capacity_bytes = capacity_bytes
        self.now = clock
        self._lru = LruPolicy(index)
        self._policy = policy
        self._lock = threading.RLock()
        # The adaptive policy is called natively, without the lock, since each such call is atomic.
        # A subclass of it is not, because that would skip the callbacks that it overrides.
        self.adaptive = policy.native if type(policy) is AdaptivePolicy else None
        if policy is None:
            return
        if hasattr(policy, "attach"):
            policy.attach(self)
        policy.register_eviction_destination(destination)
        if self.adaptive:
            self.adaptive.restore(index)
        else:
            keys = index.packed_keys()
            for at in range(0, len(keys), 32):  # One by one: a list would pass for a chain.
                policy.on_keys_created([bytes(keys[at : at + 32])])
        index.start_journal()

    def now_ns(self) -> int:
        return to_ns(self.now())

    def size(self, key: bytes) -> int:
        return self.index.size_of(key) or 0

    def touch(self, chain: _native.Chain) -> None:
        if adaptive := self.adaptive:
            adaptive.touch_in(self.index, chain, self.now_ns())
        else:
            self.index.touch(chain, self.now_ns())
            self.notify()

    def notify(self) -> None:
        if adaptive := self.adaptive:
            adaptive.follow(self.index)
        elif self._policy is not None:
            self._consult(self._play_journal)

    def admit(self, chain: _native.Chain) -> int:
        """How many leading keys of a put the policy wants."""
        if adaptive := self.adaptive:
            return adaptive.admit_to(self.index, chain, self.capacity_bytes, self.now_ns())
        if not hasattr(self._policy, "admit"):
            return len(chain)
        self.notify()
        return self._consult(lambda policy: int(policy.admit(chain.to_list())))

    def streams(self, keys: Sequence[bytes], moved: bool) -> list[int]:
        """Blocks of one stream share segments, and are expected to die together."""
        if self.predicts_lifetimes:
            classes = self._consult(lambda policy: list(map(int, policy.lifetime_classes(keys))))
            if len(classes) == len(keys):
                return _streams_of(classes, moved)
        return [int(moved)] * len(keys)

    def put_streams(self, chain: _native.Chain, start: int) -> list[int]:
        """Like `streams`, for the keys of a put from `start` on."""
        if adaptive := self.adaptive:
            return _streams_of(adaptive.lifetime_classes(chain, start), moved=False)
        return self.streams(chain.to_list()[start:], moved=False)

    @property
    def predicts_lifetimes(self) -> bool:
        return predicts_lifetimes(self._policy)

    @property
    def judges_puts(self) -> bool:
        """Whether the policy has a say in which blocks are written, or where."""
        admit = getattr(type(self._policy), "admit", None)
        return self.predicts_lifetimes or admit not in (None, EvictionPolicy.admit)

    def make_room(self, nbytes: int) -> None:
        """Marks blocks as evictable until `nbytes` more fit the capacity."""
        while (excess := self.index.kept_bytes + nbytes - self.capacity_bytes) > 0:
            if not self.mark_victims(excess):
                return

    def mark_victims(self, nbytes: int) -> bool:
        """Marks about this much more as evictable. False if the policy has no victims left."""
        with _native.Locked(self._lock):
            evictable = self.index.mark_evictable(_native.Chain(self.victims(nbytes)))
            self.notify()
        return bool(evictable)

    def victims(self, nbytes: int) -> list[bytes]:
        """What the policy would give up next, up to about `nbytes`."""
        self.notify()
        return self._consult(lambda policy: self._victims_of(policy, nbytes))

    def _victims_of(self, policy: EvictionPolicy, nbytes: int) -> list[bytes]:
        ratio = min(
            nbytes / max(self.index.kept_bytes, nbytes, 1),
            STEP_KEYS / max(1, self.index.unmarked_count),
        )
        victims: list[bytes] = []
        while True:
            for action in policy.get_eviction_actions(ratio):
                for key in action.keys:
                    if nbytes <= 0:
                        return victims
                    victims.append(key)
                    nbytes -= whole_pages(self.size(key))
            if victims or not 0 < ratio < 1:
                return victims
            ratio = min(1.0, 2 * ratio)  # The policy may have rounded its share down to none.

    def _play_journal(self, policy: EvictionPolicy) -> None:
        for change, keys in self.index.take_journal():
            if callback := _CALLBACKS[change]:
                getattr(policy, callback)(keys)

    def _consult(self, question: Callable[[EvictionPolicy], T]) -> T:
        """Asks the policy. If it raises, LRU replaces it, which costs hits but not the server.

        Ctrl-C inside a policy counts too, since its state may then be half changed.
        """
        with _native.Locked(self._lock):
            if self._policy is not None:
                try:
                    return question(self._policy)
                except BaseException as error:
                    self._policy = self.adaptive = None
                    self.index.stop_journal()
                    logger.exception("kvflash: the eviction policy failed, so LRU takes over")
                    if not isinstance(error, Exception):
                        raise
            return question(self._lru)
