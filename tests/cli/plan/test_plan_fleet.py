import json
import sys

import pytest

from kvflash.cli.main import main
from tests.cli.plan.test_plan import write_trace

# 5,000 new tokens a second, of 100 kB, and as many that hit.
TRAFFIC = "--kv-bytes=100kB", "--prompt-tokens=10000", "--capacity=20TB"


def test_shared_and_private_stores_stand_side_by_side(plan):
    result = plan(*TRAFFIC, "--replicas=8", "--hosts=2", "--json")
    hits = {each["layout"]: each["capacities"][0]["hit_ratio"] for each in result["layouts"]}
    assert hits == pytest.approx({"cluster": 1 / 2, "shared": 1 / 3, "private": 1 / 9})
    assert result["capacities"][0]["hit_ratio"] == hits["cluster"]
    text = plan(*TRAFFIC, "--replicas=8")
    assert "shared 0.500" in text and "private 0.111" in text


def test_sticky_routing_needs_no_sharing(plan):
    result = plan(*TRAFFIC, "--replicas=8", "--routing=sticky", "--json")
    assert [each["capacities"][0]["hit_ratio"] for each in result["layouts"]] == [0.5, 0.5]
    assert result["verdict"]["layout"] == "private"


def test_each_replica_has_its_own_ram(plan, tmp_path):
    common = "--kv-bytes=1000", write_trace(tmp_path), "--ram=1024kB", "--json"
    assert plan(*common)["baseline_hit_ratio"] == 0
    assert plan(*common, "--replicas=2", "--routing=round-robin")["baseline_hit_ratio"] == 0.5


@pytest.mark.parametrize(
    ("options", "drives", "limit"),
    [
        ("--drive-size=4TB --dwpd=10", 5, "space"),
        ("--drive-size=8TB --dwpd=10 --replicas=2 --hosts=2", 4, "space"),
        ("--drive-size=10TB --dwpd=0.9", 6, "wear"),
        ("--drive-size=10TB --dwpd=10 --drive-write-bandwidth=200MB/s", 4, "bandwidth"),
        # The load would fit two of them, but the target takes reads of 2 GB/s.
        ("--drive-size=20TB --dwpd=10 --drive-read-bandwidth=900MB/s", 3, "bandwidth"),
    ],
)
def test_verdict_counts_drives_and_names_what_sets_the_number(plan, options, drives, limit):
    verdict = plan(*TRAFFIC, *options.split(), "--json")["verdict"]
    assert (verdict["drives"], verdict["limited_by"]) == (drives, limit)
    assert verdict["drive_life_years"] >= 5 and verdict["drive_load"] <= 0.8
    assert verdict["meets_target"] and verdict["ttft_reduction"] >= 0.25
    text = plan(*TRAFFIC, *options.split())
    assert f"Buy {drives} drives" in text and f"{limit.capitalize()} sets that number" in text


@pytest.mark.parametrize("option", ["--reuse=0.5", "--reuse=0.1", "--prefill-speed=100000"])
def test_no_verdict_hides_an_overload(plan, option):
    options = *TRAFFIC, "--rate=20", option
    load = plan(*options, "--json")["capacities"][0]["drive_load"]
    assert load > 4 and f"{load:.0%} of their bandwidth" in plan(*options)


def test_idle_days_do_not_hide_a_busy_hour(plan, tmp_path):
    # 100 requests of 36 GB in one hour, which is 1 GB/s, and one more a week later.
    stamps_ms = [*range(0, 3_000_000, 30_000), 7 * 86_400_000]
    lines = [json.dumps({"timestamp": ms, "hash_ids": [ms]}) for ms in stamps_ms]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    options = f"--trace={tmp_path}/t.jsonl --time-unit=ms --kv-bytes=36MB --block-tokens=1000"
    options += " --write-bandwidth=250MB/s --capacity=1TB"
    result = plan(*options.split(), "--json")
    assert result["capacities"][0]["drive_load"] < 0.03
    assert result["verdict"]["drives_for"]["bandwidth"] == 5
    assert "400% of their bandwidth in the busiest hour" in plan(*options.split())


