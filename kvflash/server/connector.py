"""Keeps a client connected: it finds or starts the server, and does so again when that has gone."""

import contextlib
import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from kvflash.core.errors import Error
from kvflash.io.device import Opener
from kvflash.io.turns import Turns
from kvflash.io.waiting import Waiter, Wakeup
from kvflash.server import sockets
from kvflash.server.daemon import start_server
from kvflash.server.link import Link, UnavailableError
from kvflash.server.protocol import MOST_SLOW_REQUESTS, Op, unpack
from kvflash.server.settings import Settings, check_conflicts, settings_of
from kvflash.store.options import Options
from kvflash.volume.folders import holds_store

logger = logging.getLogger("kvflash")

# For this long after a connection has ended, calls wait for the next one rather than miss.
_GRACE_S = 2.0
_LEAST_GREETING_TIMEOUT_S = 10.0  # A new server has to import kvflash first.
_STARTER_TIMEOUT_S = 5.0
_MOST_STARTS = 5
_LONGEST_RETRY_S = 2.0


class Connector:
    """Making one blocks. Any thread may call it."""

    def __init__(self, options: Options, may_start: bool) -> None:
        """Raises `UnavailableError` if there is no server, and it may not start one."""
        self.paths = options.paths
        self.deadline_s = options.deadline_s
        self.closed_stores: dict[str, list[str]] = {}
        """The servers that have said farewell, by id, with the causes of what each had lost."""
        self._opener = Opener(options.ioengine, options.deadline_s)
        self.turns = Turns(MOST_SLOW_REQUESTS)
        """A call that holds one may have a request that waits for a drive."""
        self._closing = False
        self._wake = Wakeup()
        self._next: Future[None] = Future()
        self._lost_at: float | None = None
        self._may_start = may_start
        self.link = self._connect(settings_of(options) if may_start else None)
        """The latest, which may have ended."""
        try:
            check_conflicts(options, self.link.server)
        except BaseException:
            self.link.close()
            raise
        for warning in self.link.server["warnings"]:
            logger.warning("%s", warning)

    def start(self, restore: Callable[[Link], None]) -> None:
        """`restore` gets each new link before any call does, and again just after."""
        self._thread = threading.Thread(
            target=self._run, args=(restore,), name="kvflash-connector", daemon=True
        )
        self._thread.start()

    def live(self) -> Link | None:
        link = self.link
        return None if link.channel.failure else link

    def is_away(self) -> bool:
        """Whether the server is known to be gone or stopped. It does not wait."""
        link = self.live()
        return link is None or link.is_silent()

    def expects_link(self) -> bool:
        """There is one, or it has only just ended."""
        return self._lost_at is None or time.monotonic() < self._lost_at + _GRACE_S

    async def wait_for_link(self, waiter: Waiter, give_up: float, patient: bool = False) -> Link:
        """Unless it is `patient`, it gives up early once the server has been away for a while."""
        while True:
            following = self._next
            if link := self.live():
                return link
            now = time.monotonic()
            until = give_up if patient else min(give_up, (self._lost_at or now) + _GRACE_S)
            if now >= until or self._closing:
                raise UnavailableError
            await waiter.wait(following, until - now)

    async def ask(
        self,
        op: Op,
        body: bytes,
        waiter: Waiter,
        *,
        quick: bool = True,
        patient: bool = False,
        timeout_s: float | None = None,
    ) -> tuple[Link, list[bytes]]:
        """A request that is repeated if its connection ends, until the deadline.

        `timeout_s` limits the whole call, also the wait for a reply on a connection that lasts.
        """
        link = self.link
        give_up = time.monotonic() + (self.deadline_s if timeout_s is None else timeout_s)
        while True:
            left_s = None if timeout_s is None else give_up - time.monotonic()
            with contextlib.suppress(UnavailableError):
                return link, await link.ask(op, body, waiter, quick, left_s)
            if time.monotonic() >= give_up:
                raise UnavailableError
            link = await self.wait_for_link(waiter, give_up, patient)

    def close(self) -> None:
        """If this was the server's last client, then the store is closed when it returns."""
        self._closing = True
        self._wake.set()
        goodbye = self.link.channel.request(Op.BYE, b"", False)
        goodbye.wait(max(self.deadline_s, _LEAST_GREETING_TIMEOUT_S))
        self.link.channel.close()
        self._thread.join(0.1 if self._lost_at else None)  # It may be waiting for a greeting.

    def _run(self, restore: Callable[[Link], None]) -> None:
        while True:
            link = self.link
            while not link.channel.wait(1.0):
                link.channel.check_drives()
            if self._closing:
                link.close()
                return
            self._lost_at = time.monotonic()
            self._note_end(link)
            link.close()
            last = link.server["settings"] | {"group": link.server["group"]}
            if (following := self._reconnect(last)) is None:
                return
            restore(following)
            self.link, self._lost_at = following, None
            restore(following)  # What was pinned meanwhile went to the old link.
            if self._closing:
                following.channel.close()
            waited, self._next = self._next, Future()
            waited.set_result(None)

    def _note_end(self, link: Link) -> None:
        if farewell := link.channel.farewell:
            self.closed_stores[link.server["id"]] = json.loads(unpack(farewell)[0])
        elif failed := next((each for each in link.devices if each.queue.failure), None):
            logger.warning(
                "kvflash: I/O to %s has failed in this process: %s; joining the server again",
                *(failed.path, os.strerror(failed.queue.failure)),
            )
        else:
            logger.warning(
                "kvflash: lost the server of %s (process %d): %s; calls miss until one is back",
                *(self.paths[0], link.server["pid"], os.strerror(link.channel.failure)),
            )

    def _reconnect(self, last: Settings) -> Link | None:
        """A server that this has to start gets the options of the last, which may have changed."""
        if set(map(str, self.paths)) & set(last["paths"]):  # Else they are another container's.
            self.paths = tuple(map(Path, last["paths"]))
        settings = last | {"paths": list(map(str, self.paths)), "capacity": None}
        may_start = self._may_start and self.link.server["is_owner"]  # No other can open the log.
        pause_s, said = 0.05, ""
        while not self._closing:
            try:
                # A store that somebody has removed is not made again.
                exists = any(holds_store(path) or path.is_block_device() for path in self.paths)
                return self._connect(settings if exists and may_start else None)
            except UnavailableError:
                pass
            except Exception as error:
                if said != (said := str(error)):
                    logger.warning("kvflash: %s", said)
            self._wake.wait(pause_s := min(2 * pause_s, _LONGEST_RETRY_S))
        return None

    def _connect(self, settings: Settings | None) -> Link:
        timeout_s = max(self.deadline_s, _LEAST_GREETING_TIMEOUT_S)
        name = hashlib.sha256(os.fsencode(os.path.realpath(self.paths[0]))).hexdigest()
        starts, log, waiting_since = 0, None, time.monotonic()
        dropped_since = None
        while not self._closing:
            with contextlib.ExitStack() as held:
                if (peer := sockets.connect(self.paths)) is None:
                    if settings is None:
                        break
                    # The servers settle among themselves which one stays. This only saves starts.
                    if lock := sockets.try_lock_name(f"start/{name}"):
                        held.enter_context(lock)
                    elif time.monotonic() < waiting_since + _STARTER_TIMEOUT_S:
                        time.sleep(0.01)
                        continue
                    if (starts := starts + 1) > _MOST_STARTS:
                        raise Error(f"the server of {self.paths[0]} does not start; see {log}")
                    peer, log = start_server(settings)
                try:
                    return Link(peer, self._opener, timeout_s)
                except TimeoutError:
                    raise Error(f"the server of {self.paths[0]} does not answer") from None
                except ConnectionError:  # It was just ending, or has given way to another.
                    dropped_since = dropped_since or time.monotonic()
                    if time.monotonic() > dropped_since + timeout_s:
                        raise Error(
                            f"the server of {self.paths[0]} drops this client; its log says why"
                        ) from None
                    self._wake.wait(0.01)
                except OSError as error:
                    raise Error(f"cannot open {self.paths[0]}: {error.strerror}") from error
        raise UnavailableError
