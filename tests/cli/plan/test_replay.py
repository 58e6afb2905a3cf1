import gzip
import json
import subprocess
import sys

import pytest

from kvflash.cli.main import main
from tests.support import eventually

TEXT = "".join(json.dumps({"hash_ids": ids}) + "\n" for ids in ([1, 2], [3, 4], [1, 2], [3, 4]))


@pytest.fixture
def replay(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.jsonl").write_text(TEXT)

    def replay(line):
        try:
            status = main(["replay", *line.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return replay


def test_json_has_a_line_for_each_policy_and_capacity(replay):
    status, out, err = replay("trace.jsonl --policy lru,optimal --blocks 2,4 --json")
    assert (status, err) == (0, "")
    assert [json.loads(line) for line in out.splitlines()] == [
        {"policy": "lru", "capacity_blocks": 2, "hit_ratio": 0.0},
        {"policy": "lru", "capacity_blocks": 4, "hit_ratio": 0.5},
        {"policy": "optimal", "capacity_blocks": 2, "hit_ratio": 0.25},
        {"policy": "optimal", "capacity_blocks": 4, "hit_ratio": 0.5},
    ]


def test_table_is_the_default(replay):
    _, out, _ = replay("trace.jsonl --blocks 3")
    assert out.split() == ["policy", "blocks", "hit", "ratio", "lru", "3", "0.2500"]


def test_store_adds_write_amplification_also_to_the_plot(replay, tmp_path):
    _, out, _ = replay("trace.jsonl --blocks 64 --store kv --json --plot out.svg")
    row = json.loads(out)
    assert row["hit_ratio"] == 0.5
    assert row["write_amplification"] >= 1
    assert "write amplification" in (tmp_path / "out.svg").read_text()
    assert not (tmp_path / "kv").exists()


def test_trace_may_come_gzipped_through_a_pipe():
    command = [sys.executable, "-m", "kvflash", "replay", "-", "--blocks", "4", "--json"]
    done = subprocess.run(command, input=gzip.compress(TEXT.encode()), capture_output=True)
    assert json.loads(done.stdout)["hit_ratio"] == 0.5


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.jsonl --blocks 4", "absent.jsonl: No such file"),
        ("trace.jsonl --blocks 4,0", "above zero, not '0'"),
        ("trace.jsonl --blocks 4 --policy lru,mru", "optimal, not 'mru'"),
        ("trace.jsonl --blocks 4 --store kv", "at least 16"),
        ("trace.jsonl --blocks 64 --store trace.jsonl", "is not a directory"),
        ("trace.jsonl --blocks 4 --plot out.txt", "end it in .png"),
        ("trace.jsonl --blocks 4 --plot absent/out.png", "no directory absent"),
    ],
)
def test_bad_input_is_one_line_before_any_result(replay, line, cause):
    status, out, err = replay(line)
    assert status != 0
    assert out == ""
    assert cause in err
    assert err.count("\n") == 1


def test_plot_without_matplotlib_names_the_extra(replay, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    status, _, err = replay("trace.jsonl --blocks 4 --plot out.png")
    assert status == 1
    assert ".[plot]" in err


def test_terminated_replay_removes_its_store(tmp_path):
    trace, store = tmp_path / "long.jsonl", tmp_path / "kv"
    trace.write_text("".join(f'{{"hash_ids": [{number}]}}\n' for number in range(30_000)))
    command = [sys.executable, "-m", "kvflash", "replay", trace, "--blocks", "64", "--store", store]
    with subprocess.Popen(command) as process:
        eventually(lambda: list(store.glob("*/kvflash.log")))
        process.terminate()
    assert process.returncode == 143
    assert not store.exists()
