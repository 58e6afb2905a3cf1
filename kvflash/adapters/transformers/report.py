"""The figures of a call, and of all calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class RowReport(NamedTuple):
    """The figures of `Report`, for one prompt of a batch."""

    prompt_tokens: int
    cached_tokens: int = 0
    cached_bytes: int = 0
    stored_tokens: int = 0


@dataclass(frozen=True)
class Report:
    """What the store did for one call of `generate` or `warm`, summed over its rows."""

    cached_tokens: int = 0
    """Tokens of the prompt that were read back and not computed."""
    cached_bytes: int = 0
    restore_s: float = 0.0
    stored_tokens: int = 0
    """Tokens, of the prompt and the answer, whose KV was new to the store."""
    uncached_reason: str | None = None
    prompt_tokens: int = 0
    """Not counting padding."""
    rows: tuple[RowReport, ...] = ()


def summed(rows: Iterable[RowReport], restore_s: float = 0.0, reason: str | None = None) -> Report:
    rows = tuple(rows)
    sums = {name: sum(getattr(row, name) for row in rows) for name in RowReport._fields}
    return Report(restore_s=restore_s, uncached_reason=reason, rows=rows, **sums)


class Totals(NamedTuple):
    """The sums over all calls of `generate` so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
