from dataclasses import asdict, replace

import pytest

from kvflash.sizing.costs import Setup, evaluate
from kvflash.sizing.curve import Point

# 5,000 tokens, or 500 MB of KV, a second. A token takes 100 us to compute and 20 us to read.
SETUP = Setup(
    kv_bytes_per_token=100_000,
    requests_per_s=1,
    prompt_tokens=5000,
    prefill_tokens_per_s=10_000,
    read_bytes_per_s=5e9,
    write_bytes_per_s=2e9,
    dwpd=1,
    drive_price_per_tb=100,
    gpu_price_per_hour=2,
)
POINT = Point(hit_ratio=0.6, write_ratio=0.4, retention_s=60)
TB = 10**12


def test_break_even():
    assert SETUP.break_even_read_bytes_per_s == 1e9
    assert SETUP.break_even_prefill_tokens_per_s == 50_000
    assert evaluate(replace(SETUP, read_bytes_per_s=1e9), TB, POINT).ttft_reduction == 0
    assert evaluate(replace(SETUP, read_bytes_per_s=5e8), TB, POINT).ttft_reduction == -0.6


def test_every_figure_by_hand():
    assert asdict(evaluate(SETUP, 10 * TB, POINT)) == pytest.approx(
        {
            "capacity_bytes": 10 * TB,
            "hit_ratio": 0.6,
            "retention_s": 60,
            "extrapolated": False,
            "ttft_s": 0.26,  # 2,000 x 100 us + 3,000 x 20 us
            "ttft_reduction": 0.48,  # from 0.5 s
            "drive_load": 0.188,  # (300 + 40) / 5,000 + 240 / 2,000 MB/s
            "written_bytes_per_day": 20.736e12,  # 240 MB/s
            "drive_life_years": 2.41127,  # 18,250 TB last 880.1 days
            "drive_cost_per_day": 1.13622,  # 1,000 over those days
            "gpu_saving_per_day": 14.4,  # 0.3 GPUs x 24 x 2
            "worth_it": True,
        },
        rel=1e-5,
    )


def test_drive_that_outlives_its_warranty_is_paid_off_within_it():
    assert evaluate(SETUP, 73 * TB, POINT).drive_cost_per_day == pytest.approx(4)


def test_flash_gets_no_credit_for_hits_in_memory():
    outcome = evaluate(SETUP, TB, POINT, ram_hit_ratio=0.5)
    # 2,000 x 100 us + 500 x 20 us, from 0.25 s.
    assert (outcome.ttft_s, outcome.ttft_reduction) == pytest.approx((0.21, 0.16))
    assert not outcome.worth_it
    assert evaluate(SETUP, TB, POINT, ram_hit_ratio=0.7).gpu_saving_per_day == 0


@pytest.mark.parametrize(("hit_ratio", "worth_it"), [(0.31, False), (0.3125, True)])
def test_worth_it_from_a_quarter(hit_ratio, worth_it):
    assert evaluate(SETUP, TB, Point(hit_ratio, 1 - hit_ratio, 1)).worth_it is worth_it


def test_overloaded_drive_is_not_worth_it():
    outcome = evaluate(replace(SETUP, requests_per_s=10), TB, POINT)
    assert (outcome.drive_load, outcome.worth_it) == (pytest.approx(1.88), False)
