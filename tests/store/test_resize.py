import pytest

import kvflash
from tests.support import KIB, MIB, disk_bytes, fill, keys, log_file, readable


@pytest.mark.parametrize(
    ("old", "new", "size"),
    [(64, 32, 64 * KIB), (64, 56, 5000), (64, 32, 1_500_000), (400, 8, 64 * KIB)],
)
def test_shrinking_keeps_the_hottest_blocks(path, open_sync, old, new, size):
    count = min(old, 64) * MIB * 3 // 4 // (size + 4096)
    hot = list(range(0, count, -(-count * (size + 4096) * 2 // (new * MIB))))
    with open_sync(old * MIB) as store:
        fill(store, range(count), size)
        assert readable(store, hot, size) == hot
    for options in ({"capacity": new * MIB, "resize": True}, {}):
        with open_sync(**options) as store:
            assert store.stats().capacity_bytes == new * MIB
            assert readable(store, hot, size) == hot
            assert len(readable(store, range(count), size)) >= min(count, 0.6 * new * MIB / size)
        assert disk_bytes(path) <= new * MIB
    assert list(path.iterdir()) == [log_file(path)]


@pytest.mark.parametrize(("old", "new"), [(16, 32), (4, 128)])
def test_growing_keeps_every_block_and_uses_the_new_space(path, open_sync, old, new):
    with open_sync(old * MIB) as store:
        fill(store, range(old * 32))
        held = readable(store, range(old * 32))
    with open_sync(new * MIB, resize=True) as store:
        assert readable(store, range(old * 32)) == held
        fill(store, range(10_000, 10_000 + new * 16))
        assert store.stats().stored_bytes > 0.82 * new * MIB
    assert disk_bytes(path) <= new * MIB


def test_deleted_blocks_stay_deleted_through_shrinking_and_growing(open_sync):
    with open_sync("32MiB") as store:
        fill(store, range(400))
    with open_sync("16MiB", resize=True) as store:
        store.delete(keys(400))
    with open_sync("32MiB", resize=True) as store:
        assert len(store) == 0


def test_growing_past_the_disk_is_refused_and_loses_nothing(open_sync):
    with open_sync("16MiB") as store:
        fill(store, range(10))
    with pytest.raises(kvflash.CapacityError, match="free"):
        open_sync("900PiB", resize=True)
    with open_sync("16MiB") as store:
        assert readable(store, range(10)) == list(range(10))
