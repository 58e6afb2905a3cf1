"""Runs a step of any length on a spilling pool, in as many forward passes as its pages allow."""

import bisect
import contextlib
import functools
from collections import deque
from collections.abc import Callable, Sequence

import torch

from kvflash.paged.pool import PagedSequence
from kvflash.paged.spill import SpillingPool
from kvflash.paged.step import Step, count_new_pages

Forward = Callable[[Step], torch.Tensor]
_Part = tuple[PagedSequence, list[int]]


def run_in_passes(
    pool: SpillingPool, step: Step, forward: Forward, all_logits: bool
) -> torch.Tensor:
    """What `forward(step)` would give: a row for each token, or else for each sequence.

    After an error the sequences are as they were.
    """
    for sequence in step.sequences:
        sequence.check()
    pending = deque(zip(step.sequences, step.tokens, strict=True))
    wanted = sum(count_new_pages(sequence, len(tokens)) for sequence, tokens in pending)
    if wanted <= pool.allocator.unheld_pages or wanted <= pool.room_pages():
        return _run(pool, list(pending), forward)
    outputs = []
    with contextlib.ExitStack() as stack:
        before = [stack.enter_context(sequence.fork()) for sequence in step.sequences]
        try:
            while pending:
                parts = _take_fitting(pending, pool.room_pages())
                output = _run(pool, parts, forward)
                is_cut = bool(pending) and pending[0][0] is parts[-1][0]
                outputs.append(output[:-1].clone() if is_cut and not all_logits else output)
        except BaseException:
            for sequence, fork in zip(step.sequences, before, strict=True):
                pool.roll_back(sequence, fork)
            raise
    return torch.cat(outputs)


def _run(pool: SpillingPool, parts: Sequence[_Part], forward: Forward) -> torch.Tensor:
    sequences = [sequence for sequence, _ in parts]
    return pool.with_recomputation(
        sequences, lambda: forward(Step(sequences, [t for _, t in parts]))
    )


def _take_fitting(pending: deque[_Part], room_pages: int) -> list[_Part]:
    """Takes the leading tokens that fit. If none does it takes one, so that its step raises."""
    parts: list[_Part] = []
    while pending:
        sequence, tokens = pending[0]
        pages = functools.partial(count_new_pages, sequence)
        counts = range(1, len(tokens) + 1)
        count = bisect.bisect_right(counts, room_pages, key=pages) or int(not parts)
        if count:
            parts.append((sequence, tokens[:count]))
            room_pages -= pages(count)
        if count < len(tokens):
            pending[0] = sequence, tokens[count:]
            break
        pending.popleft()
    return parts
