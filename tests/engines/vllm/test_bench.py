"""`kvflash-bench serve`, on a trace in which each prompt returns after memory has lost it."""

import json
import subprocess
import sys

import pytest

from kvflash.bench.serve import clients
from kvflash.bench.serve.scenario import Scenario
from kvflash.core.errors import Error
from tests.support import KIB, keys

PROMPTS = [list(range(start, start + 100)) for start in range(0, 1500, 100)] * 2


def test_both_tiers_serve_what_memory_has_lost_and_leave_nothing_behind(tmp_path):
    trace, drive = tmp_path / "trace.jsonl", tmp_path / "drive"
    trace.write_text("\n".join(json.dumps({"timestamp": 0, "hash_ids": ids}) for ids in PROMPTS))
    drive.mkdir()
    flags = ["--bs=4k", "--gpu-rate=4MB", "--buffer=1024", "--clients=1", "--output-format=json"]
    command = [sys.executable, "-m", "kvflash.cli.bench", "serve", trace, "--directory", drive]
    results = json.loads(subprocess.check_output([*command, *flags, "--plot", tmp_path / "a.png"]))
    assert results["none"]["cached_share"] == 0
    # On a busy machine, kvflash may find that computing is sooner.
    assert all(0 < results[tier]["cached_share"] <= 0.5 for tier in ("kvflash", "fs"))
    for run in results.values():  # The GPU computes 15,625 tokens a second.
        assert 0 < run["tokens_per_s"] * (1 - run["cached_share"]) <= 16_000
    assert (tmp_path / "a.png").stat().st_size and not list(drive.iterdir())


def test_run_fails_if_a_request_is_given_the_wrong_kv(tmp_path, monkeypatch):
    monkeypatch.setattr(clients.TimedEngine, "_copy_in", lambda self, jobs: None)
    monkeypatch.setattr(clients, "freeze_gc_heap", lambda: None)
    prompts = [keys(ids[0], ids[-1]) for ids in PROMPTS]
    with pytest.raises(Error, match="the KV of another prompt"):
        clients.serve(Scenario(prompts, 4 * KIB, 1e9, clients=1), "none", tmp_path, lambda: None)
