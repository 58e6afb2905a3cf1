"""The verdict of `kvflash plan` in words, made from its JSON object."""

from kvflash.cli.plan.units import bandwidth, life
from kvflash.core.units import DAY_S, format_size
from kvflash.sizing.costs import TARGET_REDUCTION, WARRANTY_YEARS
from kvflash.sizing.planner import Fields, verdict
from kvflash.sizing.purchase import MAX_LOAD

_TARGET = f"{TARGET_REDUCTION:.0%}"
_NEGLIGIBLE_HITS = 0.0005


def paragraphs(plan: Fields) -> list[str]:
    best, assumed = plan["verdict"], plan["assumptions"]
    (layout,) = (each for each in plan["layouts"] if each["layout"] == best["layout"])
    (row,) = (r for r in layout["capacities"] if r["capacity_bytes"] == best["capacity_bytes"])
    where = format_size(best["capacity_bytes"])
    if len(plan["layouts"]) > 1:
        where += f" in {stores_name(layout)}"
    if best["meets_target"]:
        found = [_advice(best, where, assumed), _limits(best, row, assumed)]
    else:
        found = [_refusal(plan, row, where), _remedies(plan, layout)]
    others = [_alternative(each) for each in plan["layouts"] if each is not layout]
    found += [_state(row, plan), _budget(row, assumed), " ".join(others)]
    found.append(_prefill_overload(row, plan))
    return [text for text in found if text]


def stores_name(layout: Fields) -> str:
    return _counted(layout["stores"], f"{layout['layout']} store")


def _advice(best: Fields, where: str, assumed: Fields) -> str:
    drives, saving = _drives(best["drives"], assumed), best["saving_per_day"]
    fall = f"TTFT falls by {best['ttft_reduction']:.1%} (target {_TARGET})"
    if saving < 0:
        return (
            f"Flash meets the target but does not pay: with {where}, {fall}. That takes {drives}, "
            f"at a cost of {-saving:,.2f} a day more than the GPU time saved."
        )
    return (
        f"Buy {drives}. With that, flash is worth it from {where}: {fall}, at a net saving of "
        f"{saving:,.2f} a day."
    )


def _limits(best: Fields, row: Fields, assumed: Fields) -> str:
    needs = best["drives_for"]
    text = (
        f"{best['limited_by'].capitalize()} sets that number: space needs {needs['space']:,}, "
        f"bandwidth {needs['bandwidth']:,} (for a load of at most {MAX_LOAD:.0%}) and wear "
        f"{needs['wear']:,} (to last {WARRANTY_YEARS} years). The load is then "
        f"{best['drive_load']:.0%}{_when(assumed)}, and drive life "
        f"{life(best['drive_life_years'])}."
    )
    if (load := row["drive_load"] * assumed["peak_ratio"]) > 1:
        text += (
            f" Drives that give a host only {bandwidth(assumed['read_bytes_per_s'])} of reads and "
            f"{bandwidth(assumed['write_bytes_per_s'])} of writes are overloaded, at "
            f"{load:.0%} of their bandwidth{_when(assumed)}. "
            "The link to the GPUs must carry that too."
        )
    if needs["wear"] > (fewer := max(needs["space"], needs["bandwidth"])):
        rated = fewer * assumed["drive_size_bytes"] * assumed["dwpd"]
        budget = format_size(rated, decimal=True).replace(" ", "")
        text += (
            " A higher --dwpd needs fewer drives. To see what hits are left with "
            f"{_counted(fewer, 'drive')}, pass --write-budget {budget}."
        )
    return text


