"""`watch`: following its events gives the store's contents."""

import contextlib
import random

import pytest

from tests.support import KIB, MIB, key, keys


class Mirror:
    """The blocks that a stream has told of. It fails if a key's events do not alternate."""

    def __init__(self, stream):
        self.stream, self.sizes = stream, {}

    def step(self):
        for event in (events := self.stream.take()):
            assert event.stored != (event.key in self.sizes)
            if event.stored:
                self.sizes[event.key] = event.size
            else:
                assert self.sizes.pop(event.key) == event.size
        return len(events)

    def assert_equals(self, store, universe):
        store.flush()
        while self.step():
            pass
        sizes = zip(universe, store.sizes(universe), strict=True)
        assert self.sizes == {each: size for each, size in sizes if size}


@pytest.fixture
def watch(store, implementation):
    if not implementation.has_events:
        pytest.skip("this store gives no events")
    if not implementation.lists_dirty_blocks:
        pytest.skip("its events leave out the blocks that only a client's RAM has")
    with contextlib.ExitStack() as streams:
        yield lambda: Mirror(streams.enter_context(contextlib.closing(store.watch())))


def test_watch_gives_none_only_if_the_store_has_no_events(store, implementation):
    assert (store.watch() is not None) == implementation.has_events


def test_stream_lists_what_is_present_then_each_change_until_closed(store, watch):
    store.put(keys(1), [b"a"])
    stream, other = watch().stream, watch()
    assert stream.take() == [(True, key(0), 1, b"")]
    store.put(keys(2), [b"duplicate", b"bb"])
    store.delete([key(0), key("absent")])
    store.flush()
    assert (stream.take(), stream.take()) == ([(True, key(1), 2, b""), (False, key(0), 1, b"")], [])
    stream.close()
    stream.close()
    store.put(keys(1), [b"a"])
    assert stream.take() == []
    other.assert_equals(store, keys(2))


def test_stream_outlives_its_store(store, watch):
    mirror = watch()
    store.put(keys(2), [b"a", b"b"])
    store.close()
    mirror.step()
    assert mirror.sizes == dict.fromkeys(keys(2), 1)


@pytest.mark.parametrize("seed", range(3))
def test_events_follow_random_calls_also_during_the_listing(store, watch, seed):
    rng, universe = random.Random(seed), keys(12_000)
    store.put(universe[:10_000], [b"x"] * 10_000)
    mirrors = [watch()]
    assert 0 < mirrors[0].step() < 10_000  # So the listing is under way.
    for step in range(240):
        first = rng.randrange(len(universe))
        chain = universe[first : first + rng.choice([1, 20, 400])]
        size = rng.choice([1, 5 * KIB, 6 * MIB // len(chain), 8 * MIB // len(chain)])
        call = rng.choice(["put", "put", "put_nowait", "get", "prefetch", "delete"])
        getattr(store, call)(chain, *[[bytes(size)] * len(chain)] * call.startswith("put"))
        if step % 80 == 20:
            mirrors.append(watch())
        if rng.random() < 0.05:
            rng.choice(mirrors).step()
        if rng.random() < 0.03:
            store.flush()
    for mirror in mirrors:
        mirror.assert_equals(store, universe)
    assert store.stats().evicted_blocks > 0
