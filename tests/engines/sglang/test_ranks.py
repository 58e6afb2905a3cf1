import os
import shutil
import stat

import pytest

import kvflash
from kvflash.adapters.sglang import ranks
from tests.engines.sglang import pools
from tests.support import MIB, disk_bytes, needs_root

LAYOUTS = {
    "--tp-size 4": [(n, None) for n in range(4)],
    "--tp-size 2 --pp-size 2": [(n, None) for n in range(4)],
    "--tp-size 2 --dp-size 2": [(n % 2, n // 2) for n in range(4)],
    "--tp-size 4 --attn-dp-size 2": [(n, n // 2) for n in range(4)],
    "--tp-size 4 --attn-cp-size 2": [(n, None) for n in range(4)],
}


def total_bytes(*paths):
    return sum(disk_bytes(store) for path in paths for store in path.iterdir())


def files(path):
    return {file: file.stat().st_size for file in path.rglob("*.log")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_full_ranks_keep_to_one_capacity_and_each_finds_its_own_pages(start, path, layout):
    def start_all():
        options = {"capacity": "8MiB"}
        for rank, replica in LAYOUTS[layout]:
            scheduler = start(*layout.split(), options=options, rank=rank, replica=replica)
            scheduler.seed = f"{rank} {replica}"
            yield scheduler

    running = list(start_all())
    for rank in running:
        assert [rank.write(rank.prompt(50, number)) for number in range(3)] == [50] * 3
        rank.stop()
    assert sorted(each.name for each in path.iterdir()) == [f"rank-{n}-of-4" for n in range(4)]
    assert 7 * MIB < total_bytes(path) <= 8 * MIB
    for rank in start_all():
        assert rank.read(rank.prompt(50, number=2)) == 50
        assert rank.read(rank.prompt(50, number=0)) < 50


def test_every_mla_rank_can_load_what_was_stored(start):
    both = [start("--tp-size", "2", model=pools.mla, rank=rank) for rank in range(2)]
    assert all(rank.controller.storage_config.is_rank_replicated for rank in both)
    assert [rank.write(rank.prompt(3)) for rank in both] == [3, 3]
    assert [rank.read(rank.prompt(3)) for rank in both] == [3, 3]


def test_ranks_split_several_drives(start, tmp_path):
    drives = [tmp_path / "a", tmp_path / "b"]
    for rank in range(2):
        start("--tp-size", "2", rank=rank, options={"path": list(map(str, drives))})
    assert all(7 * MIB < total_bytes(drive) <= 8 * MIB for drive in drives)


def test_default_capacity_is_for_all_ranks_and_stores_keep_their_own(start, path, monkeypatch):
    for default in (8 * MIB, 32 * MIB):
        monkeypatch.setattr(ranks, "DEFAULT_CAPACITY_BYTES", default)
        for rank in range(2):
            start("--tp-size", "2", rank=rank, options={"capacity": None}).stop()
        assert 7 * MIB < total_bytes(path) <= 8 * MIB


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2), (1, 2), (2, 1)])
def test_stores_of_another_number_of_ranks_stop_start_up_and_are_kept(start, path, before, after):
    for rank in range(before):
        start("--tp-size", str(before), rank=rank).stop()
    kept = files(path)
    for rank in range(after):
        with pytest.raises(kvflash.NotAStoreError, match="another number of ranks") as refusal:
            start("--tp-size", str(after), rank=rank)
    assert files(path) == kept
    for named in map(type(path), str(refusal.value).split("remove ")[1].split()):
        shutil.rmtree(named) if named.is_dir() else named.unlink()
    start("--tp-size", str(after))


def test_another_capacity_needs_resize_and_then_holds_for_all(start, path):
    for rank in range(2):
        start("--tp-size", "2", rank=rank).stop()
    with pytest.raises(ValueError, match=r"resize.*one of 2 ranks"):
        start("--tp-size", "2", options={"capacity": "8MiB"})
    for rank in range(2):
        start("--tp-size", "2", rank=rank, options={"capacity": "8MiB", "resize": True}).stop()
    assert total_bytes(path) <= 8 * MIB


def test_capacity_is_divided_among_the_ranks_of_this_host(start, path):
    for rank in (2, 3):
        start("--tp-size", "4", "--nnodes", "2", "--node-rank", "1", rank=rank).stop()
    assert 15 * MIB < total_bytes(path) <= 16 * MIB


def test_capacity_too_small_for_the_ranks_stops_start_up(start):
    with pytest.raises(ValueError, match="at least 4 MiB for 4 ranks"):
        start("--tp-size", "4", options={"capacity": "2MiB"})


@needs_root
def test_several_ranks_refuse_a_raw_device(start, path):
    os.mknod(path, stat.S_IFBLK | 0o600, 0)  # No driver has this number.
    with pytest.raises(ValueError, match="2 ranks cannot share the raw device"):
        start("--tp-size", "2")
