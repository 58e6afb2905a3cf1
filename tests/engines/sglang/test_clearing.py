"""Clearing a store of which a part is away."""

import shutil

import kvflash
from kvflash.adapters.sglang.clearing import SCOPE_LABEL, Clearing
from tests.support import KIB, blocks, eventually, keys


def test_clear_ends_although_a_drive_is_away_and_covers_it_when_it_returns(tmp_path):
    pair, chain = [tmp_path / "a", tmp_path / "b"], keys(16)
    with kvflash.open_sync(pair, "64MiB") as store:
        store.put(chain, blocks(chain, 512 * KIB), labels={"engine": "sglang", SCOPE_LABEL: "kv"})
    shutil.move(pair[1], tmp_path / "away")
    pair[1].symlink_to(pair[1])  # So that the path fails, as a dead drive's does.
    with kvflash.open_sync(pair, shared=True) as store:
        assert store.stats().failed_drives == 1
        clearing = Clearing(store)
        clearing.start(["kv"])
        eventually(lambda: not clearing.is_under_way())
    pair[1].unlink()
    shutil.move(tmp_path / "away", pair[1])
    with kvflash.open_sync(pair) as store:
        assert len(store) == 0
