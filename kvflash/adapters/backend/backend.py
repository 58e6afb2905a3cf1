"""The store behind an engine's adapter, with its jobs, metrics and events."""

import contextlib
import importlib
import logging
import os
from pathlib import Path

from kvflash.adapters.backend.feed import EventFeed, Listener
from kvflash.adapters.backend.jobs import Jobs
from kvflash.adapters.backend.scope import Scope
from kvflash.adapters.backend.settings import Settings, engine_errors
from kvflash.adapters.backend.store_counters import StoreCounters
from kvflash.adapters.prometheus import Exporter
from kvflash.client.interface import BlockStore
from kvflash.core.errors import CapacityError, DriveError, NotAStoreError, StoreInUseError
from kvflash.core.stats import Stats
from kvflash.core.units import format_size
from kvflash.opening import open_parsed
from kvflash.volume.folders import holds_store
from kvflash.volume.options import Options

logger = logging.getLogger("kvflash")

_CLUSTER_TIMEOUT_S = 10.0


class Backend:
    """Making one waits until the store is open. Any thread may call.

    `store` may be the client of a server or a cluster, whose plain calls wait for an answer, so
    `jobs` use its `submit_` calls. The engine's own buffers bound their number.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings, name = settings, settings.store_name
        self.store: BlockStore
        self._timeout_s = settings.options.deadline_s if settings.options else _CLUSTER_TIMEOUT_S
        if settings.options is None:
            # Each process reports its node's totals, so a shared label would count them twice.
            name += f"/{os.getpid()}"
            cluster = importlib.import_module("kvflash.adapters.ray")
            self.store = cluster.connect_sync(settings.cluster)
        else:
            self.store = _open(settings.options)
        self.jobs = Jobs()
        self._counters = None
        folder = os.getenv("PROMETHEUS_MULTIPROC_DIR")
        if folder and settings.options and settings.options.shared:
            self._counters = StoreCounters(self.store, name, Path(folder))
        self.exporter = Exporter(self._counters or self.store, name)
        self._opened = contextlib.ExitStack()

    def recent_stats(self) -> Stats:
        """Never waits. The stats of a shared store or a cluster are up to a second old."""
        if self.settings.is_local:
            return self.store.stats()
        return self._counters.latest if self._counters else self.exporter.stats

    def follow(self, scope: Scope, listener: Listener) -> EventFeed | None:
        """`listener` hears of the scope's blocks before this returns, and then of each change.

        A cluster has no events, and gives None.
        """
        if (events := self.store.watch()) is None:
            return None
        feed = EventFeed(self.store, events, scope, listener, self.settings.is_local)
        self._opened.callback(feed.close)
        return feed

    def close(self) -> None:
        """Waits for the jobs, but not for those that a hung drive holds. It may be repeated."""
        self.jobs.drain(self._timeout_s)
        try:
            self._opened.close()
            self.store.close()
        except DriveError as error:  # It must not cut the engine's own shutdown short.
            logger.error("kvflash: %s", error)
        finally:
            self.exporter.close()
            if self._counters:
                self._counters.close()


def check_block_size(what: str, nbytes: int, largest_bytes: int, smaller: str) -> None:
    """Refuses blocks that the store would not take. `smaller` is the setting that shrinks them."""
    if nbytes > largest_bytes:
        raise CapacityError(
            f"kvflash: {what} has {format_size(nbytes)}, and the largest block that this store "
            f"takes is {format_size(largest_bytes)}; raise capacity, or lower {smaller}"
        )


def check_for_nested_stores(path: Path) -> None:
    """Refuses to put a new store beside those of single replicas or ranks, which take its room."""
    with contextlib.suppress(OSError):  # The store reports a failed drive when it opens.
        folders = sorted([*path.glob("replica-*"), *path.glob("rank-*-of-*")])
        if not (stores := " ".join(map(str, filter(holds_store, folders)))):
            return
        if not holds_store(path):
            raise NotAStoreError(
                f"{path} holds a store for each replica or rank, but engines use one store, and "
                'these cannot be merged. To go on with one of them, give its folder as "path", '
                f'with "resize": true. To start empty, stop their engines and remove {stores}'
            )
        logger.warning("kvflash: this engine does not use %s; remove them to free room", stores)


@engine_errors()
def _open(options: Options) -> BlockStore:
    for path in options.paths:
        check_for_nested_stores(path)
    try:
        return open_parsed(options)
    except StoreInUseError as error:
        advice = 'Remove "shared": false from every engine, replica and rank that has this path'
        raise StoreInUseError(f"{error}. {advice}") from None
