"""What labels, names, quotas and kept blocks leave on the drives."""

import asyncio
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash import _native
from kvflash.cli import fsck
from kvflash.core.buffers import borrow
from kvflash.io.waiting import wait_for
from kvflash.log.eraser import Eraser
from kvflash.volume.placement import Placement
from tests.support import (
    KIB,
    MIB,
    Clock,
    block,
    blocks,
    disk_bytes,
    eventually,
    fill,
    key,
    keys,
    log_file,
    readable,
    unplugged,
)

SIZE = 64 * KIB
ACME, ZEN = {"tenant": "acme"}, {"tenant": "zen"}


def put(store, numbers, labels, size=SIZE):
    for number in numbers:
        assert (
            store.put([key(number)], [block(key(number), size)], labels=labels)[0].value == "stored"
        )


def names(store):
    events = store.watch()
    return {each.key: each.name for each in itertools.chain.from_iterable(iter(events.take, []))}


def traces(paths, numbers, size=SIZE):
    """The blocks of which the files still hold any page, or the key."""
    raw = b"".join(log_file(path).read_bytes() for path in paths)
    starts = {raw[at : at + 16] for at in range(0, len(raw), 4096)}

    def is_there(number):
        data = block(key(number), size)
        return any(data[at : at + 16] in starts for at in range(0, size, 4096))

    return [number for number in numbers if is_there(number) or key(number) in raw]


@pytest.fixture
def let_erasure_try(monkeypatch):
    """Waits until a purge has ended, or has taken more steps than a small store needs."""
    steps, step = [], Eraser.step
    monkeypatch.setattr(Eraser, "step", lambda eraser: steps.append(step(eraser)))
    return lambda purge: eventually(lambda: purge.done() or len(steps) > 20)


@pytest.fixture
def pair(tmp_path):
    return [tmp_path / "a", tmp_path / "b"]


@pytest.mark.parametrize(
    "options", [{}, {"ram": "256KiB", "write_back": True}], ids=["flash", "ram"]
)
def test_tags_of_any_length_survive_compaction_restarts_and_resizing(path, options):
    rng, tags, moved = random.Random(3), {}, 0
    sets = [{}, ACME, dict.fromkeys("abcd", "x" * 499), *({"user": str(n)} for n in range(50))]
    prefixes = [b"", b"model/" * 10, bytes(990)]
    for turn, capacity in enumerate(["6MiB", "6MiB", "4MiB", "40MiB"]):
        with kvflash.open_sync(path, capacity, resize=True, **options) as store:
            assert names(store).items() <= {k: name for k, (_, name) in tags.items()}.items()
            assert turn == 0 or key(0) in store
            for number in range(700 * turn, 700 * turn + 700):
                name = rng.choice(prefixes) + rng.randbytes(rng.choice([0, 34]))
                labels, data = rng.choice(sets), bytes(rng.choice([1, 4096, 30_000]))
                store.submit_put([key(number)], [data], labels=labels, names=[name]).result()
                tags[key(number)] = labels, name
                store.touch(keys(0, 200, 5))
            store.flush()
            expected = sorted(json.dumps(tags[k][0]) for k in names(store))
            rows = [[json.dumps(row.labels)] * row.blocks for row in store.usage()]
            assert sorted(itertools.chain(*rows)) == expected
            moved += store.stats().moved_bytes
        assert fsck.main([str(path)]) == 0
    assert moved > 0


def test_pinned_blocks_with_long_labels_fill_the_store_and_no_put_hangs(path):
    with kvflash.open_sync(path, "2MiB") as store, store.pin(keys(400)):
        labels = ({name: str(n).ljust(499) for name in "abcd"} for n in range(400))
        statuses = [
            store.submit_put([key(n)], [b"a"], labels=next(labels)).result() for n in range(400)
        ]
        assert 100 < statuses.count([kvflash.PutStatus.STORED]) == len(store) < 400
    assert disk_bytes(path) <= 2 * MIB


