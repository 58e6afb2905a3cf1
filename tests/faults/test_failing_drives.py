"""Trouble on a drive costs hits, not the server."""

import asyncio
import contextlib
import errno
import itertools
import os
import subprocess
import threading
from pathlib import Path

import pytest

import kvflash
from kvflash import PutStatus
from kvflash.log.worker import DriveWorker
from tests.faults.rig import DEADLINE_S, SIZE, deadline_for
from tests.server.rig import serving
from tests.support import (
    MIB,
    PATIENCE_S,
    block,
    blocks,
    eventually,
    fill,
    key,
    keys,
    python_command,
    readable,
    unplugged,
)

ALL = list(range(32))


@pytest.fixture
def flaky(rig):
    """It holds a store with the blocks `ALL`."""
    flaky = rig.flaky()
    with kvflash.open_sync(flaky.backing, "16MiB") as store:
        fill(store, ALL)
    return flaky


@pytest.fixture
def pair(rig, path):
    """A store with the blocks `ALL` on a flaky drive and on `path`, and those that `path` has."""
    flaky = rig.flaky()
    with kvflash.open_sync([flaky.backing, path], "24MiB") as store:
        fill(store, ALL)
    with unplugged(flaky.backing), kvflash.open_sync(path) as store:
        safe = readable(store, ALL)
    assert 0 < len(safe) < len(ALL)
    kvflash.open_sync([flaky.path, path]).close()  # Or the store would go round the faults.
    return flaky, safe


def put(store, *bounds):
    return store.put(keys(*bounds), blocks(keys(*bounds), SIZE))


def holds_files_in(directory):
    links = []
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(fd.readlink())
    return any(link.is_relative_to(directory) for link in links)


def test_read_error_is_a_miss_once_and_the_drive_stays_in_service(flaky, ioengine, caplog):
    with kvflash.open_sync(flaky.path, ioengine=ioengine) as store:
        with flaky.failing("read.eio"):
            assert store.get(keys(3)) == [None] * 3
            assert store.get_into([key(3)], [kvflash.allocate(SIZE)]) == [False]
        assert readable(store, ALL) == ALL[4:]
        fill(store, range(4))
        assert readable(store, ALL) == ALL
    assert (store.stats().read_errors, store.stats().failed_drives) == (4, 0)
    assert "could not be read" in caplog.text


@pytest.mark.parametrize("fault", ["write.eio", "sync.eio", "write.hang", "sync.hang"])
def test_drive_that_cannot_write_makes_only_flush_and_close_raise(
    flaky, open_drives, fault, caplog
):
    store = open_drives(flaky.path, deadline_s=deadline_for(fault))
    with flaky.failing(fault):
        statuses = put(store, 100, 116)
        assert set(statuses) == {PutStatus.DROPPED} or fault.startswith("sync")
        store.put_nowait(keys(120, 124), blocks(keys(120, 124), SIZE))
        with pytest.raises(kvflash.DriveError, match="out of service"):
            store.flush()
        assert readable(store, range(130)) == []
        assert put(store, 200, 216) == [PutStatus.DROPPED] * 16
        assert store.put_nowait([key(300)], [b"x"]) == [PutStatus.DROPPED]
        store.delete(keys(100, 130))
        assert (len(store), store.stats().failed_drives, store.stats().staged_bytes) == (0, 1, 0)
        with pytest.raises(kvflash.DriveError):
            store.close()
    assert caplog.text.count(f"{flaky.path} is out of service") == 1
    eventually(lambda: not holds_files_in(flaky.path))
    with open_drives(flaky.path, deadline_s=PATIENCE_S) as store:
        assert readable(store, range(130))[:32] == ALL


def test_failure_of_a_sync_between_commits_is_not_forgotten(flaky, open_drives, monkeypatch):
    store = open_drives(flaky.path, deadline_s=PATIENCE_S)
    monkeypatch.setattr(DriveWorker, "_serve", lambda *_: None)  # No commit syncs.
    starts = itertools.count(100, 8)

    def write_beside_a_read():
        readable(store, range(1))
        put(store, start := next(starts), start + 8)
        return store.stats().failed_drives

    with flaky.failing("sync.eio"):
        eventually(write_beside_a_read)
    monkeypatch.undo()
    with pytest.raises(kvflash.DriveError, match="out of service"):
        store.close()


def write_beside_reads_until_the_link_fails(store):
    """Such writes are synced by the client itself."""
    link, starts = store._core.connector.link, itertools.count(100, 16)

    def step():
        readable(store, ALL)
        put(store, start := next(starts), start + 16)
        return link.channel.failure

    eventually(step)
    return link


