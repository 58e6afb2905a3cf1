"""Windows of writes and steps of syncs, on models of drives that this machine does not have."""

import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT


def compiled(tmp_path_factory, name):
    program = tmp_path_factory.mktemp(name) / "check"
    source = Path(__file__).with_name(f"check_{name}.cpp")
    subprocess.run(["c++", "-std=c++17", "-I", ROOT / "native", source, "-o", program], check=True)
    return lambda *drive: [
        *map(float, subprocess.check_output([program, *map(str, drive)]).split())
    ]


@pytest.fixture(scope="module")
def settle(tmp_path_factory):
    return compiled(tmp_path_factory, "bulk_share")


@pytest.fixture(scope="module")
def learn(tmp_path_factory):
    return compiled(tmp_path_factory, "drive_times")


@pytest.mark.parametrize("read_gbs, write_gbs", [(5, 0.8), (5, 2.3), (7, 5), (0.7, 0.35), (14, 10)])
def test_reads_and_writes_that_never_pause_both_get_their_share(settle, read_gbs, write_gbs):
    reads, writes, _ = settle(read_gbs, write_gbs, 32)
    assert reads >= 0.5 and writes >= 0.25


def test_lone_reads_keep_the_smallest_window(settle):
    assert settle(5, 2.3, 16)[2] == 1


@pytest.mark.parametrize("gbs", [0.2, 2, 10])
def test_steps_take_the_same_time_on_slow_and_fast_drives_with_large_caches(learn, gbs):
    alone, beside_reads, _, _ = learn(gbs, 0.1, 10**6)
    assert alone * 2**20 == pytest.approx(gbs * 1e9 * 0.02, rel=0.01)
    assert beside_reads * 2**20 == pytest.approx(max(2**20, gbs * 1e9 * 0.001), rel=0.01)


def test_drive_with_a_small_cache_is_synced_only_by_commits(learn):
    assert min(learn(5, 3.5, 16)[:2]) * 2**20 > 5e9 / 2


def test_drive_whose_every_sync_is_slow_gets_few_of_them(learn):
    alone, beside_reads, pause_ms, _ = learn(2, 3.5, 10**6)
    assert alone > 120 and beside_reads > 12 and pause_ms > 25


def test_quick_syncs_of_a_trickle_do_not_let_a_burst_go_unsynced(learn):
    assert learn(2, 0.1, 0, 4)[0] < 20


@pytest.mark.parametrize("gbs, mib", [(0.05, 4), (0.5, 9.5), (5, 16)])
def test_window_holds_about_20_ms_of_writes(learn, gbs, mib):
    assert learn(gbs, 0.1, 0)[3] == pytest.approx(mib, abs=0.6)
