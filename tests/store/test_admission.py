"""What is written when not everything can be, and what a request may keep."""

import random
import shutil

import pytest

import kvflash
from kvflash import PutStatus
from kvflash.client.interface import Kept, Offer
from kvflash.sizing import replay
from kvflash.sizing.traces.trace import Request
from tests.support import KIB, MIB, Clock, fill, key, keys, readable

DAY = 86400
BLOCK = bytes(64 * KIB)
STORED, DROPPED = PutStatus.STORED, PutStatus.DROPPED


def mixed_traffic(count, seed=0):
    """Chats that go on for many turns, among long prompts that never return."""
    rng, chats, serial = random.Random(seed), {}, iter(range(10**9))
    for _ in range(count):
        if rng.random() < 0.6:
            yield [key(next(serial)) for _ in range(rng.randint(8, 24))]
            continue
        user = rng.randrange(10)
        earlier = chats.get(user, []) if rng.random() < 0.9 else []
        chats[user] = earlier + [key(next(serial)) for _ in range(1 if earlier else 6)]
        yield chats[user]


def hits_of_heads(chains, blocks_a_request):
    present, hits, credit = set(), 0, 0.0
    for chain in chains:
        hits += (found := len(present.intersection(chain)))
        credit += blocks_a_request
        present.update(written := chain[found : found + int(credit)])
        credit -= len(written)
    return hits


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_budget_goes_to_the_blocks_that_hit_and_the_replay_agrees(tmp_path, policy):
    chains = list(mixed_traffic(2000))
    requests = [Request(keys=chain, time_s=n * DAY / 200) for n, chain in enumerate(chains)]
    budget = 100 * replay.BLOCK_BYTES
    real = replay.replay_through_store(requests, policy, 2000, tmp_path, write_budget_bytes=budget)
    simulated = replay.simulate(requests, policy, 2000, write_budget_bytes=budget)
    assert 900 < real.written_blocks <= 1100
    assert real.hit_blocks > 2 * hits_of_heads(chains, 0.55)
    assert real.hit_ratio == pytest.approx(simulated.hit_ratio, rel=0.1)


def stored_by_hour(path, budget_blocks, hours, blocks_an_hour):
    clock, numbers, stored = Clock(), iter(range(10**9)), []
    options = {"write_budget": budget_blocks * len(BLOCK), "clock": clock, "compress": False}
    with kvflash.open_sync(path, "64MiB", **options) as store:
        for hour in range(hours):
            count = blocks_an_hour(hour)
            stored.append(0)
            for _ in range(count):
                clock.now += 3600 / count
                stored[-1] += store.put([key(next(numbers))], [BLOCK]) == [STORED]
            clock.now += 0 if count else 3600
    return stored


def test_a_days_budget_is_not_spent_by_noon(path):
    stored = stored_by_hour(path, 480, 24, lambda hour: 100)
    assert sum(stored[:12]) < 0.97 * 480 and min(stored[12:]) > 10


def test_everything_is_written_while_a_days_traffic_fits(path):
    offered = [20 if hour < 8 or 36 <= hour < 40 else 0 for hour in range(60)] + [200]
    offered[36:40] = [5] * 4
    assert stored_by_hour(path, 260, len(offered), offered.__getitem__) == offered


@pytest.mark.parametrize("shared", [False, True])
def test_backlog_drops_the_blocks_of_least_worth_and_nothing_without_one(path, shared):
    with kvflash.open_sync(path, "64MiB", shared=shared, compress=False) as store:
        offered = {True: [], False: []}
        for number, chain in enumerate(mixed_traffic(800)):
            found = store.match(chain)
            statuses = store.put(Offer(chain, 0.7), [b"x"] * (len(chain) - found), found)
            assert statuses == sorted(statuses, key=lambda status: status == DROPPED)
            offered[bool(found)] += statuses if number > 400 else []
        shares = {chat: each.count(STORED) / len(each) for chat, each in offered.items()}
        assert shares[True] > 0.8 and 0.1 < shares[False] < 0.35
        assert store.stats().drop_causes["slow_drive"] == store.stats().dropped_blocks
        assert store.put(keys(10**6, 10**6 + 30), [b"x"] * 30) == [STORED] * 30


