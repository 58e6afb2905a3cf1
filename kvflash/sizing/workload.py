"""The traffic that a plan is for: that of a trace, or what is assumed in its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvflash.sizing.curve import Point, assumed_point, traced_points
from kvflash.sizing.trace import Request

DEFAULT_REQUESTS_PER_S = 1.0


@dataclass(frozen=True)
class Workload:
    requests_per_s: float
    prompt_tokens: float
    points: list[Point]
    """One for each of the sizes asked for."""
    notes: list[str]


def assumed_workload(
    held_tokens: Sequence[float],
    requests_per_s: float,
    prompt_tokens: int,
    reuse: float,
    gap_s: float,
) -> Workload:
    tokens_per_s = requests_per_s * prompt_tokens
    points = [assumed_point(held, tokens_per_s, reuse, gap_s) for held in held_tokens]
    note = (
        f"There is no trace, so the hit ratios are assumed, not measured: {reuse:.0%} of prompt "
        f"tokens repeat an earlier prefix, after exponential gaps with a mean of {gap_s:g} s."
    )
    return Workload(requests_per_s, prompt_tokens, points, [note])


def traced_workload(
    held_tokens: Sequence[float],
    requests: Sequence[Request],
    block_tokens: int,
    requests_per_s: float | None = None,
    advance: Callable[[], object] = lambda: None,
) -> Workload:
    """A `requests_per_s` replaces the trace's own pace. `advance` is called for each request."""
    notes = [
        "The trace starts with an empty cache, which understates hits and overstates writes. "
        "Each of its ids takes a whole block."
    ]
    count, span_s = len(requests), requests[-1].time_s - requests[0].time_s
    if span_s > 0 and any(request.timed for request in requests):
        own_rate = count / span_s
        rate = requests_per_s or own_rate
        times_s = [request.time_s * own_rate / rate for request in requests]
        if requests_per_s:
            notes.append(
                f"The trace has {own_rate:.3g} requests a second and is played at {rate:g}. "
                "The same users come at another pace; more users would need more capacity."
            )
    else:
        rate = requests_per_s or DEFAULT_REQUESTS_PER_S
        times_s = [number / rate for number in range(count)]
        notes.append(f"No time passes in the trace, so {rate:g} requests a second are assumed.")

    chains = [request.keys for request in requests]
    prompt_tokens = fmean(r.input_tokens or len(r.keys) * block_tokens for r in requests)
    mean_blocks = fmean(map(len, chains))
    if abs(prompt_tokens / block_tokens - mean_blocks) > 1:
        notes.append(
            f"The trace has {prompt_tokens / mean_blocks:.0f} tokens for each id, not "
            f"{block_tokens}: check the tokens in a block, on which every figure depends."
        )
    capacities = [int(held // block_tokens) for held in held_tokens]
    return Workload(rate, prompt_tokens, traced_points(chains, times_s, capacities, advance), notes)
