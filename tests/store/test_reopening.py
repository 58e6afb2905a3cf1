import asyncio
import os
import signal
import stat

import pytest

import kvflash
from tests.support import KIB, MIB, block, blocks, disk_bytes, key, keys, log_file, run_python


def test_reopened_store_has_exactly_what_was_put_and_not_deleted(open_sync):
    model = {}
    for run in range(4):
        with open_sync("64MiB" if run == 0 else None) as store:
            assert len(store) == len(model)
            assert store.get(model.keys()) == list(model.values())
            fresh = {key((run, n)): block(key(n), 1 + n**3 % (40 * KIB)) for n in range(300)}
            fresh[key((run, "spans segments"))] = block(key(run), 2 * MIB + 5)
            store.put_nowait(fresh.keys(), fresh.values())
            model |= fresh
            store.delete(gone := list(model)[run::5])
            model = {k: v for k, v in model.items() if k not in gone}
            assert store.stats().capacity_bytes == 64 * MIB


@pytest.mark.parametrize("last_step", ["store.flush()", "idle(2, Path(sys.argv[1]).parent)"])
def test_blocks_and_deletions_survive_a_kill(path, ioengine, open_sync, last_step):
    run_python(
        f"""
        store = kvflash.open_sync(sys.argv[1], "64MiB", ioengine=sys.argv[2])
        store.put(keys(10), blocks(keys(10), 100_000))
        store.flush()
        store.delete(keys(5))
        store.put_nowait(keys(10, 20), blocks(keys(10, 20), 100_000))
        {last_step}
        os.kill(os.getpid(), 9)
        """,
        *(path, ioengine),
        returncode=-signal.SIGKILL,
    )
    with open_sync() as store:
        assert store.get(keys(20)) == [None] * 5 + blocks(keys(5, 20), 100_000)


def test_store_that_is_left_open_is_closed_at_exit(path, ioengine, open_sync):
    source = "kvflash.open_sync(sys.argv[1], '8MiB', ioengine=sys.argv[2]).put(keys(1), [b'a'])"
    assert run_python(source, path, ioengine).stderr == ""
    with open_sync() as store:
        assert store.get(keys(1)) == [b"a"]


def test_forked_child_is_refused_and_the_parent_is_unharmed(path, ioengine):
    done = run_python(
        """
        store = kvflash.open_sync(sys.argv[1], "16MiB", ioengine=sys.argv[2])
        store.put(keys(1), blocks(keys(1), MIB))
        (tried, tell_parent), (release, tell_child) = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            for call in (lambda: store.get(keys(1)), store.close):
                try:
                    call()
                except kvflash.Error as error:
                    print(error, flush=True)
            os.write(tell_parent, b".")
            os.read(release, 1)
            sys.exit()
        os.read(tried, 1)
        assert store.get(keys(1)) == blocks(keys(1), MIB)
        store.close()
        kvflash.open_sync(sys.argv[1]).close()  # The child does not hold the lock.
        os.write(tell_child, b".")
        assert os.waitpid(child, 0)[1] == 0
        """,
        *(path, ioengine),
    )
    assert done.stdout.count("fork") == 2


@pytest.mark.parametrize("capacity", [MIB, 5_000_000, 100 * MIB])
def test_store_is_one_private_file_within_its_capacity(path, open_sync, capacity):
    largest = block(key(0), capacity // 8)
    for run in range(3):
        with open_sync(capacity) as store:
            for number in range(8):
                assert store.put([key((run, number))], [largest]) == [kvflash.PutStatus.STORED]
                assert store.get([key((run, number))]) == [largest]
        assert 0.9 * capacity < disk_bytes(path) <= capacity
    assert list(path.iterdir()) == [log_file(path)]
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, log_file(path))] == [0o700, 0o600]


def test_interrupted_format_is_started_over(path, open_sync):
    path.mkdir()
    (path / "kvflash.log.new").write_bytes(b"half" * 10_000)
    with open_sync("8MiB") as store:
        assert len(store) == 0
    assert list(path.iterdir()) == [log_file(path)]


async def test_cancelled_open_leaves_the_store_free(open_store):
    await (await open_store("16MiB")).close()
    opening = asyncio.create_task(open_store())
    await asyncio.sleep(0)
    opening.cancel()
    await asyncio.wait([opening])
    async with open_store() as store:
        assert len(store) == 0


def test_file_that_was_cut_short_keeps_the_rest_and_gets_its_space_back(path, open_sync, caplog):
    with open_sync("8MiB") as store:
        store.put(keys(40), blocks(keys(40), 100 * KIB))
    size = log_file(path).stat().st_size
    os.truncate(log_file(path), 2 * MIB)
    with open_sync() as store:
        assert "cut short" in caplog.text
        assert store.get(keys(15)) == blocks(keys(15), 100 * KIB)
        assert store.get(keys(25, 40)) == [None] * 15
    assert log_file(path).stat().st_size == size
