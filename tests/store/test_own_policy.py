import math

import pytest

import kvflash
from kvflash import EvictionAction, EvictionDestination, PutStatus
from tests.support import KIB, Clock, blocks, fill, key, keys, readable


class NewestFirst:
    """Has only the five methods, and no base class."""

    def __init__(self):
        self.keys, self.calls = {}, []

    def register_eviction_destination(self, destination):
        self.destination = destination

    def on_keys_created(self, keys):
        self.calls.append(("created", keys))
        assert not self.keys.keys() & set(keys)
        self.keys.update(dict.fromkeys(keys))

    def on_keys_touched(self, keys):
        self.calls.append(("touched", keys))
        assert set(keys) <= self.keys.keys()

    def on_keys_removed(self, keys):
        self.calls.append(("removed", keys))
        for each in keys:
            del self.keys[each]

    def get_eviction_actions(self, expected_ratio):
        assert 0 < expected_ratio <= 1
        chosen = list(reversed(self.keys))[: math.ceil(expected_ratio * len(self.keys))]
        return [EvictionAction(chosen, self.destination)]


@pytest.mark.parametrize("size", [100, 600 * KIB])
def test_policy_hears_of_each_chain_in_order(open_sync, size):
    policy = NewestFirst()
    with open_sync("16MiB", policy=policy) as store:
        store.put(keys(3), blocks(keys(3), size))
        store.get(keys(5))
        store.put(keys(4), [b"d"], start=3)
        store.delete(keys(2, 9))
        assert key(0) in store
    assert policy.destination is EvictionDestination.DISCARD
    assert policy.calls == [
        ("created", keys(3)),
        ("touched", keys(3)),
        ("touched", keys(3)),
        ("created", keys(3, 4)),
        ("touched", keys(4)),
        ("removed", keys(2, 4)),
    ]
    with open_sync(policy=(policy := NewestFirst())):
        assert list(policy.keys) == [key(1), key(0)]


def test_policy_decides_what_both_tiers_keep(open_sync, caplog):
    made = []
    with open_sync(
        "16MiB", ram="1MiB", policy=lambda: made.append(NewestFirst()) or made[-1]
    ) as store:
        fill(store, range(800))
        assert readable(store, range(10)) == list(range(10))
        assert store.stats().ram_hits == 10
        assert all(k in store for k in keys(150))
    assert {p.destination.name for p in made} == {"DISCARD", "FLASH"}
    assert not caplog.records


def test_policy_sees_sizes_and_the_clock_and_may_refuse_a_tail(open_sync):
    class Picky(NewestFirst, kvflash.EvictionPolicy):
        def admit(self, keys):
            return 2

        def on_keys_created(self, keys):
            self.seen = self.tier.now(), [self.tier.size(each) for each in keys]
            super().on_keys_created(keys)

    with open_sync("16MiB", policy=(policy := Picky()), clock=Clock()) as store:
        assert store.put(keys(3), [b"a", b"bb", b"c"])[1:] == [PutStatus.STORED, PutStatus.DROPPED]
    assert policy.seen == (1e9, [1, 2])


def test_policy_that_gives_nothing_up_makes_puts_drop(open_sync):
    class Hoarder(NewestFirst):
        def get_eviction_actions(self, expected_ratio):
            return []

    with open_sync("16MiB", policy=Hoarder) as store:
        statuses = [store.put([k], blocks([k], 600 * KIB))[0] for k in keys(40)]
        assert statuses[-1] is PutStatus.DROPPED
        assert len(readable(store, range(40), 600 * KIB)) == statuses.count(PutStatus.STORED)


@pytest.mark.parametrize("method", ["on_keys_touched", "get_eviction_actions"])
def test_lru_takes_over_from_a_policy_that_fails(open_sync, caplog, method):
    broken = type("Broken", (NewestFirst,), {method: lambda self, argument: 1 / 0})
    with open_sync("16MiB", policy=broken) as store:
        fill(store, range(500))
        assert readable(store, range(400, 500)) == list(range(400, 500))
    assert caplog.text.count("LRU takes over") == 1


def test_lru_takes_over_from_a_policy_that_names_no_key_that_it_tracks(open_sync, caplog):
    class Confused(NewestFirst):
        def get_eviction_actions(self, expected_ratio):
            return [EvictionAction([b"not a key"], self.destination)]

    with open_sync("16MiB", policy=Confused) as store:
        fill(store, range(500))
    assert "LRU takes over" in caplog.text


@pytest.mark.parametrize(
    ("policy", "message"), [("mru", "one of lru"), (object, "no method"), (3, "a name")]
)
def test_bad_policy_is_refused_and_creates_nothing(path, policy, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kvflash.open_sync(path, "16MiB", policy=policy)
    assert not path.exists()


def test_policy_that_rounds_its_share_down_is_asked_for_more(open_sync):
    class RoundsDown(NewestFirst):
        def get_eviction_actions(self, expected_ratio):
            chosen = list(self.keys)[: int(expected_ratio * len(self.keys))]
            return [EvictionAction(chosen, self.destination)]

    # In floating point, 49 times a 49th is less than 1.
    with open_sync("16MiB", ram=49 * 64 * KIB, policy=RoundsDown) as store:
        fill(store, range(100))
        assert readable(store, range(90, 100)) == list(range(90, 100))
        assert store.stats().ram_hits == 10
