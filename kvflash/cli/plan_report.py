"""The text that `kvflash plan` prints, made from its JSON object."""

import textwrap
from typing import Any

from kvflash.core.units import format_size
from kvflash.sizing.costs import TARGET_REDUCTION, WARRANTY_YEARS

Fields = dict[str, Any]

_WIDTH = 100
_HEADINGS = (
    ("", "hit", "", "", "TTFT", "drive", "written", "drive", "cost", "GPU saved"),
    ("capacity", "ratio", "retention", "TTFT", "fall", "load", "a day", "life", "a day", "a day"),
)


def render(plan: Fields, formula: str, default_flags: set[str]) -> str:
    assumed = plan["assumptions"]
    notes = [
        *plan["notes"],
        f"The store evicts by LRU, holds {assumed['usable_share']:.0%} of its capacity as blocks, "
        f"and writes {assumed['write_amplification']:g} bytes for each new one.",
        "Time to first token (TTFT) is a mean: read-back, then prefill at a constant speed, with "
        "no queue.",
        f"A drive is as large as its store, and is paid off over {WARRANTY_YEARS} years or its "
        "life, if shorter.",
    ]
    lines = [
        f"KV per token   {plan['kv_bytes_per_token']:,} bytes: {formula}",
        f"Break-even     read-back beats recompute above "
        f"{_bandwidth(plan['break_even_read_bytes_per_s'])}, or while prefill is below "
        f"{plan['break_even_prefill_tokens_per_s']:,.0f} tokens/s",
        f"Without flash  TTFT {_time(plan['baseline_ttft_s'])}, "
        f"hit ratio {plan['baseline_hit_ratio']:.3f}",
        "",
        *_table(plan["capacities"]),
        "",
        textwrap.fill(_verdict(plan), _WIDTH),
        "",
        "Assumptions",
        *(
            f"  {flag:<21}{text}{' (default)' if flag in default_flags else ''}"
            for flag, text in _inputs(assumed).items()
        ),
        *(textwrap.fill(n, _WIDTH, initial_indent="  - ", subsequent_indent="    ") for n in notes),
    ]
    return "\n".join(lines)


def _table(outcomes: list[Fields]) -> list[str]:
    rows = [*_HEADINGS, *map(_cells, outcomes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    if any(outcome["extrapolated"] for outcome in outcomes):
        lines.append("* The trace does not fill it: retention is extrapolated, hits may be higher.")
    return lines


def _cells(outcome: Fields) -> tuple[str, ...]:
    life_years = outcome["drive_life_years"]
    return (
        format_size(outcome["capacity_bytes"]),
        f"{outcome['hit_ratio']:.3f}",
        ("*" if outcome["extrapolated"] else "") + _time(outcome["retention_s"]),
        _time(outcome["ttft_s"]),
        f"{outcome['ttft_reduction']:z.1%}",
        f"{outcome['drive_load']:.0%}",
        format_size(outcome["written_bytes_per_day"]),
        f"{life_years:,.1f} y" if life_years >= 1 else _time(life_years * 365 * 86400),
        f"{outcome['drive_cost_per_day']:,.2f}",
        f"{outcome['gpu_saving_per_day']:,.2f}",
    )


def _verdict(plan: Fields) -> str:
    outcomes, target = plan["capacities"], f"{TARGET_REDUCTION:.0%}"
    if least := next((outcome for outcome in outcomes if outcome["worth_it"]), None):
        net = least["gpu_saving_per_day"] - least["drive_cost_per_day"]
        text = (
            f"Flash is worth it from {format_size(least['capacity_bytes'])}: TTFT falls by "
            f"{least['ttft_reduction']:.1%} (target {target}), at a net "
            f"{'saving' if net >= 0 else 'cost'} of {abs(net):,.2f} a day."
        )
        if least["drive_life_years"] < WARRANTY_YEARS:
            text += " Flash of that size wears out early: spread the writes over more of it."
        return text
    if plan["assumptions"]["read_bytes_per_s"] <= plan["break_even_read_bytes_per_s"]:
        return "Flash is not worth it: reading a token back is no sooner than computing it."
    best = max(outcomes, key=lambda outcome: outcome["ttft_reduction"])
    fall = f"{best['ttft_reduction']:.1%} at {format_size(best['capacity_bytes'])}"
    if best["ttft_reduction"] >= TARGET_REDUCTION:
        return (
            f"Flash is not worth it on these drives: TTFT would fall by {fall}, but that takes "
            f"{best['drive_load']:.0%} of their bandwidth."
        )
    return f"Flash is not worth it: at best TTFT falls by {fall}, short of {target}."


def _inputs(assumed: Fields) -> dict[str, str]:
    rate = {"--rate": f"{assumed['requests_per_s']:.4g} requests/s"}
    prompt = f"{assumed['prompt_tokens']:,.0f}"
    if assumed["trace"] is None:
        traffic = rate | {
            "--prompt-tokens": prompt,
            "--reuse": f"{assumed['reuse']:g}",
            "--reuse-gap": _time(assumed["reuse_gap_s"]),
        }
    else:
        traffic = {
            "--trace": f"{assumed['trace']}, with a mean prompt of {prompt} tokens",
            "--block-tokens": str(assumed["block_tokens"]),
        } | rate
    return traffic | {
        "--ram": format_size(assumed["ram_bytes"]),
        "--compression-ratio": f"{assumed['compression_ratio']:g}",
        "--prefill-speed": f"{assumed['prefill_tokens_per_s']:,.10g} tokens/s",
        "--read-bandwidth": _bandwidth(assumed["read_bytes_per_s"]),
        "--write-bandwidth": _bandwidth(assumed["write_bytes_per_s"]),
        "--dwpd": f"{assumed['dwpd']:g} drive writes a day",
        "--drive-price": f"{assumed['drive_price_per_tb']:g} a TB",
        "--gpu-price": f"{assumed['gpu_price_per_hour']:g} an hour",
    }


def _bandwidth(bytes_per_s: float) -> str:
    return (
        f"{bytes_per_s / 1e9:.4g} GB/s" if bytes_per_s >= 1e9 else f"{bytes_per_s / 1e6:.4g} MB/s"
    )


def _time(seconds: float) -> str:
    for unit, length_s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length_s:
            return f"{seconds / length_s:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"
