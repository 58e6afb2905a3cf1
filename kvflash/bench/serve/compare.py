"""Runs each tier in a process of its own, in turns, and tabulates the results."""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from tqdm import tqdm

from kvflash.bench.isolation import Tick, in_new_process, preload
from kvflash.bench.job import median_run
from kvflash.bench.serve.scenario import FS, NO_TIER, OURS, Scenario, Served

EmptyDirectory = Callable[[], AbstractContextManager[Path]]
_NAMES = {NO_TIER: "no tier", FS: "vLLM's fs", OURS: "kvflash"}


def compare(
    scenario: Scenario,
    tiers: Sequence[str],
    rounds: int,
    directory: EmptyDirectory,
    driver: str = "kvflash.bench.serve.clients",
) -> dict[str, Served]:
    """For each tier, the run with the median of tokens a second. Each run gets a `directory`.

    `driver` is the module whose `serve` runs the engine. Only the new processes import it.
    """
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    preload([driver])
    runs: dict[str, list[Served]] = {tier: [] for tier in tiers}
    total = len(scenario.prompts) * len(tiers) * rounds
    with tqdm(total=total, unit="request", disable=None, leave=False) as bar:
        for tier in [*tiers] * rounds:
            bar.set_description(name_of(tier))
            with directory() as path:
                work = functools.partial(_serve, driver, scenario, tier, path)
                runs[tier].append(in_new_process(work, bar.update))
    return {tier: median_run(each, lambda run: run.tokens_per_s) for tier, each in runs.items()}


def name_of(tier: str) -> str:
    return _NAMES.get(tier, tier)


def as_text(results: dict[str, Served]) -> str:
    lines = [f"{'':10}{'tokens/s':>10}{'cached':>8}{'GPU busy':>10}{'first token p50, p99':>24}"]
    for tier, run in results.items():
        waits = f"{run.first_token_p50_s:.2f} s, {run.first_token_p99_s:.2f} s"
        lines.append(
            f"{name_of(tier):10}{run.tokens_per_s:10,.0f}{run.cached_share:8.1%}"
            f"{run.gpu_busy_share:10.0%}{waits:>24}"
        )
    if ours := results.get(OURS):
        lines += [
            f"kvflash serves {ours.tokens_per_s / run.tokens_per_s:.2f} times the tokens of "
            f"{name_of(tier)}."
            for tier, run in results.items()
            if tier != OURS
        ]
    return "\n".join(lines)


def _serve(driver: str, scenario: Scenario, tier: str, path: Path, tick: Tick) -> Served:
    serve: Callable[..., Served] = importlib.import_module(driver).serve
    for name in ("vllm", "kvflash"):  # Each warns of every drop, and the result shows those.
        logging.getLogger(name).setLevel(logging.ERROR)
    return serve(scenario, tier, path, tick)