def test_verdict_tells_of_overloaded_replicas(plan):
    assert "prefill takes 200% of the time of 2 replicas" in plan(
        *TRAFFIC[:2], "--capacity=1PB", "--rate=8", "--replicas=2"
    )


def test_drives_that_cost_more_than_they_save_are_not_advised(plan):
    text = plan(*TRAFFIC, "--gpu-price=0.1")
    assert "does not pay" in text and "Buy" not in text and "is worth it" not in text


def test_more_drives_are_advised_if_only_they_pay(plan):
    options = *TRAFFIC[:2], "--reuse=0.9", "--reuse-gap=4h", "--capacity=6TB,30TB"
    options += "--drive-size=15TB", "--dwpd=10", "--gpu-price=0.145"
    small, large = plan(*options, "--json")["layouts"][0]["capacities"]
    assert small["purchase"]["ttft_reduction"] > 0.25
    assert small["purchase"]["drives"] < large["purchase"]["drives"]
    assert small["gpu_saving_per_day"] < small["purchase"]["drive_cost_per_day"]
    assert "Buy 2 drives" in plan(*options)


def test_refusal_says_if_faster_reads_or_more_capacity_would_help(plan):
    options = *TRAFFIC[:2], "--capacity=20TB,40TB"
    text = plan(*options, "--read-bandwidth=1.5GB/s")
    assert "not worth it" in text and "--read-bandwidth above 2 GB/s" in text
    assert "larger --capacity" not in text
    assert "Buy" in plan(*options, "--read-bandwidth=2.01GB/s")
    text = plan(*options, "--rate=1000")
    assert "larger --capacity" in text and "Slow reads" not in text


def test_suggested_write_budget_fits_the_drives_and_shows_its_cost(plan):
    options = *TRAFFIC, "--drive-size=10TB", "--dwpd=2"
    assert "with 2 drives, pass --write-budget 40TB." in plan(*options)
    result = plan(*options, "--write-budget=40TB", "--json")
    (row,) = result["layouts"][0]["capacities"]
    assert row["written_bytes_per_day"] == pytest.approx(40e12)
    assert row["hit_ratio"] < row["hit_ratio_without_budget"] == 0.5
    assert result["verdict"]["drives"] == 2
    lost = 1 - row["hit_ratio"] / 0.5
    assert f"costs {lost:.0%} of the hits" in plan(*options, "--write-budget=40TB")
    assert "costs no hits" in plan(*options, "--write-budget=1PB")


def test_budget_that_admits_nothing_gives_plain_json_and_a_plot(plan, tmp_path):
    options = "--kv-bytes=1000", write_trace(tmp_path), "--write-budget=1kB", "--replicas=2"
    result = plan(*options, "--json", f"--plot={tmp_path}/plan.svg")
    json.dumps(result, allow_nan=False)
    assert result["verdict"]["drive_life_years"] is None
    assert "costs 100% of the hits" in plan(*options[:3])
    drawn = (tmp_path / "plan.svg").read_text()
    for label in "hit ratio", "time to first token", "life of drives", "2 private stores":
        assert label in drawn


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--replicas=0", "from 1 to 100000"),
        ("--replicas=1000000000000", "from 1 to 100000"),
        ("--replicas=2 --hosts=3", "more hosts (3) than replicas (2)"),
        ("--routing=nearest", "one of random, round-robin, sticky"),
        ("--drive-size=960", "such as 3.84TB"),
        ("--write-budget=0", "above zero"),
        ("--plot=plan.txt", "end it in .png"),
    ],
)
def test_bad_fleet_is_one_line(capsys, arguments, cause):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["plan", "--kv-bytes=1", *arguments.split()]))
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert stop.value.code and not out and cause in line
