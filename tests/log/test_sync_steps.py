import contextlib
import tempfile

import pytest

import kvflash
from kvflash.log import worker
from tests.faults.rig import Rig
from tests.support import MIB, blocks, eventually, keys


@pytest.fixture
def undo(tmp_path):  # It must end before that folder is removed.
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def open_uncommitted(ioengine, undo):
    """Opens a store that has yet to learn its drive's speed, and whose commits never sync."""

    def open_store(path):
        kvflash.open_sync(path, "128MiB").close()
        store = undo.enter_context(kvflash.open_sync(path, ioengine=ioengine, compress=False))
        patch = undo.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(worker.DriveWorker, "_serve", lambda *_: None)
        return store

    return open_store


@pytest.fixture
def store(open_uncommitted, undo):
    """In memory, so that its steps do not depend on this machine's drive."""
    return open_uncommitted(undo.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))


def unsynced_bytes(store):
    return store._core.transport.volume.drives[0].device.queue.unsynced_bytes


def put(store, start, count, size=MIB):
    store.submit_put(chain := keys(start, start + count), blocks(chain, size)).result()


def wait_until_synced_below(limit_bytes, store, read):
    """Only a write starts a step, so small ones follow, with far fewer bytes than any limit."""
    numbers = iter(range(1000, 1500))

    def is_below():
        assert not read or store.get(keys(1))[0]
        put(store, next(numbers), 1, 4096)
        return unsynced_bytes(store) < limit_bytes

    eventually(is_below)


def test_writes_beside_a_reader_are_synced_in_small_steps(store):
    put(store, 0, 8)
    eventually(lambda: unsynced_bytes(store) >= 8 * MIB)
    wait_until_synced_below(8 * MIB, store, read=True)


def test_writes_without_a_reader_are_synced_between_commits(store):
    put(store, 0, 24)
    wait_until_synced_below(16 * MIB, store, read=False)


@pytest.mark.parametrize("kind", ["write back", "write through"])
def test_only_a_drive_with_a_write_cache_is_synced_in_steps(open_uncommitted, undo, tmp_path, kind):
    disk = (rig := Rig(tmp_path, undo)).disk(160 * MIB)
    rig.set_write_cache(disk.device, kind)
    store = open_uncommitted(disk.path)
    for number in range(24):
        put(store, number, 1)
    if kind == "write back":
        wait_until_synced_below(16 * MIB, store, read=False)
    else:
        assert store.get(keys(1))[0]
        put(store, 24, 24)
        eventually(lambda: unsynced_bytes(store) >= 48 * MIB)
