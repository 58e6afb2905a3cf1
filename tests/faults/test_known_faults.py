"""Faults that users of other KV caches have met, where no other test covers them."""

import contextlib
import errno
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash import PutStatus
from kvflash.cli.main import main
from tests.faults.rig import SIZE, tool, truncate
from tests.support import MIB, blocks, disk_bytes, fill, key, keys, log_file, readable, run_python


def assert_full_within_cap(store, numbers, capacity_bytes):
    """The blocks that hit fill the cap without passing it, and are those that the store counts."""
    held = readable(store, numbers)
    assert 0.6 * capacity_bytes < len(held) * SIZE == store.stats().stored_bytes <= capacity_bytes
    return held


def fill_up(point):
    with open(point / "filler", "wb", buffering=0) as filler:
        for size in (MIB, 4096):
            with pytest.raises(OSError, match=rf"Errno {errno.ENOSPC}\b"):
                while True:
                    filler.write(bytes(size))


def test_blocks_of_earlier_runs_count_toward_the_cap_and_make_room(path):
    for end in range(30, 180, 30):
        with kvflash.open_sync(path, "4MiB") as store:
            fill(store, range(end - 30, end))
    with kvflash.open_sync(path) as store:
        held = assert_full_within_cap(store, range(150), 4 * MIB)
    assert set(range(115, 150)) <= set(held) and min(held) >= 60
    assert disk_bytes(path) <= 4 * MIB


def test_workers_that_share_a_store_share_its_cap(path):
    with kvflash.open_sync(path, "4MiB") as store, ThreadPoolExecutor(3) as workers:
        list(workers.map(fill, [store] * 3, [range(n, n + 60) for n in (0, 60, 120)]))
        held = assert_full_within_cap(store, range(180), 4 * MIB)
        assert store.stats().evicted_blocks == 180 - len(held)


@pytest.mark.parametrize(("kind", "block_bytes"), [("ext2", 1024), ("ext4", 1024)])
def test_file_system_s_block_map_counts_toward_the_cap(rig, kind, block_bytes):
    disk = rig.disk(160 * MIB, kind, block_bytes)
    # A new store, two changes in place, and two that copy it to a file with other segments.
    for capacity_bytes in (48 * MIB, 64 * MIB, 40 * MIB, MIB, 100 * MIB):
        with kvflash.open_sync(disk.path, capacity_bytes, resize=True) as store:
            if not len(store):
                fill(store, range(3))
            assert readable(store, range(3)) == [0, 1, 2]
        assert 0.9 * capacity_bytes < disk_bytes(disk.path) <= capacity_bytes


def test_store_that_looks_sparse_reopens_on_a_full_file_system(rig, caplog):
    """ZFS reserves nothing, so there every store looks like this sparse copy."""
    disk = rig.disk()
    with kvflash.open_sync(disk.path, "16MiB") as store:
        fill(store, range(20))
    tool("fallocate", "--dig-holes", log_file(disk.path))
    fill_up(disk.point)
    with kvflash.open_sync(disk.path) as store:
        assert readable(store, range(20)) == list(range(20))
    assert "too full to reserve" in caplog.text


def test_full_disk_is_refused_at_open_and_cannot_hurt_an_open_store(rig, ioengine):
    disk = rig.disk()
    with pytest.raises(kvflash.CapacityError, match="free"):
        kvflash.open_sync(disk.path, "64MiB", ioengine=ioengine)
    assert not disk.path.exists()
    with kvflash.open_sync(disk.path, "8MiB", ioengine=ioengine) as store:
        fill_up(disk.point)
        fill(store, range(300))
    with kvflash.open_sync(disk.path, ioengine=ioengine) as store:
        assert len(readable(store, range(240, 300))) == 60


def test_write_that_a_full_disk_cuts_short_is_no_hit_and_is_not_counted_as_stored(rig, ioengine):
    """A thin volume runs out of space under a store that has reserved all of its own."""
    thin = rig.mount("-t", "tmpfs", "-o", "size=20m", "tmpfs") / "image"
    truncate(thin, 32 * MIB)
    device = rig.loop(image=thin)
    assert main(["format", str(device)]) == 0
    store = kvflash.open_sync(device, ioengine=ioengine)
    statuses = store.put(keys(400), blocks(keys(400), SIZE))
    stored = [n for n, status in enumerate(statuses) if status is PutStatus.STORED]
    assert len(stored) < 400 and set(readable(store, range(400))) <= set(stored)
    stats = store.stats()
    assert (stats.stored_blocks, stats.dropped_blocks) == (len(stored), 400 - len(stored))
    assert stats.write_errors
    with contextlib.suppress(kvflash.DriveError):
        store.close()


def test_reader_that_races_a_write_gets_the_whole_block_or_a_miss(open_sync):
    with open_sync("64MiB") as store:
        contents = blocks(keys(24), MIB)
        writer = threading.Thread(
            target=lambda: [store.put([key(n)], [contents[n]]) for n in range(24)]
        )
        writer.start()
        while writer.is_alive():
            for view, content in zip(store.get(keys(24)), contents, strict=True):
                assert view is None or bytes(view) == content
        assert store.get(keys(24)) == contents


def test_reads_go_on_while_staging_is_full_and_the_drive_takes_no_writes(rig, ioengine):
    disk = rig.disk()
    with kvflash.open_sync(disk.path, "16MiB", staging="1MiB", ioengine=ioengine) as store:
        fill(store, range(8))
        with disk.frozen():
            statuses = store.put_nowait(keys(100, 132), blocks(keys(100, 132), SIZE))
            assert statuses == [PutStatus.STORED] * 16 + [PutStatus.DROPPED] * 16
            assert store.stats().dropped_blocks == 16
            assert len(readable(store, range(132))) == 24


def test_whole_capacity_is_usable_after_a_crash(path, tmp_path):
    source = """
        store = kvflash.open_sync(sys.argv[1], "8MiB")
        fill(store, range(1000, 1100))
        store.put(keys(2000, 2060), blocks(keys(2000, 2060), 64 * KIB))
        store.put_nowait(keys(3000, 3030), blocks(keys(3000, 3030), 64 * KIB))
        os.kill(os.getpid(), 9)
    """
    run_python(source, path, returncode=-signal.SIGKILL)
    held = []
    for each in (path, tmp_path / "fresh"):
        with kvflash.open_sync(each, "8MiB") as store:
            store.put(keys(200), blocks(keys(200), SIZE))
            held.append(store.match(keys(200)))
    assert held[0] == held[1] > 90


def test_store_works_on_overlayfs(rig, ioengine):
    disk = rig.disk(48 * MIB)
    layers = {name: disk.point / name for name in ("lowerdir", "upperdir", "workdir")}
    for layer in layers.values():
        layer.mkdir()
    with kvflash.open_sync(layers["lowerdir"] / "in-the-image", "8MiB") as store:
        fill(store, range(20))
    options = ",".join(f"{name}={layer}" for name, layer in layers.items())
    point = rig.mount("-t", "overlay", "-o", options, "overlay")
    for name, inherited in (("in-the-image", range(20)), ("new", ())):
        with kvflash.open_sync(point / name, "8MiB", ioengine=ioengine) as store:
            fill(store, range(20, 40))
        with kvflash.open_sync(point / name, ioengine=ioengine) as store:
            assert readable(store, range(40)) == [*inherited, *range(20, 40)]