def _refusal(plan: Fields, row: Fields, where: str) -> str:
    best, assumed = plan["verdict"], plan["assumptions"]
    if assumed["read_bytes_per_s"] <= plan["break_even_read_bytes_per_s"]:
        text = "Flash is not worth it: reading a token back is no sooner than computing it."
    else:
        text = (
            f"Flash is not worth it: at best TTFT falls by {best['ttft_reduction']:z.1%}, short of "
            f"{_TARGET}."
        )
    text += (
        f" Running {where} would take {_drives(best['drives'], assumed)}; "
        f"{best['limited_by']} sets that number."
    )
    if (load := row["drive_load"] * assumed["peak_ratio"]) > 1:
        text += f" It overloads the assumed drives: {load:.0%} of their bandwidth{_when(assumed)}."
    return text


def _remedies(plan: Fields, layout: Fields) -> str:
    """A refusal may come from the options' defaults, and not from the traffic."""
    *smaller, largest = layout["capacities"]
    baseline, found = plan["baseline_hit_ratio"], []
    served = (largest["hit_ratio"] - baseline) / (1 - baseline)
    if served > TARGET_REDUCTION:
        needed = plan["break_even_read_bytes_per_s"] / (1 - TARGET_REDUCTION / served)
        found.append(
            f"Slow reads are the cause: {format_size(largest['capacity_bytes'])} meets the target "
            f"with a --read-bandwidth above {bandwidth(needed)}."
        )
    rising = not smaller or largest["hit_ratio"] - smaller[-1]["hit_ratio"] > _NEGLIGIBLE_HITS
    if rising and not largest["extrapolated"]:
        found.append("A larger --capacity than any tried here may get more hits.")
    return " ".join(found)


def _alternative(layout: Fields) -> str:
    best = verdict([layout])
    name, fall = stores_name(layout), f"{best['ttft_reduction']:z.1%}"
    if not best["meets_target"]:
        return f"With {name}, TTFT falls by {fall} at best."
    return (
        f"With {name}, {format_size(best['capacity_bytes'])} on "
        f"{_counted(best['drives'], 'drive')} ({best['limited_by']}) cuts TTFT by {fall}."
    )


def _state(row: Fields, plan: Fields) -> str:
    if not (state_bytes := plan["recurrent_state_bytes"]):
        return ""
    max_bytes = 2 * state_bytes * plan["assumptions"]["requests_per_s"] * DAY_S
    return (
        "You may need more drives and capacity than that: it counts "
        f"{format_size(row['written_bytes_per_day'])} of KV written a day, but not the checkpoints "
        f"of recurrent state, which add up to {format_size(max_bytes)}."
    )


def _budget(row: Fields, assumed: Fields) -> str:
    if assumed["write_budget_bytes"] is None:
        return ""
    hits, without = row["hit_ratio"], row["hit_ratio_without_budget"]
    if without - hits < _NEGLIGIBLE_HITS:
        return "The write budget costs no hits at that capacity."
    return (
        f"The write budget costs {1 - hits / without:.0%} of the hits at that capacity: the hit "
        f"ratio is {hits:.3f}, and {without:.3f} without it."
    )


def _prefill_overload(row: Fields, plan: Fields) -> str:
    assumed = plan["assumptions"]
    missed = 1 - max(row["hit_ratio"], plan["baseline_hit_ratio"])
    tokens_per_s = assumed["requests_per_s"] * assumed["prompt_tokens"] * missed
    load = (
        tokens_per_s * assumed["peak_ratio"] / assumed["prefill_tokens_per_s"] / assumed["replicas"]
    )
    if load <= 1:
        return ""
    return (
        f"Even with flash, prefill takes {load:.0%} of the time of "
        f"{_counted(assumed['replicas'], 'replica')}{_when(assumed)}, so requests would queue. "
        "Check --replicas and --prefill-speed."
    )


def _when(assumed: Fields) -> str:
    return " in the busiest hour" if assumed["peak_ratio"] > 1 else ""


def _drives(count: int, assumed: Fields) -> str:
    size = format_size(assumed["drive_size_bytes"], decimal=True)
    text = f"{_counted(count, 'drive')} of {size}"
    hosts = assumed["hosts"]
    return text if hosts == 1 else f"{text}, {count // hosts:,} for each host"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
