"""The server: it claims a store's sockets, opens the store, and serves it until it has to end."""

import asyncio
import contextlib
import ctypes
import dataclasses
import functools
import gc
import json
import logging
import logging.handlers
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from kvflash.core.errors import DriveError, Error, NotAStoreError, StoreInUseError
from kvflash.io.waiting import LoopWaiter, Waiter
from kvflash.server import sockets, systemd
from kvflash.server.changes import Change
from kvflash.server.connection import AnsweringSelector
from kvflash.server.daemon import log_to
from kvflash.server.greeting import Hello, ask_to_end, read_hello, send_welcome
from kvflash.server.handover import PinHandover
from kvflash.server.monitor import Monitor
from kvflash.server.protocol import Status, message, pack, pack_error, pack_json
from kvflash.server.puts import ClientFiles
from kvflash.server.served import ServedStore
from kvflash.server.session import Session
from kvflash.server.settings import options_of, settings_of
from kvflash.volume.discovery import Probe, discover
from kvflash.volume.history import History
from kvflash.volume.mount import check_mount
from kvflash.volume.options import Options
from kvflash.volume.survey import describe_drives

logger = logging.getLogger("kvflash")

MAX_CLIENTS = 1024
_TICK_S = 0.1
_IDLE_S = 0.5  # Less than a local `open` waits for the lock.
_MIN_CLIENT_TIMEOUT_S = 1.0
_WAIT_NOTICE_S = 0.25
_ACCEPT_PAUSE_S = 0.25

Resize = Callable[[Sequence[Path], int], None]
"""Has the server that runs at these paths resize its store. That takes a client."""


def serve(
    options: Options,
    group: int | None = None,
    starter: socket.socket | None = None,
    log: str | None = None,
    monitor: Monitor | None = None,
    resize_running: Resize | None = None,
) -> None:
    """Runs a server in this process, until SIGTERM or SIGINT.

    A `starter` is the connection of the client that has started this process. Such a server does
    not start beside another, ends when it has no client left, and gives way to `kvflash serve`.
    """
    sys.setswitchinterval(0.0005)  # A lookup waits this long for the thread that commits.
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

    async def run() -> None:
        server = Server(
            options, group, starter, log, selector, monitor or Monitor(), resize_running
        )
        await server.run()

    selector = AnsweringSelector()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(run())


def run_started(settings: str, starter_fd: str, log: str) -> None:
    """The program of a server that a client has started."""
    log_to(log)
    given = json.loads(settings)
    group = given.pop("group", None)
    starter = socket.socket(fileno=int(starter_fd))
    try:
        serve(options_of(given), group, starter, log)
    except Error as error:
        logger.error("kvflash: %s", error)


