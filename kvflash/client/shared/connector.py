"""Keeps a client connected: it finds or starts the server, and does so again when that has gone."""

import contextlib
import hashlib
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from kvflash.client.shared.link import Link, UnavailableError, body_of
from kvflash.core.errors import Error
from kvflash.core.units import format_size
from kvflash.io.device import Opener
from kvflash.io.semaphore import Semaphore
from kvflash.io.waiting import BLOCKING, Waiter, Wakeup, run_blocking
from kvflash.log.layout import UNCLAIMED
from kvflash.server import sockets
from kvflash.server.daemon import start_server
from kvflash.server.protocol import MAX_SLOW_REQUESTS, Op, pack_json, unpack
from kvflash.server.settings import Settings, check_conflicts, settings_of
from kvflash.volume.discovery import store_paths
from kvflash.volume.options import Options
from kvflash.volume.survey import read_superblock

logger = logging.getLogger("kvflash")

# For this long after a connection has ended, calls wait for the next one rather than miss.
_GRACE_S = 2.0
_MIN_GREETING_TIMEOUT_S = 10.0  # A new server has to import kvflash first.
_STARTER_TIMEOUT_S = 5.0
_MAX_STARTS = 5
_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.05, 2.0
LONGEST_CHANGE_S = 600


class Connector:
    """Making one blocks. Any thread may call it."""

    def __init__(self, options: Options, may_start: bool) -> None:
        """Raises `UnavailableError` if there is no server, and it may not start one."""
        self.paths = self._given_paths = options.paths
        self._capacity_bytes = options.capacity_bytes
        self.deadline_s = options.deadline_s
        self._greeting_timeout_s = max(self.deadline_s, _MIN_GREETING_TIMEOUT_S)
        self.closed_stores: dict[str, list[str]] = {}
        """The servers that have said farewell, by id, with the causes of what each had lost."""
        self._opener = Opener(options.ioengine, options.deadline_s)
        self.slots = Semaphore(MAX_SLOW_REQUESTS)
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
        """Stays connected from now on, and has the store resized if the options ask for that.

        `restore` gets each new link before any call does, and again just after.
        """
        self._thread = threading.Thread(
            target=self._run, args=(restore,), name="kvflash-connector", daemon=True
        )
        self._thread.start()
        if self._capacity_bytes in (None, self.link.server["settings"]["capacity"]):
            return
        size = format_size(self._capacity_bytes or 0)
        logger.warning("kvflash: resizing the running store %s to %s", self.paths[0], size)
        try:
            self.change({"capacity": self._capacity_bytes})
        except BaseException:
            self.close()
            raise

    def change(self, request: dict[str, Any]) -> None:
        """Has the server apply a `Change`, and blocks until this client has joined it again."""
        try:
            while True:
                link = self._link_after_change()
                if request == {"capacity": link.server["settings"]["capacity"]}:
                    return
                try:
                    run_blocking(link.ask(Op.CHANGE, body_of(pack_json(request)), BLOCKING, False))
                except UnavailableError:
                    if link.channel.farewell:  # Another's change came first, and ours never began.
                        continue
                    raise
                link.channel.wait(self.deadline_s)
                self._link_after_change()
                return
        except UnavailableError:
            raise Error(
                f"the server of {self.paths[0]} went away during the change; "
                "`kvflash stat` shows whether it was made"
            ) from None

    def _link_after_change(self) -> Link:
        """A change may take minutes, so this waits for as long as the server has its socket."""
        give_up = time.monotonic() + LONGEST_CHANGE_S
        while True:
            try:
                until = time.monotonic() + self.deadline_s
                return run_blocking(self.wait_for_link(BLOCKING, until, patient=True))
            except UnavailableError:
                if time.monotonic() > give_up or not any(map(sockets.has_server, self.paths)):
                    raise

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
        goodbye.wait(self._greeting_timeout_s)
        self.link.channel.close()
        self._thread.join(0.1 if self._lost_at else None)  # It may be waiting for a greeting.

    def _run(self, restore: Callable[[Link], None]) -> None:
        pause_s = 0.0
        while True:
            link, joined_at = self.link, time.monotonic()
            while not link.channel.wait(1.0):
                link.channel.check_drives()
            if self._closing:
                link.close()
                return
            self._lost_at = time.monotonic()
            sequel = self._note_end(link)
            link.close()
            # Links that keep ending at once, with no farewell, must not be remade in a tight loop.
            if sequel or self._lost_at > joined_at + 1:
                pause_s = 0.0
            else:
                self._wake.wait(pause_s)
                pause_s = min(2 * pause_s or _FIRST_RETRY_S, _LONGEST_RETRY_S)
            if (following := self._reconnect(link.server, sequel.get("paths", []))) is None:
                return
            restore(following)
            self.link, self._lost_at = following, None
            restore(following)  # What was pinned meanwhile went to the old link.
            if ticket := sequel.get("ticket"):  # The server has held the pins until now.
                following.post(Op.REPINNED, ticket.encode())
            if self._closing:
                following.channel.close()
            waited, self._next = self._next, Future()
            waited.set_result(None)

    def _note_end(self, link: Link) -> dict[str, Any]:
        """Gives what a farewell has said about the next link; see `Status.FAREWELL`."""
        if farewell := link.channel.farewell:
            causes, sequel = map(json.loads, unpack(farewell))
            self.closed_stores[link.server["id"]] = causes
            return dict(sequel)
        if failed := next((each for each in link.devices if each.queue.failure), None):
            logger.warning(
                "kvflash: I/O to %s has failed in this process: %s; joining the server again",
                *(failed.path, os.strerror(failed.queue.failure)),
            )
        else:
            logger.warning(
                "kvflash: lost the server of %s (process %d): %s; calls miss until one is back",
                *(self.paths[0], link.server["pid"], os.strerror(link.channel.failure)),
            )
        return {}

    def _reconnect(self, last: dict[str, Any], next_paths: list[str]) -> Link | None:
        """A server that this has to start gets the options of the `last` one.

        Its drives and its capacity come from the store, since they may have changed meanwhile.
        """
        settings = last["settings"] | {"group": last["group"], "capacity": None}
        told = map(Path, [*settings["paths"], *next_paths])
        known = list(dict.fromkeys([*self.paths, *self._given_paths, *told]))
        if set(map(str, self.paths)) & set(settings["paths"]):  # Else they are another container's.
            self.paths = tuple(map(Path, settings["paths"]))
        may_start = self._may_start and last["is_owner"]  # No other can open the log.
        pause_s, said = _FIRST_RETRY_S, ""
        while not self._closing:
            try:
                if link := self._rejoin(last.get("store_id"), known):
                    return link
                # A store that somebody has removed is not made again.
                present = self._drives_of(last.get("store_id"), known)
                self.paths = present or self.paths
                settings["paths"] = list(map(str, present))
                return self._connect(settings if present and may_start else None)
            except UnavailableError:
                pass
            except Exception as error:
                if said != (said := str(error)):
                    logger.warning("kvflash: %s", said)
            self._wake.wait(pause_s := min(2 * pause_s, _LONGEST_RETRY_S))
        return None

    def _rejoin(self, store_id: str | None, paths: Sequence[Path]) -> Link | None:
        """Joins that store's running server without reading a drive, since one of them may hang."""
        with contextlib.suppress(OSError, Error):
            if peer := sockets.connect(paths):
                link = Link(peer, self._opener, self._greeting_timeout_s)
                if link.server.get("store_id") == store_id:
                    return link
                link.close()  # Another store has been made at a path that was removed.
        return None

    def _drives_of(self, store_id: str | None, paths: Sequence[Path]) -> tuple[Path, ...]:
        """The paths that have a drive of that store now, each drive once.

        If it has gone, they are those of the store that now lies at the caller's own paths.
        """
        stores: dict[str, dict[int, Path]] = {}
        for path in paths:
            with contextlib.suppress(OSError, Error):
                drive = read_superblock(path, self.deadline_s)
                if drive and drive.store_id != UNCLAIMED:
                    found = drive.store_id.hex()
                    if found == store_id or path in self._given_paths:
                        stores.setdefault(found, {}).setdefault(drive.drive_id, path)
        return tuple((stores.get(store_id or "") or next(iter(stores.values()), {})).values())

    def _find_server(self, everywhere: bool) -> socket.socket | None:
        """It may listen only at another of the store's paths, if one of these was away."""
        if (peer := sockets.connect(self.paths)) is None and everywhere:
            with contextlib.suppress(Error):  # As for a bare mount point that only root may enter.
                peer = sockets.connect(store_paths(self.paths, self.deadline_s))
        return peer

    def _connect(self, settings: Settings | None) -> Link:
        timeout_s = self._greeting_timeout_s
        name = hashlib.sha256(os.fsencode(os.path.realpath(self.paths[0]))).hexdigest()
        starts, log, waiting_since = 0, None, time.monotonic()
        dropped_since = None
        while not self._closing:
            with contextlib.ExitStack() as held:
                # A new server searches the other paths itself, and ends if one is served.
                if (peer := self._find_server(settings is None or starts > 0)) is None:
                    if settings is None:
                        break
                    # The servers settle among themselves which one stays. This only saves starts.
                    if lock := sockets.try_lock_name(f"start/{name}"):
                        held.enter_context(lock)
                    elif time.monotonic() < waiting_since + _STARTER_TIMEOUT_S:
                        time.sleep(0.01)
                        continue
                    if (starts := starts + 1) > _MAX_STARTS:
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
                    self._wake.wait(0.01 + (time.monotonic() - dropped_since) / 4)
                except OSError as error:
                    raise Error(f"cannot open {self.paths[0]}: {error.strerror}") from error
        raise UnavailableError