def test_put_past_the_limit_of_distinct_sets_is_refused(path, monkeypatch):
    monkeypatch.setattr("kvflash.volume.placement.MAX_LABEL_SETS", 2)
    with kvflash.open_sync(path, "4MiB") as store:
        put(store, [0], ACME)
        put(store, [1], ZEN)
        with pytest.raises(ValueError, match="2 distinct sets"):
            put(store, [2], {"tenant": "third"})
        put(store, [3], ZEN)
        store.purge(ACME)
        put(store, [2], {"tenant": "third"})


def test_erasure_leaves_no_copy_that_compaction_eviction_or_deletion_made(open_sync, path):
    secret = {"tenant": "tenant-to-be-erased"}
    acme, zen = range(0, 600, 2), range(1, 600, 2)
    with open_sync("16MiB") as store:
        for number in range(600):
            put(store, [number], ZEN if number % 2 else secret)
            store.touch(keys(0, number, 5))
            if number % 20 == 0:
                store.flush()
        store.delete(keys(580, 600))
        assert store.stats().moved_bytes > 10 * SIZE
    with open_sync() as store:
        live, others = readable(store, acme), readable(store, zen)
        assert store.purge(secret).blocks == len(live)
        assert len(traces([path], acme)) > len(live)
        assert store.purge(secret, erase=True).blocks == 0
        assert traces([path], acme) == []
        assert b"to-be-erased" not in log_file(path).read_bytes()
        assert readable(store, zen) == others
        put(store, range(1000, 1050), secret)  # A second pass skips only what is still clean.
        store.purge(secret, erase=True)
        assert traces([path], range(1000, 1050)) == []
    assert fsck.main([str(path)]) == 0


def test_erasure_harms_no_block_that_is_put_meanwhile(path):
    async def work():
        async with kvflash.open(path, "16MiB") as store:
            numbers = itertools.count()
            for _ in range(10):
                purge = asyncio.create_task(store.purge(ACME, erase=True))
                while not purge.done():
                    chain = keys(start := 10 * next(numbers), start + 10)
                    await store.put(chain, [block(each, SIZE) for each in chain], labels=ZEN)
                    assert await store.get(chain) == [block(each, SIZE) for each in chain]
            assert store.stats().corrupt_blocks == 0

    asyncio.run(work())
    assert fsck.main([str(path)]) == 0


def test_drive_that_was_away_applies_a_purge_once_and_keeps_the_other_blocks(pair):
    with kvflash.open_sync(pair, "16MiB") as store:
        put(store, range(40), ACME)
        put(store, range(40, 80), ZEN)
    with unplugged(pair[1]), kvflash.open_sync(pair[0]) as store:
        assert store.purge(ACME, erase=True).unreached == [str(pair[1])]
        put(store, range(100, 110), ACME)
    assert traces(pair, range(40))
    for paths in (pair[:1], pair, pair):
        with unplugged(*pair[len(paths) :]), kvflash.open_sync(paths) as store:
            assert readable(store, [*range(40), *range(100, 110)]) == list(range(100, 110))
            assert len(store) == 50 or len(paths) == 1
    assert traces(pair, range(40)) == []
    with kvflash.open_sync(pair) as store:
        assert store._core.transport.index.internal_records() == []


def test_purge_names_a_drive_that_fails(pair):
    store = kvflash.open_sync(pair, "16MiB")
    put(store, range(40), ACME)
    log_file(pair[1]).unlink()
    assert store.purge(ACME, erase=True).unreached == [str(pair[1])]
    assert traces(pair[:1], range(40)) == []
    with pytest.raises(kvflash.DriveError):
        store.close()


