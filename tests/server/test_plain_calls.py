"""The calls that are not awaited, while the server is away or many threads make them."""

import asyncio
import sys

import pytest

import kvflash
from kvflash.core import loop_limit
from tests.server.rig import server_pid, shared, stopped
from tests.support import eventually, key, keys


@pytest.mark.parametrize("call", ["usage", "quotas"])
def test_listing_raises_while_the_server_is_away(path, call):
    with shared(path, "8MiB"), shared(path, deadline_s=0.3) as store:
        store._core.connector.deadline_s = 0.1
        with stopped(server_pid(store)), pytest.raises(kvflash.Error, match=f"tell the {call}"):
            getattr(store, call)()


def raises(call):
    with pytest.raises(kvflash.Error, match="does not answer"):
        call()
    return True


PLAIN_CALLS = {
    "sizes": lambda store: store.sizes(keys(1)) == [None],
    "in": lambda store: key(0) not in store,
    "len": lambda store: len(store) >= 0,
    "stats": lambda store: store.stats().failed_drives == 1,
    "usage": lambda store: raises(store.usage),
    "quotas": lambda store: raises(store.quotas),
    "take": lambda store: store.watch().take() == [],
}


@pytest.mark.parametrize("first", ["sizes", "usage", "len"])
@pytest.mark.parametrize("has_staged", [False, True])
async def test_calls_on_a_loop_do_not_wait_for_a_stopped_server(
    path, monkeypatch, first, has_staged
):
    """A call that waited for the deadline would outlast the test's own time limit."""
    async with kvflash.open(path, "8MiB", shared=True, deadline_s=3600) as store:
        await store.put(keys(1), [b"a"])
        with stopped(server_pid(store)):
            if has_staged:
                store.put_nowait(keys(1, 2), [b"b"])
            monkeypatch.setattr(loop_limit, "_LIMIT_S", 0.45)
            assert PLAIN_CALLS[first](store)
            monkeypatch.setattr(loop_limit, "_LIMIT_S", 3600)  # Now it is known to be away.
            for name, call in PLAIN_CALLS.items():
                assert call(store), name
            on_thread = asyncio.create_task(asyncio.to_thread(store.sizes, keys(1)))
            await asyncio.sleep(0.05)
        assert await on_thread == [1]
        eventually(lambda: key(0) in store)


def test_many_puts_in_flight_meet_no_error(path):
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with shared(path, "64MiB") as store:
            for start in range(0, 3072, 256):
                futures = [store.submit_put([each], [b"x"]) for each in keys(start, start + 256)]
                assert {future.result()[0] for future in futures} == {kvflash.PutStatus.STORED}
    finally:
        sys.setswitchinterval(interval_s)
