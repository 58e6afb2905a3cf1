"""The store behind an engine's adapter, with its jobs, metrics and events."""

import contextlib
import dataclasses
import importlib
import logging
import os
from collections.abc import Callable

from kvflash.adapters.backend.adoption import Adoption
from kvflash.adapters.backend.feed import EventFeed, Listener
from kvflash.adapters.backend.jobs import Jobs
from kvflash.adapters.backend.old_catalog import OldCatalog
from kvflash.adapters.backend.scope import Scope
from kvflash.adapters.backend.settings import Settings
from kvflash.adapters.prometheus import Exporter
from kvflash.core.errors import CapacityError, DriveError
from kvflash.core.stats import Stats
from kvflash.core.units import format_size
from kvflash.opening import open_parsed
from kvflash.store.interface import BlockStore
from kvflash.store.options import Options
from kvflash.volume.folders import holds_store

logger = logging.getLogger("kvflash")

_CLUSTER_TIMEOUT_S = 10.0


class Backend:
    """Opening blocks. Any thread may call.

    `store` may be a cluster's client, whose plain calls wait for the network, so `jobs` use its
    `submit_` calls. The engine's own buffers bound their number.
    """

    def __init__(self, settings: Settings, smaller_bytes: int | None = None) -> None:
        """An existing store whose capacity is `smaller_bytes` also opens, with a warning."""
        self.store: BlockStore
        self._paths = settings.options.paths if settings.options else ()
        self._timeout_s = settings.options.deadline_s if settings.options else _CLUSTER_TIMEOUT_S
        if settings.options is None:
            # Each process reports its node's totals, so a shared label would count them twice.
            name = f"{settings.cluster}/{os.getpid()}"
            cluster = importlib.import_module("kvflash.adapters.ray")
            self.store = cluster.connect_sync(settings.cluster)
        else:
            self.store, name = _open(settings.options, smaller_bytes), str(self._paths[0])
        self.jobs = Jobs()
        self.exporter = Exporter(self.store, name)
        self._on_cluster = settings.options is None
        self._opened = contextlib.ExitStack()

    def recent_stats(self) -> Stats:
        """Never waits. A cluster's are up to a second old, since they take a round trip."""
        return self.exporter.stats if self._on_cluster else self.store.stats()

    def adopt(self, scope: Scope, earlier: Scope) -> Adoption:
        """Gives `scope` the blocks of `earlier`, unless another scope has them. It blocks."""
        adoption = Adoption(self.store, self._paths, scope, earlier)
        self._opened.callback(adoption.close)
        return adoption

    def follow(
        self,
        scope: Scope,
        listener: Listener,
        adoption: Adoption | None = None,
        convert: Callable[[bytes], bytes] = bytes,
    ) -> EventFeed | None:
        """`listener` hears of the scope's blocks before this returns, and then of each change.

        `convert` turns a name from an earlier release's catalog into the one that its block would
        carry now. A cluster has no events, and gives None.
        """
        if (events := self.store.watch()) is None:
            return None
        old = OldCatalog(self.store)
        old.read(scope, scope.keys, convert)
        if adoption and adoption.adopted:
            old.read(adoption.adopted, adoption.find, convert)
        feed = EventFeed(self.store, events, scope, old, listener)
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


def _open(options: Options, smaller_bytes: int | None) -> BlockStore:
    try:
        return open_parsed(options)
    except CapacityError as error:
        exists = any(map(holds_store, options.paths))
        if not exists or options.resize or smaller_bytes in (None, options.capacity_bytes):
            raise
        try:
            store = open_parsed(dataclasses.replace(options, capacity_bytes=smaller_bytes))
        except CapacityError:
            raise error from None
    logger.warning(
        'kvflash: %s keeps its capacity of %s; "resize": true gives it its share on this host, %s',
        options.paths[0],
        format_size(smaller_bytes or 0),
        format_size(options.capacity_bytes or 0),
    )
    return store
