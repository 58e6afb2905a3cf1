"""Whoever loses a block is told, and only the drive's own errors cost blocks."""

import asyncio
import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from tests.support import (
    KIB,
    block,
    blocks,
    corrupt_block,
    fill,
    key,
    keys,
    log_file,
    readable,
    unplugged,
)

SIZE = 64 * KIB


def cut(path):
    os.truncate(log_file(path), 4096)


@pytest.fixture
def pair(tmp_path):
    return [tmp_path / "a", tmp_path / "b"]


async def test_every_concurrent_flush_is_told_of_a_loss(pair):
    async with kvflash.open(pair, "16MiB") as store:
        cut(pair[0])

        async def write(number):
            store.put_nowait([key(number)], [block(key(number), SIZE)])
            await store.flush()

        results = await asyncio.gather(*map(write, range(8)), return_exceptions=True)
        lost = [result for number, result in enumerate(results) if key(number) not in store]
        assert len(lost) > 1
        assert all(isinstance(result, kvflash.DriveError) for result in lost)


@pytest.mark.parametrize("call", ["flush", "close"])
def test_thread_is_told_of_its_loss_though_another_was_told_first(pair, call):
    with kvflash.open_sync(pair, "16MiB") as store, ThreadPoolExecutor(1) as other:
        store.put(keys(32), blocks(keys(32), SIZE))
        cut(pair[0])
        assert isinstance(other.submit(store.flush).exception(), kvflash.DriveError)
        assert other.submit(store.flush).exception() is None
        with pytest.raises(kvflash.DriveError, match=str(pair[0])):
            getattr(store, call)()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(shutil.rmtree, "removed"), (lambda path: log_file(path).unlink(), "removed"), (cut, "trunc")],
)
def test_flush_does_not_call_a_file_durable_that_no_open_would_find(open_sync, path, damage, cause):
    store = open_sync("16MiB")
    fill(store, range(4))
    damage(path)
    with pytest.raises(kvflash.DriveError, match=cause):
        store.flush()
    with pytest.raises(kvflash.DriveError):
        store.close()


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda path: log_file(path).unlink()])
def test_drive_that_is_gone_is_logged_once_by_each_open(pair, damage, caplog):
    kvflash.open_sync(pair, "16MiB").close()
    assert not caplog.text
    damage(pair[1])
    for _ in range(2):
        kvflash.open_sync(pair).close()
    assert [str(pair[1]) in message for message in caplog.messages] == [True, True]


def test_buffers_that_the_kernel_cannot_write_to_cost_no_blocks(open_sync, tmp_path, caplog):
    with open_sync("16MiB") as store, open(tmp_path / "buffers", "w+b") as file:
        fill(store, range(4))
        file.truncate(4 * SIZE)
        memory = memoryview(mmap.mmap(file.fileno(), 4 * SIZE))
        file.truncate(0)
        buffers = [memory[n * SIZE : (n + 1) * SIZE] for n in range(4)]
        assert store.get_into(keys(4), buffers) == [False] * 4
        assert readable(store, range(4)) == [0, 1, 2, 3]
        assert (store.stats().read_errors, store.stats().corrupt_blocks) == (0, 0)
    assert "4 blocks missed but are intact" in caplog.text


def test_buffers_that_share_memory_cost_no_blocks(open_sync, tmp_path):
    with open_sync("16MiB") as store, open(tmp_path / "buffers", "w+b") as file:
        fill(store, range(4))
        file.truncate(SIZE)
        store.get_into(keys(4), [mmap.mmap(file.fileno(), SIZE) for _ in range(4)])
        assert readable(store, range(4)) == [0, 1, 2, 3]


def test_block_that_is_corrupt_on_the_drive_leaves_after_get_into(open_sync, path):
    with open_sync("16MiB") as store:
        fill(store, range(2))
        corrupt_block(path, block(key(0), SIZE))
        assert store.get_into(keys(2), [kvflash.allocate(SIZE) for _ in "ab"]) == [False, True]
        assert (key(0) in store, store.stats().corrupt_blocks) == (False, 1)


def test_deleting_no_keys_wipes_no_drive_that_is_away(pair):
    with kvflash.open_sync(pair, "16MiB") as store:
        fill(store, range(40))
    with unplugged(pair[1]), kvflash.open_sync(pair[0]) as store:
        store.delete([])
    with kvflash.open_sync(pair) as store:
        assert len(store) == 40


@pytest.mark.parametrize("child", ["put", "flush"])
async def test_task_is_told_once_of_a_loss_when_its_child_makes_the_call(pair, child):
    async with kvflash.open(pair, "16MiB") as store:
        lost = asyncio.Event()

        async def flush_first():
            await lost.wait()
            with pytest.raises(kvflash.DriveError):
                await store.flush()

        def run(call, name):
            return asyncio.create_task(call) if child == name else call

        other = asyncio.create_task(flush_first())
        await run(store.put(keys(32), blocks(keys(32), SIZE)), "put")
        cut(pair[0])
        lost.set()
        await other
        with pytest.raises(kvflash.DriveError):
            await run(store.flush(), "flush")
        await run(store.flush(), "flush")


async def test_every_concurrent_close_is_told(path):
    store = await kvflash.open(path, "4MiB")
    cut(path)
    results = await asyncio.gather(store.close(), store.close(), return_exceptions=True)
    assert list(map(type, results)) == [kvflash.DriveError] * 2
    await store.close()
