"""The store behind an engine's adapter, with the threads that keep the engine from waiting."""

import importlib
import logging
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvflash.adapters.backend.catalog import Catalog, Listener
from kvflash.adapters.backend.scope import Scope
from kvflash.adapters.backend.settings import Settings
from kvflash.adapters.prometheus import Exporter
from kvflash.core.buffers import Block
from kvflash.core.errors import DriveError
from kvflash.core.stats import PutStatus
from kvflash.io.waiting import BlockingWaiter, run_blocking
from kvflash.store.engine import Engine
from kvflash.store.fronts import SyncStore

logger = logging.getLogger("kvflash")

# A call is parallel in itself; threads only keep several in flight, and start as they are needed.
_WRITERS = 8
_READERS = 64  # A hung drive keeps each one that was reading from it.
_TEND_INTERVAL_S = 0.1


class Backend:
    """Opening blocks. Any thread may call.

    `store` is a `SyncStore` or, if `local` is false, a cluster's client with the same calls, all of
    which may then wait for the network. Loads go to `readers` and stores to `writers`, so that no
    read queues behind a write; an engine's own buffers bound both queues. `exporter.stats` is a
    recent `Stats` that costs nothing to look at.
    """

    def __init__(self, settings: Settings) -> None:
        self.store: SyncStore
        if settings.options is None:
            # Each process reports its node's totals, which one series would add up.
            self._engine, name = None, f"{settings.cluster}/{os.getpid()}"
            cluster = importlib.import_module("kvflash.adapters.ray")
            self.store = cluster.connect_sync(settings.cluster)
        else:
            self._engine, name = Engine(settings.options), str(settings.options.paths[0])
            self.store = SyncStore(self._engine)
        self.local = self._engine is not None
        self.readers = ThreadPoolExecutor(_READERS, "kvflash-load")
        self.writers = ThreadPoolExecutor(_WRITERS, "kvflash-save")
        self.exporter = Exporter(self.store, name)
        self._closing = threading.Event()
        self._tender: threading.Thread | None = None

    def write(
        self, keys: Sequence[bytes], blocks: Iterable[Block], start: int = 0
    ) -> list[PutStatus]:
        """A `put` that makes no copy, and returns once the drive has the bytes.

        With `write_back`, or on a cluster, it returns when `put` would.
        """
        if self._engine is None:
            return self.store.put(keys, blocks, start)
        return run_blocking(self._engine.put(keys, blocks, start, BlockingWaiter(), unstaged=True))

    def open_catalog(self, scope: Scope, listener: Listener) -> Catalog | None:
        """Call it once. `listener` hears at once of the blocks that an earlier run left.

        A cluster has no catalog, since other processes add and evict its blocks too.
        """
        if self._engine is None:
            return None
        catalog = Catalog(self.store, self._engine.watch_departures(), scope, listener)
        self._tender = threading.Thread(
            target=self._tend, args=(catalog,), name="kvflash-catalog", daemon=True
        )
        self._tender.start()
        return catalog

    def close(self) -> None:
        """Waits for the jobs that were submitted. Closing again does nothing."""
        self.readers.shutdown()
        self.writers.shutdown()
        self._closing.set()
        if self._tender:
            self._tender.join()
        try:
            self.store.close()
        except DriveError as error:  # It must not cut the engine's own shutdown short.
            logger.error("kvflash: %s", error)
        finally:
            self.exporter.close()

    def _tend(self, catalog: Catalog) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(_TEND_INTERVAL_S)
            if not catalog.tend(final=closing):
                return
