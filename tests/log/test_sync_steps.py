import pytest

from kvflash.log import worker
from tests.support import MIB, blocks, eventually, keys


@pytest.fixture
def store(open_sync, monkeypatch):
    with open_sync("256MiB") as store:
        monkeypatch.setattr(worker.DriveWorker, "_serve", lambda *_: None)  # No commit syncs.
        yield store
        monkeypatch.undo()


def unsynced_bytes(store):
    return store._core.transport.volume.drives[0].device.queue.unsynced_bytes


def put(store, start, count):
    store.put(chain := keys(start, start + count), blocks(chain, MIB))


def test_writes_beside_a_reader_are_synced_in_small_steps(store):
    put(store, 0, 8)
    eventually(lambda: unsynced_bytes(store) >= 8 * MIB)
    for number in range(8, 24):
        assert store.get(keys(1))[0]
        put(store, number, 1)
    eventually(lambda: unsynced_bytes(store) < 16 * MIB)


def test_writes_without_a_reader_are_synced_between_commits(store):
    for number in range(48):
        put(store, number, 1)
    eventually(lambda: 0 < unsynced_bytes(store) < 32 * MIB)