class Server:
    """Only the event loop's thread may call."""

    def __init__(
        self,
        options: Options,
        group: int | None,
        starter: socket.socket | None,
        log: str | None,
        selector: AnsweringSelector,
        monitor: Monitor,
        resize_running: Resize | None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.waiter: Waiter = LoopWaiter(self._loop)
        self.options = options
        self.monitor = monitor
        self.store: ServedStore | None = None
        """None while it is being opened or closed."""
        self._paths = options.paths  # All of the store's, also those of drives that are absent.
        self._group = group
        self._starter = starter
        self._log = log
        self._resize_running = resize_running
        self._selector = selector
        self._listeners = sockets.Listeners(group)
        self._sessions: set[Session] = set()
        self.handover = PinHandover()
        self._history = History()
        self._tickets: dict[Session, str] = {}  # Until they have been sent with the farewell.
        self._early_keeps: dict[bytes, int] = {}  # While the store is closed for a change.
        self._accept_failure: str | None = None
        self._greetings: set[asyncio.Task[None]] = set()
        self._warnings: list[str] = []
        self._opened = asyncio.Event()
        # What the main task is to do next. None ends the server.
        self._jobs: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]] | None] = asyncio.Queue()
        self._is_ending = False
        self._causes_at_close: list[str] = []
        self._idle_s = 0.0
        self._since = time.time()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._end)
        if self._starter:
            self._greet_soon(self._starter, is_private=True)
        with contextlib.closing(self._listeners):
            try:
                if not await self._claim():
                    return
                await self._open()
                assert self.store
                if not {Path(each.name) for each in self.store.drives} <= {
                    *self._listeners.sockets
                }:
                    await self._claim()  # The open has made or found another drive.
            except Exception as error:
                await self._close()
                self._listeners.close()
                if self._starter:
                    with contextlib.suppress(OSError):
                        self._starter.send(message(Status.ERROR, 0, pack_error(error)))
                raise
            logger.info("kvflash: serving %s", ", ".join(map(str, self._paths)))
            self._notify("READY=1")
            self._tick()
            try:
                while job := await self._jobs.get():
                    await job()
                    del job  # It refers to the store as it was before a change.
                    _release_memory()
            finally:
                self._is_ending = True
                self._notify("STOPPING=1")
                await self._close()

    def status(self, asker: Session | None) -> dict[str, Any]:
        assert self.store
        others = sorted(self._sessions - {asker}, key=lambda session: session.since)
        return describe_drives(self.store.drives, self._paths) | {
            "open_id": self.store.id,
            "pid": os.getpid(),
            "log": self._log,
            "uptime_s": time.time() - self._since,
            "settings": self._settings(),
            "stats": vars(self.monitor.stats()) | self.monitor.meter.counts(),
            "evidence": self._history.evidence(),
            "clients": [
                each.client
                | {"connected_s": time.time() - each.since, "pinned_keys": each.peer.pinned_count}
                | each.meter.counts()
                for each in others
            ],
        }

    def note_bye(self, session: Session, request_id: int) -> None:
        session.stop_serving()
        if self._starter and self._sessions == {session} and not self._expects_client():
            self._end()  # The connection ends with the server, so the client then knows it has.
        else:
            session.connection.send(Status.OK, request_id)
            session.end()

    def note_end(self, session: Session) -> None:
        self._sessions.discard(session)
        if ticket := self._tickets.pop(session, None):  # It has left before its farewell.
            self.handover.release(ticket)

    def change(self, session: Session, request_id: int, request: dict[str, Any]) -> None:
        """Closes the store, changes it and opens it again. The clients come back by themselves.

        A change that is refused does not close it.
        """
        if session.is_owner:
            self._jobs.put_nowait(functools.partial(self._change, session, request_id, request))
        else:  # A change makes and removes files with the server's rights.
            raise Error(f"only root and the owner of {self.options.paths[0]} may change it")

    async def _change(self, asker: Session, request_id: int, request: dict[str, Any]) -> None:
        if asker not in self._sessions:
            return  # Another's change came first. It asks again if it still needs to.
        reply = Status.OK, b""
        try:
            change = await asyncio.to_thread(Change, self._with_pins(), request)
            pinned = self._with_pins().pinned  # Clients may have pinned more during the check.
            self._tickets = {
                each: self.handover.hold(each.pinned())
                for each in self._sessions
                if each.peer.pinned_count
            }
            await self._close(asker, change.paths)
            try:
                await asyncio.to_thread(change.apply, pinned)
            finally:
                self.options = dataclasses.replace(change.options, pinned=())
                await self._claim()
            logger.info("kvflash: changed the store: %s", json.dumps(request))
        except Exception as error:
            logger.error("kvflash: %s", error)
            reply = Status.ERROR, pack_error(error)
        if was_closed := self.store is None:
            await self._open()
        asker.connection.send(reply[0], request_id, reply[1])
        if was_closed:
            self._dismiss(asker, self._paths)

    def _with_pins(self) -> Options:
        keys = set(self.handover.pinned()).union(*(each.pinned() for each in self._sessions))
        return dataclasses.replace(self.options, pinned=tuple(keys))

    async def _claim(self) -> bool:
        """Listens at all of the store's paths and no others. False if another server stays."""
        paths: Sequence[Path] = self.options.paths
        found = await asyncio.to_thread(discover, paths, self.options.deadline_s)
        probes = found.drives.values()
        self._paths = tuple(probe.path for probe in probes)
        if any(probe.superblock for probe in probes):  # Else the store is still to be made.
            paths = await asyncio.to_thread(lambda: [p.path for p in probes if _may_listen(p)])
        for path, listener in list(self._listeners.sockets.items()):
            if any(probe.path == path and probe.hangs for probe in probes):
                continue
            # A folder that was emptied or replaced has lost its socket.
            if path not in paths or not await asyncio.to_thread(sockets.has_server, path):
                self._loop.remove_reader(listener)
                self._listeners.release([path])
        if self._group is not None and not self._starter and not self._listeners.sockets:
            sockets.check_group(self._group, paths)
        is_ours = await asyncio.to_thread(self._listeners.claim, paths, self._take_over)
        for path, listener in self._listeners.sockets.items():
            self._loop.add_reader(listener, self._accept, path)
        return is_ours

    def _take_over(self, other: socket.socket) -> bool:
        """Ends the other server, once nothing is left that would refuse our options. It blocks."""
        if self._starter:
            return False
        for path in check_mount(self.options):
            raise NotAStoreError(
                f"{path} is no drive of the running store; `kvflash drive add` makes it one"
            )
        if self._resize_running and self.options.resize and self.options.capacity_bytes:
            self._resize_running(self._paths, self.options.capacity_bytes)
        return ask_to_end(other)

    def _stop_listening(self) -> None:
        for listener in self._listeners.sockets.values():
            self._loop.remove_reader(listener)

    async def _open(self) -> None:
        said = logging.handlers.BufferingHandler(100)
        logger.addHandler(said)
        try:
            self.store = await asyncio.to_thread(ServedStore, self._with_pins(), self._history)
        finally:
            logger.removeHandler(said)
        self.handover.attach(self.store.index)
        self.store.restore_early_keeps(self._early_keeps)
        self._early_keeps = {}
        self._warnings = [each.getMessage() for each in said.buffer if each.levelno > logging.INFO]
        self.options = dataclasses.replace(self.options, capacity_bytes=None, resize=False)
        self._selector.responder = self.store.responder
        self.monitor.store = self.store
        self._idle_s = 0
        self._opened.set()

    async def _close(self, spared: Session | None = None, paths: Sequence[Path] = ()) -> None:
        """The clients are told to look for the store at `paths` too."""
        store, self.store = self.store, None
        if store is None:
            return
        self._opened.clear()
        self._selector.responder = self.monitor.store = None
        for session in self._sessions:
            session.stop_serving()
        await asyncio.gather(*(t for s in self._sessions for t in s.tasks), return_exceptions=True)
        self._early_keeps = {} if self._is_ending else store.early_keeps()
        store.begin_close()
        try:
            await store.lifetime.close(self.waiter)
        except DriveError as error:
            logger.error("kvflash: %s", error)
        self.handover.detach()
        self._causes_at_close = store.causes_at_close
        if self._is_ending:  # Or a client that comes back at once would find these sockets.
            self._stop_listening()
            self._listeners.close()
        for session in self._sessions - {spared}:
            self._dismiss(session, paths)

    def _dismiss(self, session: Session, paths: Sequence[Path]) -> None:
        sequel = {"paths": list(map(str, paths)), "ticket": self._tickets.pop(session, None)}
        body = pack(pack_json(self._causes_at_close), pack_json(sequel))
        session.connection.send(Status.FAREWELL, 0, body)
        session.end()

    def _notify(self, state: str) -> None:
        if not self._starter:  # Or it would speak for the engine whose environment it has.
            systemd.notify(state)

    def _end(self) -> None:
        self._jobs.put_nowait(None)

    def _tick(self) -> None:
        self._loop.call_later(_TICK_S, self._tick)
        self.monitor.tick()
        for session in list(self._sessions):
            session.tick(_TICK_S, self._client_timeout_s())
        if self.store:
            self.handover.tick(_TICK_S, self._client_timeout_s())
        is_idle = self.store and not (self._sessions or self._expects_client())
        self._idle_s = self._idle_s + _TICK_S if is_idle else 0
        if self._starter and self._idle_s >= _IDLE_S:
            self._end()

    def _expects_client(self) -> bool:
        return bool(self._greetings or self.handover)

    def _client_timeout_s(self) -> float:
        return max(self.options.deadline_s, _MIN_CLIENT_TIMEOUT_S)

    def _settings(self) -> dict[str, Any]:
        assert self.store
        options = dataclasses.replace(self.options, paths=self._paths)
        return settings_of(options) | {"capacity": self.store.stats().capacity_bytes}

    def _accept(self, path: Path) -> None:
        listener = self._listeners.sockets[path]
        try:
            peer = listener.accept()[0]
        except (BlockingIOError, ConnectionError):  # The client has gone already.
            return
        except OSError as error:
            # The connection stays queued, so the loop would call this again at once.
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_PAUSE_S, self._resume_accepting, path)
            if self._accept_failure != error.strerror:
                self._accept_failure = error.strerror
                logger.error("kvflash: cannot take new clients for now: %s", error.strerror)
            return
        self._accept_failure = None
        if len(self._greetings) >= MAX_CLIENTS:
            peer.close()
        else:
            self._greet_soon(peer, sockets.is_private(path))

    def _resume_accepting(self, path: Path) -> None:
        if listener := self._listeners.sockets.get(path):
            self._loop.add_reader(listener, self._accept, path)

    def _greet_soon(self, peer: socket.socket, is_private: bool) -> None:
        peer.setblocking(False)
        self._greetings.add(task := asyncio.create_task(self._greet(peer, is_private)))
        task.add_done_callback(self._greetings.discard)

    async def _greet(self, peer: socket.socket, is_private: bool) -> None:
        with contextlib.ExitStack() as undo:
            undo.enter_context(peer)
            try:
                hello = await read_hello(peer, self.options.paths, self._group, is_private)
                if hello.takes_over:
                    self._give_way()
                    await self._keep_waiting(peer, asyncio.Event())
                await self._welcome(peer, hello, undo)
            except Error as error:
                _refuse(peer, error)
            except ConnectionError:
                pass
            except TimeoutError as error:
                logger.warning("kvflash: dropped a new client: %r", error)
            except OSError as error:  # Such as no descriptors left for the client's drives.
                who = f"the server of {self.options.paths[0]}"
                _refuse(peer, Error(f"{who} drops this client: {error.strerror}"))
            except Exception as error:
                logger.warning("kvflash: dropped a new client: %r", error)

    def _give_way(self) -> None:
        if not self._starter:
            raise StoreInUseError(
                f"{self.options.paths[0]} is served by `kvflash serve` in process {os.getpid()}; "
                "stop that first"
            )
        self._end()

    async def _keep_waiting(self, peer: socket.socket, until: asyncio.Event) -> None:
        while not until.is_set():
            peer.send(message(Status.WAIT, 0))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(until.wait(), _WAIT_NOTICE_S)

    async def _welcome(self, peer: socket.socket, hello: Hello, undo: contextlib.ExitStack) -> None:
        while True:
            await self._keep_waiting(peer, self._opened)
            store = self.store
            assert store
            files = await asyncio.to_thread(ClientFiles, store)
            undo.callback(files.close)
            if store is self.store:
                break
            files.close()
        if len(self._sessions) >= MAX_CLIENTS:
            raise Error(f"the server of {self.options.paths[0]} has {MAX_CLIENTS} clients already")
        welcome = {
            "id": store.id,
            "store_id": store.drives[0].superblock.store_id.hex(),
            "pid": os.getpid(),
            "settings": self._settings(),
            "identities": list(filter(None, map(sockets.identity, self._paths))),
            "group": self._group,
            "is_owner": hello.is_owner,
            "client_timeout_s": self._client_timeout_s(),
            "drives": [
                str(drive.device.path) if number in files.fds else None
                for number, drive in enumerate(store.drives)
            ],
            "stats": vars(store.stats()),
            "causes": store.loss_causes(),
            "warnings": self._warnings,
        }
        send_welcome(peer, welcome, [store.activity_fd, *files.fds.values()])
        self._sessions.add(Session(self, store, peer, files, hello))
        undo.pop_all()


def _may_listen(probe: Probe) -> bool:
    """Also in the empty folder of an absent drive, or a client would make a new store there."""
    if probe.node or probe.error:
        return bool(probe.node)
    with contextlib.suppress(OSError):
        return os.geteuid() in (0, probe.path.stat().st_uid) and os.access(probe.path, os.W_OK)
    return False


def _refuse(peer: socket.socket, error: Error) -> None:
    logger.warning("kvflash: refused a client: %s", error)
    with contextlib.suppress(OSError):
        peer.send(message(Status.ERROR, 0, pack_error(error)))


def _release_memory() -> None:
    """Gives the memory of a closed store back to the system.

    Reference cycles keep its index alive, and Python's collector does not see how large that is.
    glibc then keeps the freed pages, in the arena of whichever thread had opened the store.
    """
    gc.collect()
    with contextlib.suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)
