"""Power loss on a simulated disk. `pytest tests/crash --long -s` checks 10,000 points or more.

A seed fixes the load and the tearing. The store's threads are real, so a failure may take a few
runs of `--crash-seed SEED` to come again.
"""

import itertools
from collections import Counter

import pytest

from kvflash.log.layout import Superblock
from tests.crash import scenarios
from tests.crash.disk import PAGE, after_power_loss
from tests.crash.simulation import Simulation

# Crash points in the quick slice and in the long mode.
POINTS = {
    scenarios.formatting: (30, 500),
    scenarios.resizing_in_place: (20, 700),
    scenarios.resizing_by_copy: (5, 80),
    scenarios.drive_away: (20, 500),
    scenarios.deleting_with_a_drive_away: (20, 600),
    scenarios.deleting_on_several_drives: (15, 200),
    scenarios.repairing: (10, 400),
    scenarios.damage_after_flush: (10, 200),
    scenarios.damage_with_a_drive_away: (2, 20),
    scenarios.long_directories: (10, 600),
    scenarios.compacting: (50, 7000),
    scenarios.compressing: (25, 1000),
    scenarios.serving_tenants: (25, 1500),
    scenarios.purging: (25, 1000),
    scenarios.purging_with_a_drive_away: (20, 500),
    scenarios.resizing_with_tenants: (10, 200),
    scenarios.upgrading: (25, 300),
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
        sim = simulate(scenario, memory_path, seed, dense=long)
        checked += sim.checked
        moved_bytes += sim.moved_bytes
        if checked.total() >= POINTS[scenario][long] and seed > first:
            break
    print(f"{scenario.__name__}: {checked.total()} crash points, {dict(checked)}", flush=True)
    if scenario in (scenarios.compacting, scenarios.compressing, scenarios.long_directories):
        assert moved_bytes, "compaction never moved a block"


@pytest.mark.parametrize(
    ("function", "numbers", "scenario", "symptom"),
    [
        pytest.param("commit", [0], scenarios.compacting, "fails its checksum", id="payload"),
        pytest.param("commit", [1], scenarios.compacting, "both copies|lost", id="copy A"),
        # A crash alone cannot show this one, because copy A is durable by then.
        pytest.param("commit", [2], scenarios.damage_after_flush, "is back|lost", id="copy B"),
        pytest.param("write_copies", [1], scenarios.formatting, "fsck", id="superblock 1"),
        pytest.param(
            "write_copies", [2], scenarios.damage_with_a_drive_away, "is back", id="superblock 2"
        ),
        pytest.param("_sync_name", [0], scenarios.formatting, "lost", id="rename"),
    ],
)
def test_a_missing_sync_is_caught(function, numbers, scenario, symptom, memory_path):
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(50):
            simulate(scenario, memory_path, seed, skipped=(function, numbers))


@pytest.mark.parametrize("skipped", [(), (0,)], ids=["whole", "without its first sync"])
def test_superblock_survives_a_kill_and_then_a_power_loss(skipped, memory_path):
    """The kill leaves one copy unsynced, so the other must not be written until that one is."""
    sim = Simulation(memory_path, 0, skipped=("write_copies", skipped))
    with sim.running("formatting", odds=0):
        pass
    for _ in range(2):
        before = _log(sim.image).written
        with sim.running("opening"):
            sim.odds = 0
        images = (point.image for point in sim.take_points())
        sim.image = next(each for each in images if _log(each).written != before)
    logs = (_log(after_power_loss(sim.image, sim.noise)).written for _ in range(100))
    sound = all(Superblock.unpack(log[:PAGE]) or Superblock.unpack(log[-PAGE:]) for log in logs)
    assert sound == (not skipped)


def _log(image):
    return image["a"].written["kvflash.log"]
