"""A store that a child of `multiprocessing` leaves open is closed, and so flushed, at its end."""

import subprocess
import sys

import pytest

import kvflash
from tests.support import PATIENCE_S

PROGRAM = """
import atexit, concurrent.futures, multiprocessing, sys, threading, time
import kvflash

def opened(path):
    return kvflash.open_sync(path, "16MiB", shared=path.endswith("shared"))

def put(store):
    store.put_nowait([bytes([n]) * 32 for n in range(4)], [bytes(4096)] * 4)

def work(path):
    put(opened(path))

def later(job):
    def run():
        threading.main_thread().join()
        time.sleep(0.1)
        job()
    threading.Thread(target=run).start()

def work_in_thread(path):
    store = opened(path)
    later(lambda: put(store))

def open_in_thread(path):
    later(lambda: work(path))

def work_at_exit(path):
    atexit.register(put, opened(path))

def work_and_fail(path):
    work(path)
    sys.exit(3)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    for path in sys.argv[2:]:
        name = path.rpartition("/")[2]
        if name == "pool":
            pool = context.Pool(1)
            pool.apply(work, [path])
            pool.close()
            pool.join()
        elif name == "executor":
            with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
                executor.submit(work, path).result()
        else:
            child = context.Process(target=globals().get(name, work), args=[path])
            child.start()
            child.join()
"""
FORKED = ["shared", "pool", "executor", "work_in_thread", "open_in_thread", "work_and_fail"]


@pytest.mark.parametrize(
    ("method", "ways"),
    [("fork", FORKED), ("forkserver", FORKED), ("spawn", ["executor", "work_at_exit"])],
)
def test_puts_outlast_the_childs_exit(tmp_path, method, ways):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    paths = [tmp_path / way for way in ways]
    subprocess.run([sys.executable, program, method, *paths], check=True, timeout=PATIENCE_S)
    for path in paths:
        with kvflash.open_sync(path) as store:
            assert len(store) == 4, path.name
