"""The text that `kvflash plan` prints, made from its JSON object."""

import textwrap

from kvflash.cli.plan.units import bandwidth, duration, life
from kvflash.cli.plan.verdict import paragraphs
from kvflash.core.units import format_size
from kvflash.sizing.costs import WARRANTY_YEARS
from kvflash.sizing.planner import Fields

_WIDTH = 100


def render(plan: Fields, formula: str, default_flags: set[str]) -> str:
    assumed = plan["assumptions"]
    notes = [
        *plan["notes"],
        f"The store evicts by LRU, holds {assumed['usable_share']:.0%} of its capacity as blocks, "
        f"and writes up to {assumed['write_amplification']:g} bytes for each new one.",
        "Time to first token (TTFT) is a mean: read-back, then prefill at a constant speed, with "
        "no queue.",
        "The table's drive life and cost are of flash as large as the capacity, paid off over "
        f"{WARRANTY_YEARS} years or its life, if shorter. Its last column and the verdict count "
        "whole drives.",
        *_fleet_notes(assumed),
    ]
    lines = [
        f"KV per token   {plan['kv_bytes_per_token']:,} bytes: {formula}",
        *_windows_and_state(plan),
        f"Break-even     read-back beats recompute above "
        f"{bandwidth(plan['break_even_read_bytes_per_s'])}, or while prefill is below "
        f"{plan['break_even_prefill_tokens_per_s']:,.0f} tokens/s",
        f"Without flash  TTFT {duration(plan['baseline_ttft_s'])}, "
        f"hit ratio {plan['baseline_hit_ratio']:.3f}",
        "",
        *_table(plan),
        "",
        *(_fill(text) + "\n" for text in paragraphs(plan)),
        "Assumptions",
        *(
            f"  {flag:<25}{text}{' (default)' if flag in default_flags else ''}"
            for flag, text in _inputs(assumed).items()
        ),
        *(_fill(note, "  - ") for note in notes),
    ]
    return "\n".join(lines)


def _windows_and_state(plan: Fields) -> list[str]:
    lines = []
    if windowed := plan["window_kv_bytes_per_token"]:
        lines.append(
            f"Windows        {windowed:,} of those bytes; a hit reads them for the last "
            f"{plan['window_tokens']:,} tokens only"
        )
    if state := plan["recurrent_state_bytes"]:
        lines.append(
            f"State          {format_size(state)} a checkpoint, as much as the KV of "
            f"{state / plan['kv_bytes_per_token']:,.0f} tokens; a request writes up to two"
        )
    return lines


def _fill(text: str, bullet: str = "") -> str:
    indent = " " * len(bullet)
    return textwrap.fill(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
    )


def _fleet_notes(assumed: Fields) -> list[str]:
    notes = []
    if assumed["replicas"] > 1:
        notes.append(
            "Each replica has a private store, or each host a shared one. The capacity and the "
            "write budget are split equally among the stores."
        )
    if assumed["hosts"] > 1:
        notes.append(
            "A cluster is taken as one cache, on a network as fast as the drives. Drive load is "
            "that of the busiest host."
        )
    if assumed["write_budget_bytes"]:
        notes.append(
            "A new store starts with a day's write budget. The figures are for when that is spent."
        )
    return notes


def _table(plan: Fields) -> list[str]:
    layouts = plan["layouts"]
    rows = [
        (layout["layout"], layout["capacities"][number])
        for number in range(len(plan["capacities"]))
        for layout in layouts
    ]
    cells = [_cells(name, row) for name, row in rows]
    if len(layouts) == 1:
        del cells[0]["|stores"]
    if plan["assumptions"]["write_budget_bytes"] is None:
        del cells[0]["without|budget"]
    columns = [[*heading.split("|"), *(each[heading] for each in cells)] for heading in cells[0]]
    widths = [max(map(len, column)) for column in columns]
    lines = ["  ".join(map(str.rjust, line, widths)) for line in zip(*columns, strict=True)]
    if any(row["extrapolated"] for _, row in rows):
        lines.append("* The trace does not fill it: retention is extrapolated, hits may be higher.")
    if any(row["drive_load"] > 1 for _, row in rows):
        lines.append("! Overloaded: that TTFT takes more bandwidth than a host is assumed to have.")
    return lines


def _cells(layout: str, row: Fields) -> dict[str, str]:
    """By heading, whose two lines a bar separates."""
    return {
        "|capacity": format_size(row["capacity_bytes"]),
        "|stores": layout,
        "hit|ratio": f"{row['hit_ratio']:.3f}",
        "without|budget": f"{row['hit_ratio_without_budget']:.3f}",
        "|retention": ("*" if row["extrapolated"] else "") + duration(row["retention_s"]),
        "|TTFT": duration(row["ttft_s"]),
        "TTFT|fall": f"{row['ttft_reduction']:z.1%}",
        "drive|load": ("!" if row["drive_load"] > 1 else "") + f"{row['drive_load']:.0%}",
        "written|a day": format_size(row["written_bytes_per_day"]),
        "drive|life": life(row["drive_life_years"]),
        "cost|a day": f"{row['drive_cost_per_day']:,.2f}",
        "GPU saved|a day": f"{row['gpu_saving_per_day']:,.2f}",
        "drives,|set by": f"{row['purchase']['drives']:,} {row['purchase']['limited_by']}",
    }


def _inputs(assumed: Fields) -> dict[str, str]:
    rate = {"--rate": f"{assumed['requests_per_s']:.4g} requests/s"}
    prompt = f"{assumed['prompt_tokens']:,.0f}"
    if assumed["trace"] is None:
        traffic = rate | {
            "--prompt-tokens": prompt,
            "--reuse": f"{assumed['reuse']:g}",
            "--reuse-gap": duration(assumed["reuse_gap_s"]),
        }
    else:
        traffic = {
            "--trace": f"{assumed['trace']}, with a mean prompt of {prompt} tokens",
            "--block-tokens": str(assumed["block_tokens"]),
        } | rate
    daily_bytes = assumed["write_budget_bytes"]
    budget = f"{format_size(daily_bytes, decimal=True)} a day" if daily_bytes else "none (default)"
    return traffic | {
        "--replicas": f"{assumed['replicas']:,}",
        "--hosts": f"{assumed['hosts']:,}",
        "--routing": assumed["routing"],
        "--write-budget": budget,
        "--ram": format_size(assumed["ram_bytes"]),
        "--compression-ratio": f"{assumed['compression_ratio']:g}",
        "--prefill-speed": f"{assumed['prefill_tokens_per_s']:,.10g} tokens/s",
        "--read-bandwidth": bandwidth(assumed["read_bytes_per_s"]),
        "--write-bandwidth": bandwidth(assumed["write_bytes_per_s"]),
        "--drive-size": format_size(assumed["drive_size_bytes"], decimal=True),
        "--drive-read-bandwidth": bandwidth(assumed["drive_read_bytes_per_s"]),
        "--drive-write-bandwidth": bandwidth(assumed["drive_write_bytes_per_s"]),
        "--dwpd": f"{assumed['dwpd']:g} drive writes a day",
        "--drive-price": f"{assumed['drive_price_per_tb']:g} a TB",
        "--gpu-price": f"{assumed['gpu_price_per_hour']:g} an hour",
    }
