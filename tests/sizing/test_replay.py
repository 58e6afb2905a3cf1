import functools
import itertools
import random

import numpy as np
import pytest

import kvflash
from kvflash.policy.lru import LruPolicy
from kvflash.sizing import replay
from kvflash.sizing.replay import SimulatedTier, policy_names, replay_through_store, simulate
from kvflash.sizing.traces.trace import Request
from tests.support import keys


def conversations(seed, count, chains, longest):
    rng = random.Random(seed)
    firsts = [100 * rng.randrange(chains) for _ in range(count)]
    return [Request(n, keys(f, f + rng.randint(1, longest))) for n, f in enumerate(firsts)]


def max_hits(requests, capacity):
    """By trying every choice of what to keep."""

    @functools.cache
    def best(position, present):
        if position == len(requests):
            return 0
        chain = requests[position].keys
        hits = len(list(itertools.takewhile(present.__contains__, chain)))
        held = present.union(chain)
        choices = itertools.combinations(held, min(capacity, len(held)))
        return hits + max(best(position + 1, frozenset(kept)) for kept in choices)

    return best(0, frozenset())


def test_store_that_compresses_holds_more_of_a_loop(tmp_path):
    kv = (np.random.default_rng(0).normal(size=1 << 18).astype("f4").view("u4") >> 16).astype("u2")
    loop = [Request(number, [each]) for number, each in enumerate(2 * keys(280))]
    plain = replay.replay_through_store(loop, "lru", 256, tmp_path)
    compressed = replay.replay_through_store(loop, "lru", 256, tmp_path, kv=kv.tobytes())
    assert plain.hit_blocks < 140 < compressed.hit_blocks


def test_only_a_whole_prefix_hits():
    a, b, c, d = keys(4)
    outcome = simulate([Request(0, chain) for chain in ([a, b, c], [], [a, d, c])], "lru", 10)
    assert (outcome.hit_blocks, outcome.total_blocks, outcome.written_blocks) == (1, 6, 4)


def test_policy_sees_the_clock_of_the_trace_and_may_refuse_a_tail():
    class HeadsOnly(LruPolicy):
        def admit(self, keys):
            return int(self.tier.now())

    tier = SimulatedTier(HeadsOnly(), 10)
    tier.serve(Request(2.0, keys(5)))
    assert tier.present == set(keys(2))


@pytest.mark.parametrize("seed", range(5))
def test_optimum_equals_a_search_of_all_choices(seed):
    requests = conversations(seed, 12, chains=3, longest=3)
    assert simulate(requests, "optimal", 3).hit_blocks == max_hits(requests, 3)


def test_no_policy_beats_the_optimum():
    requests = conversations(0, 300, chains=20, longest=10)
    hits = {name: simulate(requests, name, 40).hit_blocks for name in policy_names()}
    assert 0 < min(hits.values()) <= hits["lru"] < hits["optimal"] == max(hits.values())


@pytest.mark.parametrize("name", ["lru", "arc", "optimal"])
def test_real_store_comes_close_to_the_simulation_and_is_removed(name, tmp_path):
    requests = conversations(0, 200, chains=60, longest=10)
    real = replay_through_store(requests, name, 256, tmp_path / "new" / "folder")
    assert real.hit_ratio == pytest.approx(simulate(requests, name, 256).hit_ratio, rel=0.25)
    assert real.write_amplification >= 1
    assert not list(tmp_path.iterdir())


def test_wrong_bytes_stop_the_replay_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "_block", lambda key: random.randbytes(replay.BLOCK_BYTES))
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(kvflash.DriveError, match="wrong bytes"):
        replay_through_store([Request(0, keys(2))] * 2, "lru", 64, tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["notes"]


def test_existing_store_is_left_alone(path):
    kvflash.open_sync(path, "1MiB").close()
    before = {each: each.read_bytes() for each in path.iterdir()}
    with pytest.raises(ValueError, match="holds a store"):
        replay_through_store([Request(0, keys(2))], "lru", 64, path)
    assert {each: each.read_bytes() for each in path.iterdir()} == before
