import json
import shutil
import signal
import subprocess
import sys

import pytest

import kvflash
from kvflash.bench.baselines import liburing_runs
from kvflash.bench.store import StoreTarget
from kvflash.cli import bench
from tests.support import MIB, corrupt_block, eventually, keys, log_file


@pytest.fixture
def run(tmp_path, capsys):
    def run(options, status=0, directory=tmp_path):
        arguments = [f"--directory={directory}", "--output-format=json", *options.split()]
        assert bench.main(arguments) == status
        output = capsys.readouterr()
        return json.loads(output.out or "null"), output.err

    return run


@pytest.mark.parametrize(
    ("rw", "read_mib"),
    [("write", 0), ("read", 16), ("randread", 16), ("randrw --rwmixread=75", 12)],
)
def test_every_byte_is_counted_once_and_nothing_is_left(run, tmp_path, ioengine, rw, read_mib):
    report, _ = run(f"--rw={rw} --bs=64k --size=8MB --iodepth=8 --numjobs=2 --ioengine={ioengine}")
    (job,) = report["jobs"]
    assert (job["read"]["io_bytes"], job["write"]["io_bytes"]) == (
        read_mib * MIB,
        (16 - read_mib) * MIB,
    )
    assert (job["error"], job["job options"]["ioengine"]) == (0, ioengine)
    side = job["read" if read_mib else "write"]
    assert side["bw_bytes"] == pytest.approx(side["iops"] * 65536, abs=1)
    assert 0 < side["clat_ns"]["percentile"]["50.000000"] <= side["clat_ns"]["max"]
    assert not list(tmp_path.iterdir())


def test_compress_stores_blocks_that_compress(run, monkeypatch):
    drop_caches, ratios = StoreTarget.drop_caches, []

    async def note_ratio(self):
        await drop_caches(self)
        ratios.append(self.store.stats().compression_ratio)

    monkeypatch.setattr(StoreTarget, "drop_caches", note_ratio)
    (job,) = run("--size=4m --iodepth=4 --compress")[0]["jobs"]
    assert (job["error"], job["read"]["io_bytes"]) == (0, 4 * MIB)
    assert min(ratios) > 1.3


def test_block_that_misses_is_an_error_and_no_bandwidth(run, monkeypatch):
    write, drop_caches = StoreTarget.write, StoreTarget.drop_caches
    first = []

    async def remember(self, numbers, buffers):
        first.append(bytes(buffers[0]))
        return await write(self, numbers, buffers)

    async def damage(self):
        corrupt_block(self.paths[0], first[0], at=1000)
        await drop_caches(self)

    monkeypatch.setattr(StoreTarget, "write", remember)
    monkeypatch.setattr(StoreTarget, "drop_caches", damage)
    report, errors = run("--size=8m", status=1)
    assert (report["jobs"][0]["total_err"], report["jobs"][0]["read"]["io_bytes"]) == (1, 7 * MIB)
    assert "do not count" in errors


def test_runtime_ends_a_time_based_job_after_more_than_one_pass(run):
    report, _ = run("--rw=randread --bs=5000 --size=5000 --runtime=0.3 --time_based")
    assert report["jobs"][0]["read"]["total_ios"] > 1


def test_mixed_job_that_goes_on_never_evicts_what_it_reads(run):
    report, _ = run("--rw=randrw --rwmixread=5 --size=24m --iodepth=4 --runtime=0.5 --time_based")
    assert report["jobs"][0]["total_err"] == 0 < report["jobs"][0]["read"]["total_ios"]


def test_read_that_claims_a_hit_but_moves_nothing_is_an_error(run, monkeypatch):
    read, calls = StoreTarget.read, []

    async def only_once(self, numbers, buffers):
        calls.append(numbers)
        return await read(self, numbers, buffers) if len(calls) == 1 else [True]

    monkeypatch.setattr(StoreTarget, "read", only_once)
    report, _ = run("--size=1m --iodepth=1 --runtime=0.1 --time_based", status=1)
    assert report["jobs"][0]["read"]["total_ios"] == 1


