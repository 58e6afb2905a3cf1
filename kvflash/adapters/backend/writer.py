"""An engine's puts, each with the labels of its engine, model and tenant."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvflash.adapters.backend.jobs import result_of
from kvflash.adapters.model_label import model_label
from kvflash.client.interface import BlockStore
from kvflash.core.buffers import Block
from kvflash.core.finite import count_without_nan_vector
from kvflash.core.labels import MAX_LABELS, MAX_SET_BYTES, MAX_VALUE_BYTES, Labels, pack_labels
from kvflash.core.stats import PutStatus

logger = logging.getLogger("kvflash")

_MAX_EXTRA_LABELS = MAX_LABELS - 3
_MAX_EXTRA_BYTES = MAX_SET_BYTES - 2 * MAX_VALUE_BYTES - 76
"""The rest is for the longest model and tenant, the engine, and the names of all three."""
_LOG_INTERVAL_S = 60.0


def parse_labels(given: Labels | None) -> dict[str, str]:
    """Checks the `labels` option. It must leave room for the labels that an adapter adds."""
    if given is None:
        return {}
    packed = pack_labels(given)
    if own := sorted({"engine", "model"} & given.keys()):
        raise ValueError(f"labels cannot have {' or '.join(own)}, which the adapter sets itself")
    text_bytes = len(packed) - 3 * len(given)
    if len(given) > _MAX_EXTRA_LABELS or text_bytes > _MAX_EXTRA_BYTES:
        raise ValueError(
            f"labels has {len(given)} labels of {text_bytes} bytes in all, "
            f"and may have {_MAX_EXTRA_LABELS} of {_MAX_EXTRA_BYTES}"
        )
    return dict(given)


class Writer:
    """Any thread may call."""

    def __init__(self, store: BlockStore, engine: str, labels: Labels) -> None:
        self._store = store
        self._labels = {**labels, "engine": engine}
        self._next_warning_at = 0.0
        self.dropped_blocks = 0
        """Those that never reached the store, which therefore has not counted them."""
        # A job may start on an engine's scheduler, which must not spend its time on the scan.
        self._scanner = ThreadPoolExecutor(1, "kvflash-scan")

    async def put(
        self,
        keys: Sequence[bytes],
        blocks: Sequence[Block | None],
        model: str,
        tenant: object = None,
        *,
        start: int = 0,
        names: Sequence[bytes] | None = None,
        more_labels: Labels | None = None,
        dtype: str | None = None,
    ) -> list[PutStatus]:
        """`submit_put` for a job. `tenant` is as a request gave it, or None.

        `more_labels` may have one label, and only without a `tenant`: there is room for no more.

        If the store refuses the labels, the blocks are dropped: without them, a purge of their
        tenant would miss them. With a `dtype`, the first block that has a vector of NaN or
        infinity is dropped too, with all that follow it.
        """
        refused: list[PutStatus] = []
        count = len(blocks)
        if dtype:
            count = await result_of(self._scanner.submit(count_without_nan_vector, blocks, dtype))
        if count < len(blocks):
            refused = self._drop(blocks[count:], "their KV is NaN or infinite")
            keys, blocks, names = keys[: start + count], blocks[:count], names and names[:count]
        labels: dict[str, Any] = {**self._labels, "model": model_label(model)}
        labels.update(more_labels or {})
        if tenant is not None:
            labels["tenant"] = tenant
        try:
            statuses = await result_of(self._store.submit_put(keys, blocks, start, labels, names))
        except (TypeError, ValueError) as error:
            statuses = self._drop(blocks, error)
        return statuses + refused

    def note_dropped(self, count: int, reason: object) -> None:
        self.dropped_blocks += count
        if (now := time.monotonic()) >= self._next_warning_at:
            self._next_warning_at = now + _LOG_INTERVAL_S
            logger.warning(
                "kvflash: blocks were not stored (%d so far): %s", self.dropped_blocks, reason
            )

    def _drop(self, blocks: Sequence[Block | None], reason: object) -> list[PutStatus]:
        statuses = [PutStatus.DUPLICATE if b is None else PutStatus.DROPPED for b in blocks]
        self.note_dropped(statuses.count(PutStatus.DROPPED), reason)
        return statuses
