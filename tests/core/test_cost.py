"""The time that a unit of work takes, from samples that may overlap."""

import pytest

from kvflash.core.cost import Cost


def test_cost_is_unknown_until_work_has_ended():
    assert Cost().unit_s is None


def test_work_that_overlaps_is_not_charged_twice_and_a_pause_not_at_all():
    cost = Cost()
    for began_ms, ended_ms in [(0, 1), (0, 2), (0, 3), (500, 501)]:
        cost.add(began_ms / 1000, ended_ms / 1000, 10)
    assert cost.unit_s == pytest.approx(0.0001)


def test_busy_share_is_that_of_the_last_seconds():
    cost = Cost()
    for tenth in range(300):
        cost.add(tenth / 10, tenth / 10 + 0.03, 1)
    assert cost.busy_share(30) == pytest.approx(0.3, abs=0.02)
    assert cost.busy_share(45) < 0.001


def test_cost_follows_a_change_of_speed_within_seconds():
    cost = Cost()
    for second in range(1000):
        cost.add(second, second + 1, 1000)
    for second in range(1000, 1020):
        cost.add(second, second + 1, 100)
    assert cost.unit_s == pytest.approx(0.01, rel=0.01)
