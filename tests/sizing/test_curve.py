import math
import random

import pytest

from kvflash.sizing.curve import Point, assumed_point, traced_points
from kvflash.sizing.replay import simulate
from kvflash.sizing.traces.trace import Request, key_of


def test_small_trace_by_hand():
    # The stack, top first, after each request: ab, cab, abdc.
    none, two, eight = traced_points(["ab", "c", "abd"], [0, 10, 30], [0, 2, 8])
    assert none == Point(0, 1, 0)
    # Only a hits. The second block is 10 s old after request 2, and new after request 3.
    assert two == Point(1 / 6, 5 / 6, 5)
    # 4 blocks came in 30 s, so 8 would take 60.
    assert eight == Point(2 / 6, 4 / 6, 60, extrapolated=True)


@pytest.mark.parametrize("ids_are_prefixes", [True, False])
def test_one_pass_equals_a_replay_at_each_capacity(ids_are_prefixes):
    rng, chains = random.Random(3), [[]]
    for number in range(600):
        earlier = rng.choice(chains[-60:])
        ids = [
            f"{number}.{n}" if ids_are_prefixes else rng.randrange(500)
            for n in range(rng.randrange(20))
        ]
        chains.append(earlier[: rng.randrange(40)] + list(map(key_of, ids)))
    requests = [Request(time_s, chain) for time_s, chain in enumerate(chains)]
    capacities = [1, 7, 100, 400, 10_000]
    points = traced_points(chains, range(len(chains)), capacities)
    for capacity, point in zip(capacities, points, strict=True):
        replayed = simulate(requests, "lru", capacity)
        assert point.hit_ratio == replayed.hit_ratio
        if ids_are_prefixes:
            assert point.write_ratio == replayed.written_blocks / replayed.total_blocks


def test_assumed_traffic_by_hand():
    # In one mean gap, 1 - 1/e of the returning half has come back.
    hits = 0.5 * (1 - 1 / math.e)
    point = assumed_point(10 * (50 + 100 * hits), tokens_per_s=10, reuse=0.5, gap_s=100)
    assert (point.retention_s, point.hit_ratio, point.write_ratio) == pytest.approx(
        (100, 0.31606, 0.68394), rel=1e-5
    )


def test_assumed_traffic_at_its_limits():
    assert assumed_point(0, 10, 0.5, 100) == Point(0, 1, 0)
    assert assumed_point(1000, 10, 0, 100).retention_s == pytest.approx(100)
    assert assumed_point(1e12, 10, 0.5, 100).hit_ratio == 0.5
