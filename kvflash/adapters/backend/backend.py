"""The store behind an engine's adapter, with its jobs, metrics and catalog."""

import contextlib
import dataclasses
import importlib
import logging
import os
import threading
from collections.abc import Iterable, Sequence

from kvflash.adapters.backend.adoption import Adoption
from kvflash.adapters.backend.catalog import Catalog, Listener, saved_names
from kvflash.adapters.backend.jobs import Jobs
from kvflash.adapters.backend.scope import Scope
from kvflash.adapters.backend.settings import Settings
from kvflash.adapters.prometheus import Exporter
from kvflash.core.buffers import Block
from kvflash.core.errors import CapacityError, DriveError
from kvflash.core.stats import PutStatus, Stats
from kvflash.core.units import format_size
from kvflash.store.interface import BlockStore
from kvflash.store.opening import open_parsed
from kvflash.store.options import Options
from kvflash.volume.folders import holds_store

logger = logging.getLogger("kvflash")

_CATALOG_INTERVAL_S = 0.1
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
        # `stats` waits for a cluster's node, and scans a RAM tier.
        self._stats_are_slow = settings.options is None or settings.options.ram_bytes > 0
        self._closing = threading.Event()
        self._catalog_thread: threading.Thread | None = None
        self._adoptions = contextlib.ExitStack()

    def write(
        self, keys: Sequence[bytes], blocks: Iterable[Block], start: int = 0
    ) -> list[PutStatus]:
        """A `put` that makes no copy, and returns once the drive has the bytes.

        With `write_back`, or on a cluster, it returns when `put` would.
        """
        return self.store.submit_put(keys, blocks, start).result()

    def recent_stats(self) -> Stats:
        """Never waits. They are current where that is cheap, or else up to a second old."""
        return self.exporter.stats if self._stats_are_slow else self.store.stats()

    def adopt(self, scope: Scope, earlier: Scope) -> Adoption:
        """Gives `scope` the blocks of `earlier`, unless another scope has them. It blocks."""
        adoption = Adoption(self.store, self._paths, scope, earlier)
        self._adoptions.callback(adoption.close)
        return adoption

    def open_catalog(
        self, scope: Scope, listener: Listener, adoption: Adoption | None = None
    ) -> Catalog | None:
        """Call it once. `listener` is first told of the blocks that an earlier run left.

        A cluster has no catalog, since other processes add and evict its blocks too.
        """
        if (events := self.store.watch()) is None:
            return None
        find = adoption.find if adoption else scope.keys
        catalog = Catalog(self.store, events, scope, listener, find)
        if adoption and adoption.adopted:
            for names in saved_names(self.store, adoption.adopted):
                catalog.add(find(names), names)
        self._catalog_thread = threading.Thread(
            target=self._maintain_catalog, args=(catalog,), name="kvflash-catalog", daemon=True
        )
        self._catalog_thread.start()
        return catalog

    def close(self) -> None:
        """Waits for the jobs, but not for those that a hung drive holds. It may be repeated."""
        self.jobs.drain(self._timeout_s)
        self._closing.set()
        if self._catalog_thread:
            self._catalog_thread.join()
        try:
            self._adoptions.close()
            self.store.close()
        except DriveError as error:  # It must not cut the engine's own shutdown short.
            logger.error("kvflash: %s", error)
        finally:
            self.exporter.close()

    def _maintain_catalog(self, catalog: Catalog) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_CATALOG_INTERVAL_S)
            if not catalog.tend(final=closing):
                return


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
