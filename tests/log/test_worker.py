from kvflash.log import worker
from tests.support import MIB, blocks, eventually, keys


def test_writes_beside_a_reader_are_synced_between_commits(open_sync, monkeypatch):
    monkeypatch.setattr(worker.DriveWorker, "_serve", lambda *_: None)  # No commit syncs.
    with open_sync("64MiB") as store:
        queue = store._core._volume.drives[0].device.queue
        store.put(keys(8), blocks(keys(8), MIB))
        eventually(lambda: queue.unsynced_bytes >= 8 * MIB)
        eventually(lambda: store.get(keys(1)) and queue.unsynced_bytes == 0)
        monkeypatch.undo()
