"""What every built-in policy promises its tier."""

import pickle
import random

import pytest

import kvflash
from kvflash.policy import EvictionDestination
from kvflash.policy.names import POLICIES
from kvflash.sizing.replay import SimulatedTier
from kvflash.sizing.traces.trace import Request
from tests.support import KIB, blocks, key, keys

each_policy = pytest.mark.parametrize("name", POLICIES)


class Tier:
    capacity_bytes = 1 << 30

    def __init__(self, size=4096):
        self.now = lambda: 0.0
        self.size = lambda key: size


def attached(name, tier=None):
    policy = POLICIES[name]()
    policy.attach(tier or Tier())
    policy.register_eviction_destination(EvictionDestination.FLASH)
    return policy


def offered(policy, ratio):
    actions = policy.get_eviction_actions(ratio)
    assert all(action.destination is EvictionDestination.FLASH for action in actions)
    return [key for action in actions for key in action.keys]


def drain(policy):
    gone = []
    while victims := offered(policy, 0.3):
        policy.on_keys_removed(victims)
        gone += victims
    return gone


@each_policy
def test_empty_policy_offers_nothing(name):
    assert offered(attached(name), 1) == []


@each_policy
@pytest.mark.parametrize("size", [0, 4096])
def test_offers_stay_tracked_until_they_are_removed(name, size):
    policy = attached(name, Tier(size))
    policy.on_keys_created(keys(20))
    policy.on_keys_touched(keys(20))
    assert offered(policy, 0)
    assert offered(policy, 0.5)
    assert sorted(drain(policy)) == sorted(keys(20))


@each_policy
@pytest.mark.parametrize("seed", range(3))
def test_only_tracked_keys_are_offered_and_none_is_lost(name, seed):
    rng, policy, tracked = random.Random(seed), attached(name), set()
    for _ in range(400):
        first = 10 * rng.randrange(12)
        chain, step = keys(first, first + rng.randint(1, 10)), rng.random()
        if step < 0.4:
            chain = chain[: policy.admit(chain)]
            if new := [each for each in chain if each not in tracked]:
                tracked.update(new)
                policy.on_keys_created(new)
        present = [each for each in chain if each in tracked]
        if step < 0.7 and present:
            policy.on_keys_touched(present)
        elif step >= 0.7:
            victims = present if step < 0.8 else offered(policy, rng.random() / 2)
            assert len(set(victims)) == len(victims)
            assert tracked.issuperset(victims)
            taken = [each for each in victims if rng.random() < 0.7]
            tracked.difference_update(taken)
            policy.on_keys_removed(taken)
    assert sorted(drain(policy)) == sorted(tracked)


@pytest.mark.parametrize("name", [name for name in POLICIES if name != "random"])
def test_chain_loses_its_tail_before_its_head(name):
    policy, chain = attached(name), keys(8)
    policy.admit(chain)
    policy.on_keys_created(chain)
    policy.on_keys_touched(chain)
    assert drain(policy) == chain[::-1]


@pytest.mark.parametrize("name", ["fifo", "lfu", "random", "size", "lru-k", "arc"])
def test_memory_does_not_grow_with_the_keys_that_have_passed(name):
    tier = SimulatedTier(POLICIES[name](), 50)
    sizes = []
    for number in range(4000):
        request = Request(number, [key(number), key(-number - 1)])
        for _ in range(1 + number % 2):
            tier.serve(request)
        if number in (999, 3999):
            state = {k: v for k, v in vars(tier._policy).items() if k not in ("tier", "_ticks")}
            sizes.append(len(pickle.dumps(state)))
    assert sizes[1] < 1.2 * sizes[0]


@each_policy
@pytest.mark.parametrize("ram", [0, "512KiB"])
def test_store_keeps_serving_right_bytes_when_full(name, ram, path, caplog):
    chains = [keys(first, first + 4) for first in range(0, 200, 4)]
    with kvflash.open_sync(path, "4MiB", policy=name, ram=ram) as store:
        for chain in chains:
            store.put(chain, blocks(chain, 32 * KIB))
            store.get_prefix(chains[0])
        store.flush()
        kept = [each for each in keys(200) if each in store]
        assert 60 <= len(kept) <= 128 + 16
        assert [bytes(view) for view in store.get(kept)] == blocks(kept, 32 * KIB)
        if name not in ("fifo", "random"):
            assert store.match(chains[0]) == 4
    assert "policy failed" not in caplog.text
