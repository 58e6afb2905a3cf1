"""Without `shared`, one store for each rank. The ranks of a host split the configured budgets.

A single rank's store is the path itself. Several ranks each have a folder `rank-R-of-N` in it.
"""

import contextlib
import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from sglang.srt.runtime_context import get_parallel

from kvflash.adapters.backend import Backend, Settings
from kvflash.core.errors import CapacityError, Error, NotAStoreError
from kvflash.core.units import format_size
from kvflash.volume.folders import DEFAULT_CAPACITY_BYTES, LOG_NAME, MIN_CAPACITY_BYTES


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    local_count: int
    """How many ranks run on this host."""

    @classmethod
    def of_this_process(cls) -> "Rank":
        """`HiCacheStorageConfig` lacks the data-parallel rank and size, so ask SGLang's context."""
        parallel = get_parallel()
        # With attention DP, `dp_rank` numbers parts of the TP group, which `tp_rank` covers.
        replica = parallel.dp_rank if parallel.dp_size > 1 else 0
        stage = replica * parallel.pp_size + parallel.pp_rank
        count = parallel.dp_size * parallel.pp_size * parallel.tp_size
        number = stage * parallel.tp_size + parallel.tp_rank
        return cls(number, count, max(1, count // parallel.nnodes))

    def share(self, settings: Settings) -> Settings:
        """This rank's part of the settings. Raises if the paths were laid out for other ranks."""
        if (options := settings.options) is None or settings.shared:
            return settings
        for path in options.paths:
            self._check(path)
        if self.count == 1:
            return settings
        paths = [path / f"rank-{self.number}-of-{self.count}" for path in options.paths]
        if options.capacity_bytes is None:
            if not any(os.path.exists(path / LOG_NAME) for path in paths):
                options = dataclasses.replace(options, capacity_bytes=DEFAULT_CAPACITY_BYTES)
        elif options.capacity_bytes < (least := MIN_CAPACITY_BYTES * self.local_count):
            raise CapacityError(
                f"kvflash: capacity must be at least {format_size(least)} "
                f"for {self.local_count} ranks"
            )
        return dataclasses.replace(settings, options=options).share(paths, self.local_count)

    def open(self, share: Settings) -> Backend:
        try:
            return Backend(share)
        except Error as error:  # The prefix shows its source in SGLang's log.
            split = isinstance(error, CapacityError) and self.local_count > 1 and not share.shared
            note = f" (these sizes are of one of {self.local_count} ranks; capacity is for all)"
            text = str(error).removeprefix("kvflash: ")
            raise type(error)(f"kvflash: {text}{note if split else ''}") from None

    def _check(self, path: Path) -> None:
        others = []
        with contextlib.suppress(OSError):  # The store reports a failed drive when it opens.
            if self.count > 1 and path.is_block_device():
                raise ValueError(
                    f"kvflash: {self.count} ranks cannot share the raw device {path}; "
                    'add "shared": true, or give a directory'
                )
            if self.count > 1 and (path / LOG_NAME).exists():
                others.append(path / LOG_NAME)
            stores = (log.parent for log in sorted(path.glob(f"rank-*-of-*/{LOG_NAME}")))
            others += [each for each in stores if not each.name.endswith(f"-of-{self.count}")]
        if others:
            raise NotAStoreError(
                f"kvflash: {path} holds the cache of a server with another number of ranks than "
                f"{self.count}, which would not count toward the capacity; use another path, or "
                f"remove {' '.join(map(str, others))}"
            )