def test_writes_that_cannot_be_flushed_give_no_figure(run, monkeypatch):
    async def fail(self):
        raise kvflash.DriveError("the drive failed")

    monkeypatch.setattr(StoreTarget, "flush", fail)
    assert run("--rw=write --size=2m", status=1) == (None, "kvflash-bench: the drive failed\n")


def test_several_directories_and_an_existing_store_are_left_as_they_were(run, tmp_path, path):
    with kvflash.open_sync(path, "8MiB") as store:
        store.put(keys(1), [b"a"])
    before = log_file(path).read_bytes()
    run("--rw=write --size=16m", directory=f"{tmp_path}:{path}")
    assert set(tmp_path.rglob("*")) == {path, log_file(path)}
    assert log_file(path).read_bytes() == before


@pytest.mark.skipif(not shutil.which("fio"), reason="fio is not installed")
@pytest.mark.parametrize(
    ("rw", "more"), [("write", {"fio-1m"}), ("randread", {"serial", "fio-serial"})]
)
def test_compare_gives_the_ratio_to_each_baseline(run, tmp_path, ioengine, rw, more):
    if ioengine == "threads":
        pytest.skip("the baselines are the same")
    report, _ = run(f"--rw={rw} --bs=256k --size=4m --compare --rounds=1")
    ours = report["jobs"][0][rw.removeprefix("rand")]["bw_bytes"]
    more = more | ({"liburing"} if liburing_runs() else set())
    assert {row["name"] for row in report["baselines"]} == {"fio", "aiofiles", *more}
    for row in report["baselines"]:
        assert row["ratio"] == pytest.approx(ours / row["bw_bytes"], rel=1e-3)
    assert not list(tmp_path.iterdir())


def test_missing_baseline_is_named_and_the_rest_go_on(run, monkeypatch):
    monkeypatch.setenv("PATH", "")
    report, errors = run("--size=2m --compare --rounds=1")
    assert "no fio baseline" in errors
    assert "serial" in [row["name"] for row in report["baselines"]]


def test_baseline_that_would_kill_the_process_is_left_out(run, tmp_path, monkeypatch):
    (tmp_path / "liburing.py").write_text("import os; os.kill(os.getpid(), 4)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "no liburing baseline: its wheel crashes" in run("--size=2m --compare --rounds=1")[1]


def test_plot_is_drawn(run, tmp_path):
    run(f"--size=1m --bs=64k --plot={tmp_path}/plot.svg")
    assert "block size" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    "options",
    [
        "--bs=0",
        "--bs=1g",
        "--size=1k",
        "--size=x",
        "--iodepth=0",
        "--rwmixread=101",
        "--rw=trim",
        "--time_based",
        "--runtime=0",
        "--compare --bs=5000",
        "--bs=256m --iodepth=999",
    ],
)
def test_bad_usage_is_one_line(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench.main(options.split())
    assert capsys.readouterr().err.count("\n") == 1


def test_missing_directory_or_too_little_space_is_one_line(run, tmp_path):
    assert "not a directory" in run("--size=1m", status=1, directory=tmp_path / "no")[1]
    assert "free" in run("--size=900t", status=1)[1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_cleans_up_when_it_is_stopped(tmp_path, number):
    options = f"--directory={tmp_path} --rw=write --size=16m --time_based --runtime=60"
    command = [sys.executable, "-m", "kvflash.cli.bench", *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: list(tmp_path.glob("*/kvflash.log")))
        process.send_signal(number)
        assert process.communicate()[1] == "kvflash-bench: interrupted\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "cause"), [("file:///kv", "URL"), ("$NVME/kv", "variable")])
def test_directory_as_other_tiers_take_it_is_explained(run, text, cause):
    assert cause in run("--size=1m", status=1, directory=text)[1]


def test_children_do_not_import_from_the_working_directory(tmp_path):
    for module in ("liburing", "multiprocessing"):
        (tmp_path / f"{module}.py").write_text("open('imported', 'w')")
    source = (
        "from kvflash.bench import baselines, isolation; baselines.liburing_runs(); "
        "assert isolation.in_new_process(callable, print)"
    )
    done = subprocess.run([sys.executable, "-P", "-c", source], cwd=tmp_path, timeout=60)
    assert (done.returncode, (tmp_path / "imported").exists()) == (0, False)
