"""Real `kill -9`, on real files. `pytest tests/crash --long` does 200 rounds under compaction."""

import multiprocessing
import pickle
import random
import shutil
import signal
import time

import pytest

import kvflash
from tests.crash import workload
from tests.crash.victim import CAPACITY_BYTES, work_until_killed

_ROUNDS_PER_STORE = 10


def kill(seed, ledger_file, paths, phase):
    processes = multiprocessing.get_context("forkserver")  # So that imports are paid for once.
    processes.set_forkserver_preload(["kvflash", "numpy.random", "pytest", "tests.crash.victim"])
    news, pipe = processes.Pipe(duplex=False)
    victim = processes.Process(target=work_until_killed, args=(seed, ledger_file, paths, pipe))
    with pipe:
        victim.start()
    try:
        while news.recv() != phase:
            pass
        time.sleep(random.Random(seed).uniform(0, 0.015 if phase == "opening" else 0.06))
    finally:
        victim.kill()
        victim.join()
        news.close()
    assert victim.exitcode == -signal.SIGKILL


def check(ledger_file, paths, scratch):
    """On a copy, so that the next victim has to recover the store itself."""
    workload.check_fsck(paths)
    copies = [shutil.copytree(path, scratch / path.name) for path in paths]
    with kvflash.open_sync(copies, CAPACITY_BYTES) as store:
        ledger = pickle.loads(ledger_file.read_bytes())
        missing = workload.check_blocks(store, ledger)
        assert not missing, f"flushed blocks are lost: {missing}"
        assert not store.stats().corrupt_blocks, "a listed block fails its checksum"
        workload.check_files(store, copies)
        workload.check_room(store, len(copies))
    shutil.rmtree(scratch)
    return len(ledger.flushed), len(ledger.deleted)


@pytest.mark.timeout(3600)
def test_kill_breaks_no_promise(tmp_path, long, request):
    first, counts = request.config.getoption("--crash-seed"), []
    for seed in range(first, first + (200 if long else 3)):
        era = seed // _ROUNDS_PER_STORE
        root = tmp_path / str(era)
        shutil.rmtree(tmp_path / str(era - 1), ignore_errors=True)
        root.mkdir(exist_ok=True)
        paths = [root / name for name in ("ab" if era % 3 == 2 else "a")]
        try:
            kill(seed, root / "ledger", paths, "compacting")
            if seed % 5 == 1:
                kill(seed, root / "ledger", paths, "opening")
            counts.append(check(root / "ledger", paths, root / "copy"))
        except Exception as error:
            error.add_note(f"seed {seed}; to run it again: --crash-seed {era * _ROUNDS_PER_STORE}")
            raise
    flushed, deleted = map(sum, zip(*counts, strict=True))
    print(f"{len(counts)} kills; checked {flushed} flushed blocks and {deleted} deletions")
    assert flushed and deleted