def test_no_tail_is_written_behind_a_head_that_was_passed_over(path):
    with kvflash.open_sync(path, "64MiB") as store:
        assert store.put(Offer(keys(4), 1), [b"x"] * 4) == [DROPPED] * 4
        assert store.put(Offer(keys(8), 0.01), [b"x"] * 4, 4) == [DROPPED] * 4
        assert store.put(Offer(keys(8), 0.001), [b"x"] * 8)[:4] == [STORED] * 4


def test_put_whose_head_alone_cannot_hit_is_written_whole_or_not_at_all(path):
    with kvflash.open_sync(path, "64MiB", write_budget="1MiB", clock=Clock()) as store:
        assert store.put(Offer(keys(20), whole=True), [BLOCK] * 20) == [DROPPED] * 20
        assert store.put(Offer(keys(9), 0.99, whole=True), [BLOCK] * 9) == [STORED] * 9


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rating, writes", [("1dwpd", 1), (" .3 DWPD", 0.3), ("10.0dwpd", 10)])
def test_rating_counts_each_file_system_once(tmp_path, shared, rating, writes):
    paths = [tmp_path / "a", tmp_path / "b"]
    with kvflash.open_sync(paths, "8MiB", write_budget=rating, shared=shared) as store:
        assert store.stats().write_budget_bytes == int(writes * shutil.disk_usage(tmp_path).total)


@pytest.mark.parametrize("rating", ["dwpd", "-1dwpd", "1,5dwpd", "1 dwpw"])
def test_bad_rating_is_refused_with_an_example(path, rating):
    with pytest.raises(ValueError, match=r"write_budget must be .*1dwpd"):
        kvflash.open_sync(path, write_budget=rating)


@pytest.mark.parametrize("shared", [False, True])
def test_requests_cannot_keep_more_than_their_share(path, shared):
    with kvflash.open_sync(path, "8MiB", shared=shared, compress=False) as store:
        fill(store, range(60))
        for first in (0, 20, 40):
            store.note(Kept(keys(first, first + 20), 3600, 0.25))
        assert 1.5 * MIB < store.stats().pinned_bytes <= 2 * MIB
        fill(store, range(100, 400))
        kept = list(range(store.stats().pinned_bytes // len(BLOCK)))
        assert readable(store, [*kept, *range(30, 60)]) == kept


def test_request_keeps_half_of_its_quota_at_most_and_shortens_no_keep(path):
    clock = Clock()
    with kvflash.open_sync(path, "8MiB", clock=clock, compress=False) as store:
        store.set_quota({"tenant": "a"}, "1MiB")
        store.put(keys(12), [BLOCK] * 12, labels={"tenant": "a"})
        store.keep(keys(2), "1d")
        store.note(Kept(keys(12), 60, 1))
        assert store.stats().pinned_bytes == MIB // 2
        clock.now += 61
        assert store.stats().pinned_bytes == 2 * len(BLOCK)


def test_head_that_was_dropped_and_then_stored_holds_no_tail_back(path):
    with kvflash.open_sync(path, "64MiB") as store:
        assert store.put(Offer(keys(4), 1), [b"x"] * 4) == [DROPPED] * 4
        assert store.put(keys(4), [b"x"] * 4) == [STORED] * 4
        assert store.put(Offer(keys(8), 0.001), [b"x"] * 4, 4)[0] == STORED


def test_request_keeps_nothing_for_longer_than_the_retention(path):
    clock = Clock()
    with kvflash.open_sync(path, "8MiB", clock=clock, retention="10m") as store:
        fill(store, range(2))
        store.note(Kept(keys(2), 3600, 1))
        assert store.stats().pinned_bytes
        clock.now += 601
        assert not store.stats().pinned_bytes
