"""How a put is compressed in bounded memory: in steps, each while the one before is written."""

from collections.abc import Iterator, Sequence

from kvflash import _native
from kvflash.core.units import MIB
from kvflash.io.semaphore import Semaphore
from kvflash.io.waiting import Waiter

_MEMORY_MIB = 128
_MIN_STEP_BYTES, _MAX_STEP_BYTES = 4 * MIB, 16 * MIB


class EncodingMemory(Semaphore):
    def __init__(self) -> None:
        super().__init__(_MEMORY_MIB)

    async def reserve(self, call: _native.Call, sizes: Sequence[int], waiter: Waiter) -> None:
        """Waits for room for two steps of a put with blocks of these sizes."""
        nbytes = min(sum(sizes), 2 * max(_MAX_STEP_BYTES, *sizes))
        await self.take(call, waiter, -(-nbytes // MIB))


def steps_of(positions: Sequence[int], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Nothing overlaps the first step's encoding or the last one's write, so there are several."""
    total = sum(map(sizes.__getitem__, positions))
    most = min(max(total // 4, _MIN_STEP_BYTES), _MAX_STEP_BYTES)
    step: list[int] = []
    nbytes = 0
    for position in positions:
        if step and nbytes + sizes[position] > most:
            yield step
            step, nbytes = [], 0
        step.append(position)
        nbytes += sizes[position]
    if step:
        yield step
