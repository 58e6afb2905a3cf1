"""Each classic policy against the behaviour that defines it."""

import itertools
import random
from collections import OrderedDict

import pytest

from kvflash.policy.names import POLICIES
from kvflash.sizing.replay import SimulatedTier
from kvflash.sizing.traces.trace import Request
from tests.support import key, keys

A, B, C = keys(3)
counting = pytest.mark.parametrize("name", ["lfu", "size", "lru-k", "arc"])


def cache(name, capacity, *uses):
    tier = SimulatedTier(POLICIES[name](), capacity)
    use(tier, *uses)
    return tier


def use(tier, *uses):
    return sum(tier.serve(Request(0, [each])) for each in uses)


def attached(name, size=lambda key: 4096):
    tier = SimulatedTier(policy := POLICIES[name](), 100)
    tier.size = size
    return policy


def put(policy, chain, new, admit=True):
    if admit:
        policy.admit(chain)
    if new:
        policy.on_keys_created(new)
    policy.on_keys_touched(chain)


def order(policy):
    return [key for action in policy.get_eviction_actions(1) for key in action.keys]


@pytest.mark.parametrize("seed", range(3))
def test_lru_matches_a_reference_model(seed):
    rng, tier, model = random.Random(seed), cache("lru", 30), OrderedDict()
    for _ in range(500):
        first = 100 * rng.randrange(10)
        chain = keys(first, first + rng.randint(1, 35))
        hits = len(list(itertools.takewhile(model.__contains__, chain)))
        for each in reversed(chain):
            model[each] = model.pop(each, None)
        while len(model) > 30:
            model.popitem(last=False)
        assert tier.serve(Request(0, chain)) == hits
        assert tier.present == set(model)


def test_fifo_ignores_use():
    assert cache("fifo", 2, A, B, A, A, C).present == {B, C}


def test_lfu_keeps_the_frequent_over_the_recent():
    assert cache("lfu", 2, A, A, A, B, C).present == {A, C}


def test_lfu_lets_go_of_what_was_once_popular():
    tier = cache("lfu", 2, *[A] * 10, *keys(10, 15))
    assert A in tier.present
    use(tier, *keys(20, 50))
    assert A not in tier.present


def test_deleting_a_popular_block_does_not_age_lfu():
    policy = attached("lfu")
    put(policy, [A], [A])
    put(policy, [B], [B])
    for each in [A] * 10 + [B] * 2:
        policy.on_keys_touched([each])
    policy.on_keys_removed([A])
    put(policy, [C], [C])
    assert order(policy) == [C, B]


def test_random_spreads_its_victims_over_old_and_new():
    policy = attached("random")
    policy.on_keys_created(keys(1000))
    (action,) = policy.get_eviction_actions(0.2)
    assert len(set(action.keys)) == 200
    assert 70 < len(set(action.keys) & set(keys(500))) < 130


def test_size_evicts_the_least_uses_for_each_byte():
    policy = attached("size", {A: 1000, B: 4000, C: 2000}.get)
    for each in (A, B, C):
        put(policy, [each], [each])
    assert order(policy) == [B, C, A]
    for _ in range(4):
        policy.on_keys_touched([B])
    assert order(policy) == [C, A, B]


def test_lru_k_goes_by_the_last_use_but_one():
    policy = attached("lru-k")
    for each, new in [(A, [A]), (B, [B]), (B, []), (A, []), (C, [C])]:
        put(policy, [each], new)
    assert order(policy) == [C, A, B]


def test_lru_k_remembers_a_use_from_before_an_eviction():
    assert A in cache("lru-k", 2, A, B, C, A, *keys(10, 20)).present


@pytest.mark.parametrize("name", ["lru-k", "arc"])
def test_scan_does_not_flush_what_was_used_twice(name):
    tier = cache(name, 10, *keys(5), *keys(5), *keys(100, 300))
    assert tier.present >= set(keys(5))


def test_arc_makes_room_for_new_blocks_once_they_return():
    tier = cache("arc", 10, *keys(8), *keys(8))
    # Each block returns after four others, which the two free places cannot bridge.
    uses = [key(number - back) for number in range(100, 160) for back in (0, 2)]
    use(tier, *uses[:80])
    assert use(tier, *uses[80:]) == 20


@counting
def test_put_of_a_new_block_is_one_use(name):
    policy = attached(name)
    put(policy, [A], [A])
    policy.on_keys_created([B])
    assert order(policy) == [A, B]


@counting
@pytest.mark.parametrize("admit", [True, False], ids=["flash", "ram"])
def test_get_and_put_of_one_request_are_one_use(name, admit):
    policy = attached(name)
    put(policy, [A], [A], admit)
    put(policy, [B], [B], admit)
    policy.on_keys_touched([A])
    policy.on_keys_touched([B])  # Another request comes between the get and the put.
    put(policy, [A, C], [C], admit)
    policy.on_keys_touched([B])
    assert order(policy) == [C, A, B]


@counting
def test_put_without_a_get_is_a_use(name):
    policy = attached(name)
    for each, new in [(A, [A]), (A, []), (B, [B])]:
        put(policy, [each], new)
    assert order(policy) == [B, A]
