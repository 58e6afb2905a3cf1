"""The adaptive policy: what it learns, and that no order of callbacks confuses it."""

import itertools
import math
import random

import pytest

import kvflash
from kvflash import _native
from kvflash.policy.adaptive import AdaptivePolicy
from kvflash.policy.lru import LruPolicy
from kvflash.sizing.replay import SimulatedTier
from kvflash.sizing.traces.trace import Request
from tests.support import KIB, blocks


def key(number):
    return number.to_bytes(32, "little")


def chain(*numbers):
    return [key(number) for number in numbers]


def offer(policy, ratio=1.0):
    return [each for action in policy.get_eviction_actions(ratio) for each in action.keys]


def chat(count=1500):
    """Short conversations that come back, among long prompts that never do."""
    rng, numbers = random.Random(0), itertools.count(1)
    talks, requests = [], []
    for second in range(count):
        if rng.random() < 0.5:
            keys = chain(0, *itertools.islice(numbers, 30))
        else:
            keys = talks.pop(0) if len(talks) > 20 else chain(0)
            keys = keys + chain(*itertools.islice(numbers, 3))
            if rng.random() < 0.8:
                talks.append(keys)
        requests.append(Request(time_s=float(second), keys=keys))
    return requests


def hits(policy, requests, capacity_blocks=400):
    return sum(map(SimulatedTier(policy, capacity_blocks).serve, requests))


@pytest.fixture
def policy():
    policy = AdaptivePolicy()
    SimulatedTier(policy, 1000)
    return policy


@pytest.mark.parametrize("clock_speed", [1e-4, 1e4, 0, -1, 1e305, math.inf, math.nan])
def test_it_beats_lru_whatever_the_clock_does(clock_speed):
    requests = [Request(time_s=each.time_s * clock_speed, keys=each.keys) for each in chat()]
    assert hits(AdaptivePolicy(), requests) > 2 * hits(LruPolicy(), requests)


def test_it_learns_without_admit_as_in_ram():
    class Unasked(AdaptivePolicy):
        def admit(self, keys):
            return len(keys)

    assert hits(Unasked(), chat()) > 0.9 * hits(AdaptivePolicy(), chat())


def test_it_learns_when_puts_come_late_and_in_parts():
    policy = AdaptivePolicy()
    tier = SimulatedTier(policy, 500)
    decoding, found = [], 0
    for request in chat():
        if prefix := list(itertools.takewhile(tier.present.__contains__, request.keys)):
            policy.on_keys_touched(prefix)
        found += len(prefix)
        decoding.append(request.keys)
        for keys in [decoding[-3][:-1], decoding[-5]] if len(decoding) >= 5 else []:
            policy.admit(keys)
            policy.on_keys_created([each for each in keys if each not in tier.present])
            tier.present.update(keys)
            policy.on_keys_touched(keys)
        if (excess := len(tier.present) - 500) > 0:
            victims = offer(policy, excess / len(tier.present))
            tier.present.difference_update(victims)
            policy.on_keys_removed(victims)
    assert found > 0.85 * hits(AdaptivePolicy(), chat(), 500)


def test_no_block_is_offered_before_its_children():
    policy, requests = AdaptivePolicy(), chat(500)
    hits(policy, requests)
    place = {each: i for i, each in enumerate(offer(policy))}
    assert len(place) == 400
    for request in requests:
        for parent, child in itertools.pairwise(request.keys):
            assert child not in place or place[child] < place[parent]


def test_restored_keys_go_in_their_old_order_unless_used(policy):
    keys = chain(*range(700))
    for each in keys:
        policy.on_keys_created([each])
    assert offer(policy) == keys
    policy.on_keys_touched(keys[:1])
    assert offer(policy, 0.5) == keys[1:351]