def test_failure_of_a_sync_by_a_client_reaches_the_server(pair, path, caplog):
    flaky, _ = pair
    store = kvflash.open_sync([path, flaky.path], shared=True, deadline_s=PATIENCE_S)
    with contextlib.suppress(kvflash.DriveError), store:
        with flaky.failing(f"sync.eio.{os.getpid()}"):
            link = write_beside_reads_until_the_link_fails(store)
        eventually(lambda: store._core.connector.link is not link)
        with pytest.raises(kvflash.DriveError, match="out of service"):
            put(store, 0, 99)
            store.flush()
        assert store.stats().failed_drives == 1
    assert f"I/O to {flaky.path}" in caplog.text
    assert "lost the server" not in caplog.text


def test_failure_of_a_sync_after_the_deadline_of_its_client_reaches_the_server(pair, path):
    flaky, _ = pair
    with (
        serving(path, flaky.path, "--deadline", str(PATIENCE_S)),
        flaky.failing(f"sync.eio.{os.getpid()}"),
    ):
        store = kvflash.open_sync(path, shared=True, deadline_s=DEADLINE_S)
        with contextlib.suppress(kvflash.DriveError), store:
            with flaky.failing(f"sync.hang.{os.getpid()}"):
                link = write_beside_reads_until_the_link_fails(store)
            assert link.channel.failure == errno.ETIMEDOUT
            eventually(lambda: any(device.queue.totals()[-1] for device in link.devices))
            eventually(lambda: store._core.connector.link is not link)
            store.delete(keys(len(ALL)))
            with pytest.raises(kvflash.DriveError, match="out of service"):
                store.flush()


@pytest.mark.parametrize("fault", ["read.hang", "sync.eio"])
def test_other_drives_go_on_and_take_the_lost_blocks_again(pair, path, open_drives, fault):
    flaky, safe = pair
    store = open_drives([flaky.path, path], deadline_s=deadline_for(fault))
    with store, flaky.failing(fault):
        readable(store, ALL)
        put(store, 100, 132)
        with pytest.raises(kvflash.DriveError, match=str(flaky.path)):
            store.flush()
        assert readable(store, ALL) == safe
        fill(store, sorted(set(ALL) - set(safe)))
        assert readable(store, ALL) == ALL
        assert (store.stats().drives, store.stats().failed_drives) == (2, 1)
        store.close()


@pytest.mark.parametrize("when", ["before", "after"])
def test_drive_that_fails_around_a_deletion_does_not_bring_it_back(pair, path, when):
    flaky, _ = pair
    with kvflash.open_sync([flaky.path, path]) as store, flaky.failing("write.eio"):
        if when == "after":
            store.delete(keys(32))
        put(store, 100, 132)
        with pytest.raises(kvflash.DriveError):
            store.flush()
        if when == "before":
            store.delete(keys(32))
        store.close()
    with kvflash.open_sync([flaky.path, path]) as store:
        assert readable(store, ALL) == []


@pytest.mark.parametrize("fault", ["read.eio", "write.eio", "read.hang"])
def test_drive_that_fails_while_opening_is_left_out_and_misses_no_deletion(pair, path, fault):
    flaky, safe = pair
    paths = [flaky.path, path]
    with flaky.failing(fault), kvflash.open_sync(paths, deadline_s=deadline_for(fault)) as store:
        assert readable(store, ALL) == safe
        assert (store.stats().drives, store.stats().failed_drives) == (2, 1)
        store.delete(keys(32))
    with kvflash.open_sync(paths) as store:
        assert readable(store, ALL) == []
        assert (store.stats().capacity_bytes, store.stats().failed_drives) == (24 * MIB, 0)


async def test_hung_reads_return_and_land_in_no_memory_that_the_caller_has(flaky, ioengine):
    store = await kvflash.open(flaky.path, ioengine=ioengine, deadline_s=DEADLINE_S)
    odd = kvflash.allocate(SIZE + 1)[1:]  # The kernel never gets memory that is not aligned.
    with flaky.failing("read.hang"):
        results = await asyncio.gather(store.get(keys(8)), store.get_into([key(20)], [odd]))
        assert results == [[None] * 8, [False]]
        fresh = [kvflash.allocate(SIZE) for _ in range(64)]
        with pytest.raises(kvflash.DriveError, match="deadline"):
            await store.close()
    eventually(lambda: not holds_files_in(flaky.path))  # So the late reads have landed.
    assert all(buffer == bytes(SIZE) for buffer in [odd, *fresh])
    assert store.stats().read_errors == 9


