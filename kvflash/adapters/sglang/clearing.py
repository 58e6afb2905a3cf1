"""Removes one rank's pages from a shared store or a cluster, and spares other engines' blocks."""

import logging
import threading
from collections.abc import Sequence

from kvflash.client.interface import BlockStore
from kvflash.core.errors import Error, StoreClosedError

logger = logging.getLogger("kvflash")

SCOPE_LABEL = "kvflash_scope"
_WAIT_S = 1.0
# A store remembers only so many purges for a drive or node that is away, so retries slow down.
_FIRST_RETRY_S = 1.0
_MAX_RETRY_S = 600.0


class Clearing:
    """SGLang clears on its scheduler's thread, which must not wait for a server that is stopped.

    Any thread may call.
    """

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._threads: set[threading.Thread] = set()
        self._closing = threading.Event()

    def is_under_way(self) -> bool:
        """Lookups must miss meanwhile."""
        return bool(self._threads)

    def start(self, labels: Sequence[str]) -> None:
        """Waits a moment, so that the pages have usually gone when SGLang reports success."""
        thread = threading.Thread(
            target=self._run, args=[labels], name="kvflash-clear", daemon=True
        )
        self._threads.add(thread)
        thread.start()
        thread.join(_WAIT_S)
        if thread.is_alive():
            logger.warning("kvflash: the store is still being cleared; pages miss until it is")

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads.copy():
            thread.join()

    def _run(self, labels: Sequence[str]) -> None:
        retry_s = _FIRST_RETRY_S
        while True:
            try:
                self._purge(labels)
            except (OSError, Error) as error:
                logger.error("kvflash: the store is not cleared yet: %s", error)
                if isinstance(error, StoreClosedError) or self._closing.wait(retry_s):
                    return
                retry_s = min(2 * retry_s, _MAX_RETRY_S)
            else:
                self._threads.discard(threading.current_thread())
                return

    def _purge(self, labels: Sequence[str]) -> None:
        unreached: set[str] = set()
        for label in labels:
            unreached.update(self._store.purge({"engine": "sglang", SCOPE_LABEL: label}).unreached)
        if unreached and not self._are_failed_drives(unreached):
            raise Error(f"cannot reach {', '.join(sorted(unreached))}")

    def _are_failed_drives(self, unreached: set[str]) -> bool:
        """Such a drive serves no page, and learns of the purge from the others when it returns."""
        drives = self._store.stats().drive_stats
        failed = {drive["path"] for drive in drives if drive["failed"]}
        return unreached <= failed and len(failed) < len(drives)
