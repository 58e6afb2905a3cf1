"""Turns a store's evidence into the causes of its misses, each with its cure."""

import bisect
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvflash.core.stats import CURVE_MULTIPLES
from kvflash.core.units import DAY_S, format_size

Evidence = Mapping[str, Any]
"""As `volume.history.History.evidence` gives it."""

_ENOUGH = 0.9  # A cure is sized to bring this share of what it could.
_MAX_FIELDS = 5
_LIMIT_CURES = {
    "write_budget": (
        "the write budget did not allow it",
        "Raise write_budget if the drives' rating allows that, or add a drive",
    ),
    "slow_drive": (
        "the drives write more slowly than KV arrives",
        "Add a drive with `kvflash drive add`, or use faster ones",
    ),
    "quota": ("their tenant's quota had no room", "Raise it with `kvflash quota`"),
    "no_room": ("pins and keeps left no room", "Pin less, or raise the capacity"),
    "policy": ("the policy would have evicted them at once", "Raise the capacity"),
    "failed": ("a drive or the server failed", "See `kvflash stat` and the server's log"),
    "invalid": ("their KV was NaN, or their labels were not valid", "See the engine's log"),
}


@dataclass(frozen=True)
class Finding:
    cause: str
    missed_blocks: int
    reason: str
    """It completes "So many blocks missed because ..."."""
    cure: str
    gained_blocks: int
    """The most further hits that the cure would have brought."""


def findings_of(evidence: Evidence) -> list[Finding]:
    """The largest first."""
    kinds = (_new, _evicted, _expired, _not_written, _gone)
    findings = [each for kind in kinds for each in kind(evidence) if each.missed_blocks]
    return sorted(findings, key=lambda finding: -finding.missed_blocks)


def _new(evidence: Evidence) -> Iterator[Finding]:
    left = evidence["miss_causes"]["new"]
    for model in evidence["changed_models"]:
        blocks, fields = min(left, model["blocks"]), model["fields"]
        left -= blocks
        named = ", ".join(map(json.dumps, fields[:_MAX_FIELDS]))
        more = f" and {len(fields) - _MAX_FIELDS} more" if len(fields) > _MAX_FIELDS else ""
        yield Finding(
            "identity_changed",
            blocks,
            f"the model {json.dumps(model['labels'].get('model'))} now runs with another value of "
            f"{named}{more}, so the KV that was stored before cannot be used",
            "If that was not meant, change it back. Otherwise the store warms up again by itself",
            blocks,
        )
    reason, cure = "they had never been seen", "Nothing in the store can change that"
    if any(evidence["matched_blocks"]):
        low, high = _octave_at(evidence["matched_blocks"], 0.5)
        length = _blocks(*_octave_at(evidence["chain_blocks"], 0.5))
        diverges = f"after {_blocks(low, high)}" if high else "in its first block"
        reason += f": a typical such prompt has {length}, and differs from all others {diverges}"
        cure = (
            "If prompts share text past that point, move what varies, such as a time or a user's "
            "name, to their end. Otherwise this traffic does not repeat, and no cache can serve it"
        )
    yield Finding("never_repeats", left, reason, cure, left)


def _evicted(evidence: Evidence) -> Iterator[Finding]:
    missed, asked = evidence["miss_causes"]["evicted"], evidence["looked_up_blocks"]
    found = asked - sum(evidence["miss_causes"].values())
    sizes = [
        (point["capacity_bytes"], multiple, round(point["hit_ratio"] * asked) - found)
        for multiple, point in zip(CURVE_MULTIPLES, evidence["hit_curve"], strict=True)
        if point["capacity_bytes"] and multiple >= 1
    ]
    largest, _, most = sizes[-1]
    cure, gain = f"Even {format_size(largest)} would hardly help; check quotas", missed
    if most > (1 - _ENOUGH) * missed:
        size, multiple, gain = next(each for each in sizes if each[2] >= _ENOUGH * most)
        cure = f"Raise the capacity to {format_size(size)}, which is {multiple} times as much"
        if multiple == 1:
            cure = "The capacity has been raised since, and is large enough now"
    reason = "the store was too small and had evicted them"
    yield Finding("too_small", missed, reason, cure, min(gain, missed))


def _expired(evidence: Evidence) -> Iterator[Finding]:
    if missed := evidence["miss_causes"]["expired"]:
        _, needed_s = _octave_at(evidence["expired_after_s"], _ENOUGH)
        reason = "they had lain unused for longer than the retention"
        cure = f"Raise retention to {_duration(needed_s)}, if you may keep prompts that long"
        yield Finding("retention", missed, reason, cure, missed)


def _not_written(evidence: Evidence) -> Iterator[Finding]:
    """These misses are shared out among the limits, by the blocks that each has dropped."""
    drops = evidence["drop_causes"]
    for limit, dropped in drops.items():
        missed = round(evidence["miss_causes"]["not_written"] * dropped / sum(drops.values()))
        reason, cure = _LIMIT_CURES[limit]
        yield Finding(limit, missed, f"they were not written, since {reason}", cure, missed)


def _gone(evidence: Evidence) -> Iterator[Finding]:
    removed, lost = evidence["miss_causes"]["removed"], evidence["miss_causes"]["lost"]
    yield Finding("removed", removed, "they were deleted or purged", "Remove less", removed)
    reason, cure = "they were damaged, or their drive failed", "Run `kvflash-fsck`"
    yield Finding("lost", lost, reason, cure, lost)


def _octave_at(counts: Sequence[int], share: float) -> tuple[int, int]:
    """The bounds of that quantile, from counts by the bit length of a value."""
    bits = bisect.bisect_left(list(itertools.accumulate(counts)), share * sum(counts))
    return 1 << bits >> 1, (1 << bits) - 1


def _blocks(low: int, high: int) -> str:
    return "1 block" if high == 1 else f"{low} to {high} blocks"


def _duration(seconds: int) -> str:
    """Rounded up, as `retention` takes it."""
    units = ((DAY_S, "d"), (3600, "h"), (60, "m"), (1, "s"))
    unit_s, name = next((each for each in units if seconds >= 2 * each[0]), units[-1])
    return f"{seconds // unit_s + 1}{name}"