async def test_cancelled_read_waits_only_if_the_kernel_has_the_callers_buffer(flaky, ioengine):
    async with kvflash.open(flaky.path, ioengine=ioengine) as store:
        buffer = kvflash.allocate(SIZE)
        with flaky.failing("read.hang"):
            into = asyncio.create_task(store.get_into([key(9)], [buffer]))
            await asyncio.to_thread(eventually, flaky.is_holding)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(store.get(keys(4)), 0.05)
            into.cancel()
            assert (await asyncio.wait([into], timeout=0.1))[1] == {into}
        with pytest.raises(asyncio.CancelledError):
            await into
        assert await store.get(keys(4)) == blocks(keys(4), SIZE)
        assert store.stats().failed_drives == 0


async def test_cancelled_put_on_a_hung_drive_ends_at_the_deadline(flaky, ioengine):
    store = await kvflash.open(flaky.path, ioengine=ioengine, deadline_s=DEADLINE_S)
    with flaky.failing("write.hang"):
        task = asyncio.create_task(store.put([key(100)], [kvflash.allocate(MIB)]))
        await asyncio.to_thread(eventually, flaky.is_holding)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert key(100) not in store
        with pytest.raises(kvflash.DriveError):
            await store.close()


def test_close_returns_while_a_hung_drive_holds_a_callers_buffer(pair, path, open_drives):
    flaky, safe = pair
    store = open_drives([flaky.path, path])
    lost, buffer = key(min(set(ALL) - set(safe))), kvflash.allocate(SIZE)
    hits = []
    reader = threading.Thread(target=lambda: hits.extend(store.get_into([lost], [buffer])))
    with flaky.failing("read.hang"):
        reader.start()
        eventually(flaky.is_holding)
        with pytest.raises(kvflash.DriveError):
            store.close()
        assert reader.is_alive() and not holds_files_in(path)
    reader.join()
    assert hits == [False] or buffer == block(lost, SIZE)


def test_python_exits_with_a_hung_drive(flaky, ioengine):
    source = """
        import threading
        store = kvflash.open_sync(sys.argv[1], ioengine=sys.argv[2], deadline_s=1)
        print("open", flush=True)
        input()
        into = [key(0)], [kvflash.allocate(64 * KIB)]
        threading.Thread(target=store.get_into, args=into, daemon=True).start()
        store.put_nowait([key(100)], [b"x"])
        input()
    """
    command = python_command(source, flaky.path, ioengine)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        with flaky.failing("read.hang", "write.hang"):
            os.write(child.stdin.fileno(), b"\n")
            eventually(flaky.is_holding)
            os.write(child.stdin.fileno(), b"\n")
            # The kernel may keep what is left of the process until the drive answers.
            eventually(lambda: not Path(f"/proc/{child.pid}/exe").exists())
    assert child.returncode == 0


def test_vanished_drive_gives_misses_and_the_other_goes_on(rig, path, open_drives):
    disk = rig.disk()
    with open_drives([disk.path, path], "24MiB", deadline_s=PATIENCE_S) as store:
        fill(store, ALL)
        disk.vanish()
        assert 0 < len(readable(store, ALL)) < len(ALL)
        with pytest.raises(kvflash.DriveError, match=str(disk.path)):
            store.flush()
        fill(store, range(100, 164))
        assert len(readable(store, range(100, 164))) == 64
        assert store.stats().failed_drives == 1 and store.stats().read_errors
    assert not holds_files_in(disk.point)


def test_frozen_file_system_is_left_out_and_keeps_what_was_flushed(rig, path, open_drives):
    disk = rig.disk()
    paths = [disk.path, path]
    with open_drives(paths, "24MiB") as store:
        fill(store, ALL)
        with disk.frozen():
            assert set(put(store, 100, 132)) == {PutStatus.STORED, PutStatus.DROPPED}
            with pytest.raises(kvflash.DriveError, match="deadline"):
                store.close()
    with open_drives(paths, deadline_s=PATIENCE_S) as store:
        assert readable(store, ALL) == ALL
    with disk.frozen(), open_drives(paths) as store:
        assert store.stats().failed_drives == 1


def test_flushed_blocks_and_deletions_survive_power_loss(rig, ioengine):
    disk = rig.disk()
    with kvflash.open_sync(disk.path, "8MiB", ioengine=ioengine) as store:
        fill(store, range(200))  # So that segments have been reused.
        store.delete(keys(190, 200))
        store.flush()
        held = readable(store, range(200))
        copy = rig.after_power_loss(disk)
    with kvflash.open_sync(copy.path) as store:
        assert readable(store, range(200)) == held and len(held) > 60
