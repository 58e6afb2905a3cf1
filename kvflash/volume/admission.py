"""How much of a put to write, when the write budget or the drives' speed does not allow all.

`native/history/admission.h` ranks the blocks. This says what share of them there is room for.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kvflash import _native
from kvflash.core.stats import DropCause
from kvflash.volume.write_budget import WriteBudget


class Terms(NamedTuple):
    """The first two are those of `client.interface.Offer`."""

    backlog: float = 0
    whole: bool = False
    is_chosen: bool = False
    """A preview has chosen its blocks already, so only the budget's hard limit applies."""


def choose(
    admission: _native.Admission,
    budget: WriteBudget,
    chain: _native.Chain,
    sizes: dict[int, int],
    stored_blocks: int,
    terms: Terms,
) -> tuple[int, DropCause]:
    """How many of the leading new blocks to write, and why no more. It spends nothing.

    `sizes` has the bytes of each new block, by its position in the chain.
    """
    count, cause = len(sizes), DropCause.WRITE_BUDGET
    if not terms.is_chosen:
        share = budget.share_to_write(sum(sizes.values()))
        if terms.backlog and 1 - terms.backlog < share:
            share, cause = 1 - terms.backlog, DropCause.SLOW_DRIVE
        if not terms.whole:  # Its worth lies in blocks of other puts, which cannot be seen here.
            count = admission.choose(chain, list(sizes), share, stored_blocks)
    if (left_bytes := budget.left_bytes()) is not None:
        fitting = bisect.bisect(list(itertools.accumulate(sizes.values())), left_bytes)
        if fitting < count:
            return 0 if terms.whole else fitting, DropCause.WRITE_BUDGET
    return count, cause


class SimulatedAdmission:
    """A store's choice of what to write under a budget, for a replay that has no store."""

    def __init__(self, bytes_per_day: int, block_bytes: int, debt_bytes: float = 0) -> None:
        self._now_s = 0.0
        self._budget = WriteBudget(bytes_per_day, lambda: self._now_s, debt_bytes=debt_bytes)
        self._block_bytes = block_bytes
        self._admission = _native.Admission()

    def admit(
        self, chain: Sequence[bytes], new: list[bytes], stored_blocks: int, now_s: float
    ) -> list[bytes]:
        """Those of a request's `new` keys that get written."""
        self._now_s, positions = now_s, dict(zip(chain, itertools.count()))
        sizes = {positions[key]: self._block_bytes for key in new}
        keys = _native.Chain(chain)
        count, _ = choose(self._admission, self._budget, keys, sizes, stored_blocks, Terms())
        self._budget.spend(count * self._block_bytes)
        return new[:count]