def test_blocks_keep_their_order_and_their_ages_across_a_restart():
    index, policy = _native.Index(), _native.Adaptive()
    for number in range(1000):
        index.track(_native.Chain(chain(2 * number + 1, 2 * number)), 10**9 * (number + 1))
    policy.restore(index)
    assert policy.victims(2000) == index.coldest(2000)
    policy = _native.Adaptive()
    policy.restore(index)
    for _ in range(100):  # It learns how the coldest blocks score.
        policy.victims(1)
    coldest, warmest = policy.lifetime_classes(_native.Chain(chain(1, 1998)), 0)
    assert coldest < warmest


def test_history_is_bounded():
    policy = AdaptivePolicy()
    policy.native = _native.Adaptive(fewest_ghosts=100)
    hits(policy, chat(1000), 100)
    assert policy.native.known_count == 400
    assert len(offer(policy)) == 100


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_callbacks_leaves_exactly_the_tracked_keys(policy, seed):
    policy.native = _native.Adaptive(fewest_ghosts=5)
    rng, tracked = random.Random(seed), set()
    universe = chain(*range(600 if seed % 3 == 0 else 40))
    for _ in range(1000):
        start = rng.choice([0, rng.randrange(len(universe))])
        keys = universe[start : start + rng.choice([0, 1, 1, rng.randrange(len(universe))])]
        if rng.random() < 0.3:  # With gaps, repeats, and in any order.
            keys = rng.choices(universe, k=rng.randrange(8))
        present = [each for each in keys if each in tracked]
        match rng.randrange(6):
            case 0:
                assert policy.admit(keys) == len(keys)
            case 1 | 2:
                policy.on_keys_created([k for k in dict.fromkeys(keys) if k not in tracked])
                tracked.update(keys)
            case 3:
                policy.on_keys_touched(present)
            case 4:
                policy.on_keys_removed(list(dict.fromkeys(present)))
                tracked.difference_update(present)
            case 5:
                victims = offer(policy, rng.random() * (1 + seed % 2) / 2)
                assert bool(victims) == bool(tracked)
                taken = [each for each in victims if rng.random() < 0.8]
                policy.on_keys_removed(taken)
                tracked.difference_update(taken)
        assert sorted(offer(policy)) == sorted(tracked)


@pytest.mark.parametrize("ram", [0, "1MiB"])
def test_a_full_store_keeps_the_shared_head_across_a_restart(tmp_path, caplog, ram):
    for requests in (chat(70)[:45], chat(70)[45:]):
        with kvflash.open_sync(tmp_path, "16MiB", policy="adaptive", ram=ram) as store:
            for request in requests:
                start = len(store.get_prefix(request.keys))
                assert start or request.time_s == 0
                store.put(request.keys, blocks(request.keys[start:], 32 * KIB), start=start)
            store.flush()
            assert len(store) < 512
    assert "policy failed" not in caplog.text


def test_blocks_that_will_stay_get_another_lifetime_class_than_those_that_will_not():
    policy, requests = AdaptivePolicy(), chat()
    hits(policy, requests)
    prompt = chain(0, *range(10**6, 10**6 + 30))
    policy.admit(prompt)
    head, tail, unknown = policy.lifetime_classes([prompt[0], prompt[-1], key(10**7)])
    assert head > tail == unknown == 0


def test_a_full_tier_is_spared_the_blocks_that_would_go_at_once():
    requests, tier = chat(), SimulatedTier(AdaptivePolicy(), 400)
    for request in requests:
        tier.serve(request)
    assert len(tier.present) == 400
    assert tier.written_blocks < 0.7 * len({key for each in requests for key in each.keys})


def test_it_recovers_from_a_clock_that_was_ahead():
    def learned(times):
        policy = AdaptivePolicy()
        hits(policy, [Request(time_s, r.keys) for time_s, r in zip(times, chat(200), strict=True)])
        return policy.native.save()

    bursts = [10.0 * (number // 4) for number in range(2, 200)]
    assert learned([0, 365 * 86400, *bursts]) == learned([0, 100, *bursts])
    assert learned([0, 365 * 86400, *bursts]) != learned([0] * 200)