def test_drive_that_misses_more_purges_than_fit_is_wiped_and_erased(pair):
    with kvflash.open_sync(pair, "4MiB") as store:
        put(store, range(20), ACME)
    with unplugged(pair[1]), kvflash.open_sync(pair[0]) as store:
        store.purge(ACME, erase=True)
        for number in range(30):
            store.purge({"tenant": str(number)})
        assert len(store._core.transport.index.internal_records()) < 30
    kvflash.open_sync(pair).close()
    assert traces(pair, range(20)) == []


def test_interrupted_purge_is_finished_by_the_next_open(path, monkeypatch, capsys):
    with kvflash.open_sync(path, "16MiB") as store, monkeypatch.context() as patch:
        put(store, range(20), ACME)
        put(store, range(20, 30), ZEN)
        patch.setattr("kvflash.volume.purge.Purger._remove", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.purge(ACME, erase=True)
    assert fsck.main([str(path)]) == 0
    assert "purges wait" in capsys.readouterr().out
    with kvflash.open_sync(path) as store:
        assert (traces([path], range(20)), len(store)) == ([], 10)


def test_quota_outlasts_restarts_and_its_lifting_reaches_a_drive_that_was_away(pair):
    with kvflash.open_sync(pair, "16MiB") as store:
        store.set_quota(ACME, 10 * SIZE)
        store.set_quota({"tenant": None}, 2 * SIZE)
        put(store, range(10), ACME)
        assert (len(store), store.stats().stored_bytes) == (10, 10 * SIZE)
    with kvflash.open_sync(pair) as store:
        put(store, range(10, 14), ACME)
        put(store, range(20, 24), None)
        assert readable(store, range(30)) == [*range(4, 14), 22, 23]
    with unplugged(pair[0]), kvflash.open_sync(pair[1]) as store:
        store.set_quota(ACME, None)
    with kvflash.open_sync(pair) as store:
        assert [quota.labels for quota in store.quotas()] == [{"tenant": None}]


def test_tenant_with_a_quota_does_not_flush_the_others_out(path):
    with kvflash.open_sync(path, "16MiB") as store:
        put(store, range(100), ZEN)
        store.set_quota(ACME, "2MiB")
        put(store, range(100, 1100), ACME)
        assert readable(store, range(1100)) == [*range(100), *range(1068, 1100)]


@pytest.mark.parametrize("options", [{}, {"ram": "1MiB", "write_back": True}], ids=["flash", "ram"])
def test_kept_block_outlasts_restarts_the_ttl_and_a_shrink_and_then_ends(path, options):
    clock = Clock()
    options = {**options, "clock": clock, "retention": "1h", "resize": True}
    with kvflash.open_sync(path, "8MiB", **options) as store:
        put(store, range(3), None)
        store.keep(keys(3), "1d")
        store.keep([key(2)], 0)
    clock.now += 20 * 3600
    for capacity in ("8MiB", "2MiB"):
        with kvflash.open_sync(path, capacity, **options) as store:
            fill(store, range(int(capacity[0]) * 1000, int(capacity[0]) * 1000 + 150))
            assert readable(store, range(3)) == [0, 1]
    clock.now += 4.5 * 3600
    with kvflash.open_sync(path, **options) as store:
        assert (key(0) in store, store.stats().pinned_bytes) == (True, 0)
        clock.now += 3600
        assert key(0) not in store


def test_erasure_leaves_no_label_in_a_directory_of_several_pages(open_sync, path):
    secret = {"tenant": "tenant-to-be-erased"}
    with open_sync("64MiB") as store:
        for limit in (MIB, 2 * MIB, None):  # The purge is noted in the directory after these.
            store.set_quota(dict.fromkeys("abcd", "x" * 499), limit)
        put(store, range(3), secret)
        store.purge(secret, erase=True)
        assert b"to-be-erased" not in log_file(path).read_bytes()


def test_erasure_waits_for_a_write_that_has_yet_to_cover_old_bytes(
    open_sync, path, let_erasure_try
):
    with open_sync("2MiB") as store, ThreadPoolExecutor() as threads:
        put(store, range(60), ACME)
        store.purge(ACME)
        # A put that has its place on the drive, and has not been written there yet.
        index, drive = store._core.transport.index, store._core.transport.volume.drives[0]
        write = _native.Write(drive.allocator, 0)
        blocks = borrow([bytes(SIZE)] * 4, writable=False)
        tags = _native.Tags(index, b"", [], False)
        write.add_borrowed(_native.Chain(keys(100, 104)), blocks, 0, range(4), [0] * 4, tags)
        left = threads.submit(lambda: (store.purge(ACME, erase=True), traces([path], range(60))))
        let_erasure_try(left)
        write.submit()
        write.release()
        assert left.result()[1] == []


def test_erasure_waits_for_a_read_of_a_block_that_has_moved(open_sync, let_erasure_try):
    with open_sync("2MiB") as store, ThreadPoolExecutor() as threads:
        put(store, [0], ZEN, 4 * KIB)
        store.flush()
        store.purge(ACME, erase=True)  # It ends the segment.
        volume, chain = store._core.transport.volume, _native.Chain([key(0)])
        read = _native.Read(volume.index, volume.copier, chain)
        worker = volume.writers[0].worker
        wait_for(worker.commit(lambda: worker._reclaimer.move([key(0)])))
        purge = threads.submit(store.purge, ACME, erase=True)
        let_erasure_try(purge)
        read.submit()
        wait_for(read)
        read.finish()
        assert read.hits() == [True]
        assert purge.result().blocks == 0


@pytest.mark.parametrize("options", [{}, {"ram": "4MiB", "write_back": True}], ids=["flash", "ram"])
def test_kept_blocks_do_not_pass_their_quota(open_sync, options):
    with open_sync("8MiB", **options) as store:
        store.set_quota(ACME, 4 * SIZE)
        store.keep(keys(8), "1h")
        statuses = [store.put_nowait([each], [bytes(SIZE)], labels=ACME)[0] for each in keys(9)]
        assert [status.value for status in statuses] == ["stored"] * 4 + ["dropped"] * 5
        store.flush()
        store.keep(keys(8), 0)
        put(store, range(10, 20), ACME)
        assert readable(store, range(20)) == [16, 17, 18, 19]


def test_concurrent_puts_under_a_quota_do_not_flush_the_others_out(path):
    async def work():
        async with kvflash.open(path, "16MiB") as store:
            await store.put(keys(140), [bytes(SIZE)] * 140, labels=ZEN)
            await store.set_quota(ACME, "2MiB")
            chains = [keys(start, start + 16) for start in range(1000, 1640, 16)]
            await asyncio.gather(*(store.put(c, [bytes(SIZE)] * 16, labels=ACME) for c in chains))
            return {row.labels["tenant"]: row.blocks for row in store.usage()}

    assert asyncio.run(work()) == {"zen": 140, "acme": 32}


def test_quota_holds_for_a_put_that_began_before_it_was_set(open_sync, monkeypatch):
    with open_sync("16MiB") as store:
        reserve = Placement.reserve

        async def reserve_later(*arguments):
            store.set_quota(ACME, 4 * SIZE)
            return await reserve(*arguments)

        monkeypatch.setattr(Placement, "reserve", reserve_later)
        store.put(keys(16), blocks(keys(16), SIZE), labels=ACME)
        assert (len(store), store.match(keys(16))) == (4, 4)


def test_quota_that_no_drive_takes_is_an_error(path):
    with pytest.raises(kvflash.DriveError), kvflash.open_sync(path, "4MiB") as store:
        store.set_quota(ACME, MIB)
        log_file(path).unlink()
        with pytest.raises(kvflash.DriveError, match="quota"):
            store.set_quota(ACME, 2 * MIB)
        quotas = store.quotas()
    assert [quota.limit_bytes for quota in quotas] == [MIB]
