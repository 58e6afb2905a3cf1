"""Counters that are combined across time or across processes."""

import dataclasses

import kvflash
from kvflash.core.stats import STORE_COUNTERS, increase, merge


def test_increase_matches_drives_by_path_and_survives_a_reopened_store(path):
    with kvflash.open_sync(path, "1MiB") as store:
        empty = store.stats()

    def snapshot(reads_by_path, **fields):
        drives = [empty.drive_stats[0] | {"path": p, "reads": n} for p, n in reads_by_path.items()]
        return dataclasses.replace(empty, drive_stats=drives, **fields)

    before = snapshot({"a": 1, "b": 10}, evicted_blocks=5, moved_bytes=9, blocks=3)
    now = snapshot({"b": 14, "new": 2}, evicted_blocks=7, moved_bytes=4, blocks=8)
    rise = merge(now, vars(before), STORE_COUNTERS, increase)
    assert (rise.evicted_blocks, rise.moved_bytes, rise.blocks) == (2, 4, 8)
    assert {drive["path"]: drive["reads"] for drive in rise.drive_stats} == {"b": 4, "new": 2}
