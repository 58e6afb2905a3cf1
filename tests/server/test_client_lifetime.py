"""Interrupted and cancelled calls, forks, exits and closes leave nothing held."""

import asyncio
import gc
import itertools
import os
import random
import signal
import tempfile
import threading

import pytest

import kvflash
from kvflash import PutStatus
from kvflash.io.locks import locked_ranges
from tests.server.late_writes import assert_intact, overfill
from tests.server.rig import (
    client_process,
    descriptors,
    is_running,
    kill_server,
    server_pid,
    shared,
)
from tests.store.test_interruption import calls_on, interrupt
from tests.support import (
    KIB,
    block,
    blocks,
    eventually,
    key,
    keys,
    readable,
    run_python,
)

SIZE = 64 * KIB
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def assert_holds_nothing(store):
    link = store._core.connector.link
    eventually(lambda: store.stats().pinned_bytes == store.stats().staged_bytes == 0)
    with open(link.devices[0].path, "rb") as log:
        eventually(lambda: not list(locked_ranges(log.fileno())))
    assert link is store._core.connector.live()  # A new connection would hide a leak.
    assert store.stats().corrupt_blocks == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupted_calls_hold_no_pin_memory_turn_or_place():
    # In memory, as it makes thousands of commits.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path, shared(path, "8MiB") as store:
        link, tracebacks = store._core.connector.link, []  # As a notebook keeps them.
        for name, call in calls_on(store).items():
            for line_number in itertools.count():
                store.put(keys(4), [bytes(SIZE)] * 4)
                interruption = interrupt(call, line_number)
                if interruption is None:
                    break
                if name != "pin":  # An interrupted pin ends when it becomes garbage.
                    tracebacks.append(interruption)
            del interruption
            gc.collect()
            assert_holds_nothing(store)
        assert_intact(store, overfill(store, 100_000, times=2))
        assert link is store._core.connector.link


def test_interrupted_close_can_be_repeated(path):
    with shared(path, "8MiB") as other:
        for line_number in itertools.count():
            store = shared(path)
            store.put_nowait([key(line_number)], [block(key(line_number), SIZE)])
            interrupted = interrupt(store.close, line_number)
            store.close()
            assert readable(other, [line_number]) == [line_number]
            if not interrupted:
                break


async def test_cancelled_calls_hold_nothing(path):
    rng = random.Random(0)
    async with kvflash.open(path, "8MiB", shared=True) as store:
        link = store._core.connector.link
        for start in range(0, 4000, 40):
            chain = keys(start, start + 8)
            buffers = [kvflash.allocate(SIZE) for _ in chain]
            calls = [store.put(chain, blocks(chain, SIZE)), store.get_into(chain, buffers)]
            tasks = list(map(asyncio.ensure_future, [*calls, store.get(chain), store.flush()]))
            for task in rng.sample(tasks, len(tasks)):
                await asyncio.sleep(rng.choice([0, 0, 0.001]))
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() or not task.exception() for task in tasks)
            found = zip(await store.get(chain), blocks(chain, SIZE), strict=True)
            assert all(view in (None, expected) for view, expected in found)
        assert_holds_nothing(store)
        assert link is store._core.connector.link


async def test_thousands_of_puts_at_once_and_a_blocking_call_among_them(path):
    async with kvflash.open(path, "64MiB", shared=True) as store:
        link, chain = store._core.connector.link, keys(3000)
        puts = [asyncio.ensure_future(store.put([each], [each])) for each in chain]
        await asyncio.sleep(0)
        store.put_nowait([key(-1)], [b"staged"], labels={"tenant": "a"})
        # It waits for the staged block, which must not wait for the puts of this blocked loop.
        assert {"tenant": "a"} in [usage.labels for usage in store.usage()]
        assert await asyncio.gather(*puts) == [[PutStatus.STORED]] * len(chain)
        assert (await store.get(chain), store._core.connector.link) == (chain, link)


def test_exit_without_close_flushes_even_with_calls_on_a_stopped_loop(path):
    source = """
        import asyncio

        async def main():
            global store, puts
            store = await kvflash.open(sys.argv[1], "8MiB", shared=True)
            puts = [asyncio.ensure_future(store.put([each], [each])) for each in keys(10, 200)]
            await asyncio.sleep(0)
            store.put_nowait(keys(4), blocks(keys(4), 64 * KIB))

        asyncio.new_event_loop().run_until_complete(main())
    """
    run_python(source, path)
    with kvflash.open_sync(path) as store:
        assert readable(store, range(4)) == [0, 1, 2, 3]


def test_forked_child_cannot_use_it_and_keeps_nothing_alive(path):
    source = """
        store = kvflash.open_sync(sys.argv[1], "8MiB", shared=True)
        fill(store, range(4))
        events, pin = store.watch(), store.pin(keys(4))
        pin.__enter__()
        for child_leaves in (True, False):
            if (child := os.fork()) == 0:
                for call in (store.get, store.touch, store.delete):
                    with pytest.raises(kvflash.StoreClosedError, match="fork"):
                        call(keys(1))
                events.close()
                pin.__exit__()
                if not child_leaves:
                    print(store._core.connector.link.server["pid"], flush=True)
                    sys.stdin.read()
                sys.exit()
            if child_leaves:
                assert os.waitpid(child, 0)[1] == 0
                assert store.stats().pinned_bytes == 256 * KIB and len(events.take()) == 4
        os.wait()
    """
    with client_process(source, path) as parent:
        pid = int(parent.stdout.readline())
        parent.send_signal(signal.SIGKILL)
        eventually(lambda: not is_running(pid))
        with kvflash.open_sync(path) as store:
            assert readable(store, range(4)) == [0, 1, 2, 3]


def test_close_leaves_no_descriptor_or_thread(path):
    def held():
        return descriptors(), threading.active_count(), len(os.listdir("/proc/self/task"))

    gc.collect()
    before, closed = held(), []
    with shared(path, "8MiB") as first:
        kill_server(first)
        for number in range(3):
            with shared(path) as store:
                closed += [store, store.watch(), store.submit_lease(keys(2)).result()]
                store.put_nowait([key(number)], [b"staged"])
                store.get(keys(3))
        pid = server_pid(first)
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    eventually(lambda: not is_running(pid))
