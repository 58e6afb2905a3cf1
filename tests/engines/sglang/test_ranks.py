import pytest

import kvflash
from tests.engines.sglang import pools
from tests.engines.sglang.test_shared import SHARED
from tests.support import MIB, disk_bytes

LAYOUTS = {
    "--tp-size 4": [(n, None) for n in range(4)],
    "--tp-size 2 --pp-size 2": [(n, None) for n in range(4)],
    "--tp-size 2 --dp-size 2": [(n % 2, n // 2) for n in range(4)],
    "--tp-size 4 --attn-dp-size 2": [(n, n // 2) for n in range(4)],
    "--tp-size 4 --attn-cp-size 2": [(n, None) for n in range(4)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_full_ranks_keep_to_one_capacity_and_each_finds_its_own_pages(start, path, layout):
    def start_all():
        options = SHARED | {"capacity": "8MiB"}
        for rank, replica in LAYOUTS[layout]:
            yield start(*layout.split(), options=options, rank=rank, replica=replica)

    running = list(start_all())
    # Under attention DP, the two groups hold the same heads, and so compute the same KV.
    seeds = ["0", "1"] * 2 if "--attn-dp-size" in layout else [rank.seed for rank in running]
    for number in range(7):
        for rank, seed in zip(running, seeds, strict=True):
            rank.seed = seed
            assert rank.write(rank.prompt(50, number)) == 50
    for rank in running:
        rank.stop()
    assert 7 * MIB < disk_bytes(path) <= 8 * MIB
    for rank, seed in zip(start_all(), seeds, strict=True):
        rank.seed = seed
        assert rank.read(rank.prompt(50, number=6)) == 50
        assert rank.read(rank.prompt(50, number=0)) < 50


def test_every_mla_rank_can_load_what_was_stored(start):
    both = [start("--tp-size", "2", options=SHARED, model=pools.mla, rank=n) for n in range(2)]
    both[1].seed = both[0].seed
    assert all(rank.controller.storage_config.is_rank_replicated for rank in both)
    assert both[0].write(both[0].prompt(3)) == 3
    assert [rank.read(rank.prompt(3)) for rank in both] == [3, 3]


def test_second_rank_that_does_not_share_is_told_what_to_change(start):
    start("--tp-size", "2", rank=0)
    with pytest.raises(kvflash.StoreInUseError, match='Remove "shared": false'):
        start("--tp-size", "2", rank=1)
