import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import kvflash
from kvflash.adapters.backend import Backend, Scope, Settings, result_of
from kvflash.adapters.prometheus import METRICS, Exporter
from tests.faults.conftest import rig  # noqa: F401
from tests.support import (
    KIB,
    MIB,
    Clock,
    block,
    corrupt_block,
    eventually,
    fill,
    key,
    python_command,
    run_python,
)

SCOPE = Scope("engine", "")


class Router:
    """Knows only what the events have told it."""

    def __init__(self, path, scope=SCOPE, **config):
        self.sizes, self.scope = {}, scope
        self.backend = Backend(Settings.parse({"path": path, "capacity": "4MiB", **config}))
        self.catalog = self.backend.open_catalog(scope, self.hear)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.backend.close()

    def hear(self, stored, names, sizes):
        for name, size in zip(names, sizes, strict=True):
            assert self.sizes.pop(name, None) == (None if stored else size)
            self.sizes.update({name: size} if stored else {})

    def put(self, names, size=16 * KIB):
        for name in names:
            keys = self.scope.keys([name])
            self.backend.write(keys, [block(keys[0], size)])
            self.catalog.add(keys, [name])

    def present(self, names):
        sizes = self.backend.store.sizes(self.scope.keys(names))
        return {name: size for name, size in zip(names, sizes, strict=True) if size}


def names(*bounds):
    return [b"block %d" % number for number in range(*bounds)]


@pytest.mark.parametrize("ram", [0, "1MiB"])
def test_events_tell_what_is_stored_through_eviction_and_a_restart(path, ram):
    with Router(path, ram=ram) as router:
        router.put(names(600))
        router.backend.store.flush()
        eventually(lambda: router.sizes == router.present(names(600)))
        assert 100 < len(router.sizes) < 300
    with Router(path, ram=ram) as router:
        assert router.sizes == router.present(names(600)) != {}
        router.put(names(600, 1200))
        eventually(lambda: router.sizes == router.present(names(1200)))
        assert len(router.present(names(600))) < 50


def test_damaged_and_deleted_blocks_are_announced_as_removed(path):
    with Router(path) as router:
        router.put(names(3))
        damaged, deleted, _ = SCOPE.keys(names(3))
        corrupt_block(path, block(damaged, 16 * KIB))  # So `write` has reached the drive.
        assert router.backend.store.get([damaged]) == [None]
        router.backend.store.delete([deleted])
        router.catalog.sweep()
        assert list(router.sizes) == names(2, 3)


def test_expired_blocks_are_announced_as_removed(path):
    settings, clock, events = Settings.parse({"path": path, "capacity": "4MiB"}), Clock(), []
    vars(settings.options).update(clock=clock, retention_s=60)
    backend = Backend(settings)
    catalog = backend.open_catalog(SCOPE, lambda stored, *_: events.append(stored))
    backend.write([SCOPE.key(b"old")], [b"bytes"])
    catalog.add([SCOPE.key(b"old")], [b"old"])
    clock.now += 61
    eventually(lambda: events == [True, False])
    backend.close()


def test_names_survive_a_kill(path):
    source = """
        from tests.adapters.test_backend import Router, names
        router = Router(sys.argv[1])
        router.put(names(20))
        eventually(lambda: len(router.backend.store) > 20 and not router.catalog._unsaved)
        router.catalog.tend(final=True)
        router.backend.store.flush()
        os.kill(os.getpid(), 9)
    """
    run_python(source, path, returncode=-9)
    with Router(path) as router:
        assert sorted(router.sizes) == sorted(names(20))


def test_catalog_stays_small_however_often_it_is_saved(path):
    with Router(path) as router:
        for name in names(300):
            router.put([name])
            router.catalog.tend(final=True)
            assert 0 < router.backend.store.stats().pinned_bytes <= 48 * KIB
    with Router(path) as router:
        assert router.sizes == router.present(names(300)) != {}


def test_names_outlast_their_blocks_while_another_program_fills_the_store(path):
    with Router(path) as router:
        router.put(names(100))
        router.catalog.tend(final=True)
        router.backend.store.touch(SCOPE.keys(names(100)))
    with kvflash.open_sync(path) as store:
        for number in range(1000):
            fill(store, [number], 16 * KIB)
            if store.stats().evicted_blocks > 1:
                break
    with Router(path) as router:
        assert router.sizes == router.present(names(100))
        assert 0 < len(router.sizes) < 100


