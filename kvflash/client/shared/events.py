"""A client's stream of events, which stays right when the server is replaced."""

import functools
import threading
import time

from kvflash import _native
from kvflash.client.interface import BlockEvent
from kvflash.client.shared.connector import Connector
from kvflash.client.shared.link import Link, UnavailableError, body_of, fields_of
from kvflash.client.shared.requests import Requests
from kvflash.core.loop_limit import time_left_s
from kvflash.io.waiting import BLOCKING, run_blocking
from kvflash.policy.tier import STEP_KEYS
from kvflash.server.protocol import Op

_REPLY_TIMEOUT_S = 0.25
# Each listing of the store happens this much later, in the mirror's time, than the one before.
_LISTING_NS = 1 << 40


class SharedEvents:
    """It plays the server's events to a mirror of the index, and gives that mirror's events.

    A new server lists all blocks again. Those that the mirror has already give no event, and those
    that the listing has left out then expire.
    """

    def __init__(self, connector: Connector, requests: Requests, number: bytes) -> None:
        self._connector = connector
        self._requests = requests
        self._body = body_of(number)
        self._mirror = _native.Index()
        self._watcher = _native.Watcher(self._mirror, None)
        self._watcher.take(1)  # From now on it keeps the order of the changes.
        self._link: Link | None = None
        self._unwatch = _native.Deferred(lambda: None)  # Also when this becomes garbage.
        self._reply: _native.Reply | None = None
        self._now_ns = 0
        self._lock = threading.Lock()
        self.has_listed = False
        self._is_listing = self._is_expiring = self._is_closed = False

    def take(self) -> list[BlockEvent]:
        with _native.Locked(self._lock):
            give_up = time.monotonic() + self._connector.deadline_s
            while not (events := self._watcher.take(STEP_KEYS)):
                if time_left_s() == 0 or not (self._advance() or self._wait_to_list(give_up)):
                    break
        return list(map(BlockEvent._make, events))

    def catch_up(self, timeout_s: float) -> None:
        """Fetches what is left, before the client closes."""
        give_up = time.monotonic() + timeout_s
        with self._lock:
            while time.monotonic() < give_up and self._advance():
                pass

    def close(self) -> None:
        self._is_closed = True
        self._watcher.release()
        self._unwatch.release()

    def _wait_to_list(self, give_up: float) -> bool:
        """Waits for a new server if the first listing has lost its own. False if there is none."""
        if self.has_listed or self._is_closed or time_left_s() is not None:
            return False
        try:
            link = run_blocking(self._connector.wait_for_link(BLOCKING, give_up, patient=True))
        except UnavailableError:
            return False
        return link is not self._link

    def _advance(self) -> bool:
        """False if there is nothing more for now."""
        if self._is_closed or (link := self._connector.live()) is None:
            return False
        if self._is_expiring:
            self._mirror.advance(self._now_ns)
            self._is_expiring = self._mirror.expire_oldest(
                _LISTING_NS // 2, self._mirror, STEP_KEYS
            )
            return True
        if self._reply is None or link is not self._link:
            if link is not self._link:
                unwatch = functools.partial(link.channel.post, Op.UNWATCH, self._body)
                self._link, self._unwatch = link, _native.Deferred(unwatch)
            self._reply = link.request(Op.EVENTS, self._body)
            timeout_s = _REPLY_TIMEOUT_S if self.has_listed else self._connector.deadline_s
            if time_left_s() is None or not self._requests.is_away():
                self._reply.wait(time_left_s(timeout_s) or 0)
        if not self._reply.settled:
            return False
        reply, self._reply = self._reply, None
        try:
            is_new, events = fields_of(reply)
        except UnavailableError:
            return False
        if is_new:
            self._now_ns += _LISTING_NS
            self._is_listing = True
        _native.apply_packed_events(self._mirror, events, self._now_ns)
        if self._is_listing and not events:
            self._is_listing, self._is_expiring, self.has_listed = False, True, True
        return bool(events) or self._is_expiring
