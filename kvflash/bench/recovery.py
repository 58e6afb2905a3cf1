"""Cold recovery: long conversations come back, all at once, to a new process."""

import functools
import os
from pathlib import Path

from tqdm import tqdm

from kvflash.bench.driver import drop_page_cache
from kvflash.bench.isolation import Tick, in_new_process, preload
from kvflash.bench.job import scratch
from kvflash.bench.recovery_report import MODES, FirstVisit, Measured, ReturnVisit
from kvflash.bench.recovery_scenario import Scenario, drive_read_bytes
from kvflash.core.units import MIB


def measure(scenario: Scenario, directory: Path, rounds: int) -> Measured:
    """Works in a new store under `directory`, which is gone afterwards."""
    returns: dict[str, list[ReturnVisit]] = {mode: [] for mode in MODES}
    steps = scenario.conversations * (1 + 2 * len(MODES) * rounds)
    with (
        scratch((directory,)) as (path,),
        tqdm(desc="first visit", total=steps, unit="step", disable=None, leave=False) as bar,
    ):
        _check_drive(path, directory)
        preload(["kvflash.bench.recovery_visits", "transformers.modeling_utils"])
        first = in_new_process(functools.partial(_first_visit, scenario, path), bar.update)
        tiers = {
            "recompute": (None, 0),
            "flash": (path, 0),
            "ram": (path, first.stats.capacity_bytes),
        }
        for mode in MODES * rounds:
            bar.set_description(mode)
            drop_page_cache(path)  # In case the file system refuses O_DIRECT.
            work = functools.partial(_return_visit, scenario, *tiers[mode])
            returns[mode].append(in_new_process(work, bar.update))
    return Measured(first, returns, scenario.restorable_blocks, scenario.pool_blocks)


def _check_drive(path: Path, directory: Path) -> None:
    """Fails early if the kernel counts no drive reads here, as on tmpfs."""
    probe = path / "probe"
    with probe.open("wb") as file:
        file.write(os.urandom(MIB))
        os.fsync(file.fileno())
    drop_page_cache(path)
    before = drive_read_bytes()
    probe.read_bytes()
    fetched = drive_read_bytes() - before
    probe.unlink()
    if fetched < MIB:
        raise ValueError(f"reads in {directory} do not come from a drive; pass another --directory")


# These two import torch only in the new process, so that this one holds no model and no GPU.
def _first_visit(scenario: Scenario, path: Path, tick: Tick) -> FirstVisit:
    from kvflash.bench.recovery_visits import first_visit

    return first_visit(scenario, path, tick)


def _return_visit(scenario: Scenario, path: Path | None, ram_bytes: int, tick: Tick) -> ReturnVisit:
    from kvflash.bench.recovery_visits import return_visit

    return return_visit(scenario, path, ram_bytes, tick)
