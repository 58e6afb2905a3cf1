"""Power loss on a simulated disk. `pytest tests/crash --long -s` checks 10,000 points or more.

A seed fixes the load and the tearing. The store's threads are real, so a failure may take a few
runs of `--crash-seed SEED` to come again.
"""

import itertools
from collections import Counter

import pytest

from tests.crash import scenarios
from tests.crash.simulation import Simulation

# Crash points in the quick slice and in the long mode.
POINTS = {
    scenarios.formatting: (40, 1000),
    scenarios.compacting: (60, 4500),
    scenarios.long_directories: (10, 500),
    scenarios.resizing_in_place: (30, 1200),
    scenarios.resizing_by_copy: (10, 200),
    scenarios.drive_away: (30, 1200),
    scenarios.repairing: (15, 900),
    scenarios.damage_after_flush: (10, 500),
}


def simulate(scenario, root, seed, **options):
    sim = Simulation(root, seed, **options)
    try:
        scenario(sim)
    except Exception as error:
        error.add_note(f"to run it again: -k {scenario.__name__} --crash-seed {seed}")
        raise
    return sim


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("scenario", POINTS)
def test_power_loss_breaks_no_promise(scenario, memory_path, long, request):
    checked, moved_bytes = Counter(), 0
    first = request.config.getoption("--crash-seed")
    for seed in itertools.count(first):
        sim = simulate(scenario, memory_path, seed)
        checked += sim.checked
        moved_bytes += sim.moved_bytes
        if checked.total() >= POINTS[scenario][long] and seed > first:
            break
    print(f"{scenario.__name__}: {checked.total()} crash points, {dict(checked)}")
    if scenario in (scenarios.compacting, scenarios.long_directories):
        assert moved_bytes, "compaction never moved a block"


@pytest.mark.parametrize(
    ("function", "numbers", "scenario", "symptom"),
    [
        pytest.param("commit", [0], scenarios.compacting, "fails its checksum", id="payload"),
        pytest.param("commit", [1], scenarios.compacting, "both copies|lost", id="copy A"),
        # A crash alone cannot show this one, because copy A is durable by then.
        pytest.param("commit", [2], scenarios.damage_after_flush, "is back|lost", id="copy B"),
        pytest.param("write_copies", [1], scenarios.formatting, "fsck", id="superblock 1"),
        pytest.param("write_copies", [2], scenarios.damage_after_flush, "", id="superblock 2"),
        pytest.param("_sync_name", [0], scenarios.formatting, "lost", id="rename"),
    ],
)
def test_a_missing_sync_is_caught(function, numbers, scenario, symptom, memory_path):
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(50):
            simulate(scenario, memory_path, seed, skipped=(function, numbers))