def test_catalog_that_the_write_budget_cuts_short_leaves_no_pins(path):
    with Router(path, capacity="1MiB", write_budget="160KiB") as router:
        long_names = [name.ljust(60_000) for name in names(4)]
        router.backend.write(SCOPE.keys(long_names), [b"bytes"] * 4)
        router.catalog.add(SCOPE.keys(long_names), long_names)
        router.backend.close()
        stats = router.backend.store.stats()
    assert stats.stored_blocks > 4 and stats.dropped_blocks
    assert (stats.blocks, stats.pinned_bytes) == (4, 0)


def test_another_scope_shares_neither_blocks_nor_names(path):
    with Router(path) as router:
        router.put(names(5))
    with Router(path, Scope("engine", "other")) as router:
        assert router.sizes == router.present(names(5)) == {}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "path is required"),
        ({"path": "kv", "capcity": 1}, "unknown option 'capcity'; did you mean capacity"),
        ({"path": "kv", "capacity": "lots"}, "capacity must be a size"),
        ({"path": "kv", "namespace": 3}, "namespace must be text"),
        ({"path": "kv", "cluster": "kvflash"}, "path cannot go with cluster"),
        ({"cluster": True}, "cluster must be a name"),
    ],
)
def test_bad_configuration_is_refused_by_name(config, message):
    with pytest.raises((TypeError, ValueError), match=f"^kvflash: {message}"):
        Settings.parse(config)


def test_metrics_follow_the_store_and_add_up_across_a_reopening(path):
    registry = CollectorRegistry()

    def value(name):
        return registry.get_sample_value(f"kvflash_{name}", {"store": "main"})

    for number in range(2):
        with kvflash.open_sync(path, "4MiB") as store, Exporter(store, "main", registry):
            store.put([key(number)], [b"bytes"])
            store.get([key(number), key("absent")])
            eventually(lambda expected=number + 1: value("misses_total") == expected)
    assert (value("stored_blocks_total"), value("flash_hits_total")) == (2, 2)
    assert (value("blocks"), value("capacity_bytes")) == (2, 4 * MIB)
    assert b"# TYPE kvflash_misses_total counter" in generate_latest(registry)


def test_every_number_in_the_stats_has_a_metric():
    fields = set(kvflash.Stats.__annotations__) - {"ioengine", "direct_io"}
    assert {metric.field for metric in METRICS} == fields


def test_close_runs_every_job_though_together_they_outlast_the_deadline(path):
    backend = Backend(Settings.parse({"path": path, "capacity": "4MiB", "deadline_s": 1}))

    async def job(number):
        threading.Timer(number / 32, (due := Future()).set_result, [None]).start()
        await result_of(due)
        return await result_of(backend.store.submit_put([key(number)], [b"bytes"]))

    jobs = [backend.jobs.start(job(number)) for number in range(48)]
    backend.close()
    assert [job.result(0) for job in jobs] == [[kvflash.PutStatus.STORED]] * 48


@pytest.mark.parametrize("closes", [False, True])
def test_load_that_a_drive_holds_stops_neither_close_nor_exit(rig, ioengine, closes):  # noqa: F811
    drive = rig.flaky()
    with kvflash.open_sync(drive.backing, "4MiB") as store:
        store.put([key(0)], [block(key(0), 64 * KIB)])
    source = """
        import mmap
        from kvflash.adapters.backend import Backend, Settings, result_of
        path, switches, ioengine, closes = sys.argv[1:]
        backend = Backend(Settings.parse({"path": path, "deadline_s": 1, "ioengine": ioengine}))
        Path(switches, "read.hang").touch()
        async def read():
            await result_of(backend.store.submit_get_into([key(0)], [mmap.mmap(-1, 64 * KIB)]))
        load = backend.jobs.start(read())
        eventually(Path(switches, "holding").exists)
        if closes == "True":
            backend.close()
        assert not load.done()
    """
    command = python_command(source, drive.path, drive.switches, ioengine, closes)
    with subprocess.Popen(command) as child:
        try:  # The kernel keeps the process until the drive answers, but not its main thread.
            eventually(lambda: ") Z " in Path(f"/proc/{child.pid}/stat").read_text(), 60)
        finally:
            (drive.switches / "read.hang").unlink(missing_ok=True)
    assert child.returncode == 0
