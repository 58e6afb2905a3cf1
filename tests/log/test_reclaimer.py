import random

import pytest

import kvflash
from kvflash.log.layout import Geometry
from kvflash.log.reclaimer import Headroom
from kvflash.policy.lru import LruPolicy
from tests.support import KIB, key

GIB = 1 << 30


@pytest.mark.parametrize("gib", [2, 4, 32])
def test_large_store_has_three_percent_free_ahead_of_need(gib):
    geometry = Geometry.plan(gib * GIB)
    headroom = Headroom.plan(geometry)
    assert 0.03 <= headroom.ahead / geometry.segment_count < 0.04
    assert headroom.keep_bytes > 0.88 * gib * GIB


def copy_rate(path, policy):
    rng = random.Random(0)
    with kvflash.open_sync(path, "16MiB", policy=policy, staging="512KiB") as store:
        for _ in range(5000):
            store.put([key(rng.randrange(2500))], [bytes(16 * KIB)])
        store.flush()
        return store.stats().moved_bytes / store.stats().written_bytes


def test_much_copying_is_traded_for_cold_blocks(tmp_path, monkeypatch):
    traded = copy_rate(tmp_path / "traded", "lru")
    monkeypatch.setattr("kvflash.log.reclaimer._MAX_SLACK_SHARE", 0)
    assert traded < 0.9 * copy_rate(tmp_path / "kept", "lru")


def test_policy_that_predicts_lifetimes_copies_little_even_if_it_is_wrong(tmp_path):
    class Predicting(LruPolicy):
        def lifetime_classes(self, keys):
            return [0] * len(keys)

    assert 0 < copy_rate(tmp_path, Predicting) < 0.3
