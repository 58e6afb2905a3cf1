import os
import subprocess
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

import kvflash
from kvflash.adapters.backend import Backend, Scope, Settings, Writer, result_of
from kvflash.adapters.prometheus import CAUSE_METRICS, CURVE_METRIC, METRICS, Exporter
from kvflash.client.control import has_server
from tests.faults.conftest import rig  # noqa: F401
from tests.server.rig import client_process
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
    readable,
    run_python,
    unplugged,
)

SCOPE = Scope("engine", "")
LOCAL = {"capacity": "4MiB", "shared": False}


class Router:
    """Knows only what the events have told it."""

    def __init__(self, path, scope=SCOPE, **config):
        self.sizes, self.scope = {}, scope
        self.backend = Backend(Settings.parse({"path": path, **LOCAL, **config}))
        self.feed = self.backend.follow(scope, self.hear)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.backend.close()

    def hear(self, stored, names, sizes):
        for name, size in zip(names, sizes, strict=True):
            assert self.sizes.pop(name, None) == (None if stored else size)
            self.sizes.update({name: size} if stored else {})

    def put(self, names, size=16 * KIB):
        put(self.backend.store, self.scope, names, size)

    def present(self, names):
        sizes = self.backend.store.sizes(self.scope.keys(names))
        return {name: size for name, size in zip(names, sizes, strict=True) if size}


def put(store, scope, names, size=16 * KIB):
    for name in names:
        keys, stored_names = scope.keys([name]), scope.stored_names([name])
        store.submit_put(keys, [block(keys[0], size)], names=stored_names).result()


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
        corrupt_block(path, block(damaged, 16 * KIB))  # So the put has reached the drive.
        assert router.backend.store.get([damaged]) == [None]
        router.backend.store.delete([deleted])
        router.feed.poll()
        assert list(router.sizes) == names(2, 3)


def test_expired_blocks_are_announced_as_removed(path):
    settings, clock, events = Settings.parse({"path": path, **LOCAL}), Clock(), []
    vars(settings.options).update(clock=clock, retention_s=60)
    backend = Backend(settings)
    backend.follow(SCOPE, lambda stored, *_: events.append(stored))
    put(backend.store, SCOPE, [b"old"])
    clock.now += 61
    eventually(lambda: events == [True, False])
    backend.close()


def test_names_survive_a_kill(path):
    source = """
        from tests.adapters.test_backend import Router, names
        router = Router(sys.argv[1])
        router.put(names(20))
        router.backend.store.flush()
        os.kill(os.getpid(), 9)
    """
    run_python(source, path, returncode=-9)
    with Router(path) as router:
        assert sorted(router.sizes) == sorted(names(20))


def test_scopes_of_one_store_hear_only_of_their_own_blocks_whoever_evicts_them(path):
    other, heard = Scope("engine", "other"), []
    with Router(path) as router:
        router.backend.follow(other, lambda _, new, __: heard.extend(new))
        router.put(names(5))
        eventually(lambda: sorted(router.sizes) == names(5))
        put(router.backend.store, other, names(100, 700))
        eventually(lambda: router.sizes == router.present(names(5)) == {})
    assert set(heard) == set(names(100, 700))


def test_engine_that_only_stores_costs_a_drive_that_is_away_none_of_its_blocks(tmp_path):
    pair = [tmp_path / "a", tmp_path / "b"]
    with kvflash.open_sync(pair, "8MiB") as store:
        fill(store, range(40))
    away = set(range(40))
    with unplugged(pair[1]), kvflash.open_sync(pair[0]) as store:
        away -= set(readable(store, away))
    with unplugged(pair[1]), Router(pair[0], capacity="8MiB") as router:
        router.put(names(600))
    with kvflash.open_sync(pair) as store:
        assert set(readable(store, away)) == away != set()


def test_longest_labels_option_leaves_room_for_any_model_and_tenant(path):
    labels = {chr(97 + n): "x" * (68 + 3 * (n == 0)) for n in range(13)}
    settings = Settings.parse({"path": path, **LOCAL, "labels": labels})
    backend = Backend(settings)
    job = Writer(backend.store, "lmcache", settings.labels).put([key(0)], [b"x"], *["y" * 512] * 2)
    assert backend.jobs.start(job).result() == [kvflash.PutStatus.STORED]
    backend.close()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "path is required"),
        ({"path": "kv", "capcity": 1}, "unknown option 'capcity'; did you mean capacity"),
        ({"path": "kv", "capacity": "lots"}, "capacity must be a size"),
        ({"path": "kv", "namespace": 3}, "namespace must be text"),
        ({"path": "kv", "cluster": "kvflash"}, "path cannot go with cluster"),
        ({"path": "kv", "labels": "team=a"}, "labels must be a mapping"),
        ({"path": "kv", "labels": {"team": 3}}, "the label 'team' must be text"),
        ({"cluster": "kv", "labels": {"model": "m"}}, "labels cannot have model"),
        ({"path": "kv", "labels": dict.fromkeys("ab", "x" * 500)}, "labels has 2 labels of 1002"),
        ({"path": "kv", "labels": dict.fromkeys("abcdefghijklmn", "")}, "labels has 14 labels"),
        ({"cluster": True}, "cluster must be a name"),
    ],
)
def test_bad_configuration_is_refused_by_name(config, message):
    with pytest.raises((TypeError, ValueError), match=f"^kvflash: {message}"):
        Settings.parse(config)


def test_engines_share_by_default_and_leave_no_server_running(path):
    one, other = (Backend(Settings.parse({"path": path, "capacity": "4MiB"})) for _ in range(2))
    put(one.store, SCOPE, [b"name"])
    assert other.store.sizes([SCOPE.key(b"name")]) == [16 * KIB]
    one.close()
    other.close()
    eventually(lambda: not has_server(path))


@pytest.mark.parametrize(("first", "second"), [(False, False), (False, True), (True, False)])
def test_second_engine_is_told_what_to_change_if_one_does_not_share(path, first, second):
    advice = r'^kvflash: .* in use.*Remove "shared": false from every engine, replica and rank'
    with Router(path, shared=first) as router:
        with pytest.raises(kvflash.StoreInUseError, match=advice):
            Router(path, shared=second)
        router.put(names(1))
        assert list(router.present(names(1))) == names(1)


@pytest.mark.parametrize("pattern", ["replica-{}", "rank-{}-of-2"])
def test_stores_of_single_replicas_or_ranks_are_named_and_each_still_opens(path, pattern):
    folders = [path / pattern.format(number) for number in range(2)]
    for folder in folders:
        with kvflash.open_sync(folder, "2MiB") as store:
            put(store, SCOPE, names(3))
    for shared in (True, False):
        with pytest.raises(kvflash.NotAStoreError, match=f"remove {folders[0]} {folders[1]}$"):
            Router(path, shared=shared)
    assert sorted(path.iterdir()) == folders
    with Router(folders[0], shared=True, resize=True) as router:  # As the error advises.
        assert list(router.present(names(3))) == names(3)
    with kvflash.open_sync(folders[1]) as store:
        keys = SCOPE.keys(names(3))
        assert list(map(bytes, store.get(keys))) == [block(each, 16 * KIB) for each in keys]


def test_store_that_has_a_replicas_store_in_its_folder_opens_with_a_warning(path, caplog):
    for folder in (path, path / "replica-0"):
        kvflash.open_sync(folder, "4MiB").close()
    with Router(path):
        assert f"does not use {path / 'replica-0'}; remove" in caplog.text


def test_label_series_are_set_at_closing_and_go_after_a_purge_between_two_runs(path):
    registry = CollectorRegistry()
    for tenant in ("acme", "other"):
        with kvflash.open_sync(path, "4MiB") as store, Exporter(store, "main", registry):
            store.purge({"tenant": "acme"})
            store.put([key(tenant)], [b"bytes"], labels={"tenant": tenant})
        (family,) = [each for each in registry.collect() if each.name == "kvflash_label_blocks"]
        assert {each.labels["value"]: each.value for each in family.samples} == {tenant: 1}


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
    fields -= {"histograms", "drive_stats", "lookups_by_labels"}
    assert {metric.field for metric in (*METRICS, *CAUSE_METRICS, CURVE_METRIC)} == fields


def test_close_runs_every_job_though_together_they_outlast_the_deadline(path):
    backend = Backend(Settings.parse({"path": path, **LOCAL, "deadline_s": 1}))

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
        config = {"path": path, "deadline_s": 1, "ioengine": ioengine, "shared": False}
        backend = Backend(Settings.parse(config))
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
            eventually(lambda: ") Z " in Path(f"/proc/{child.pid}/stat").read_text())
        finally:
            (drive.switches / "read.hang").unlink(missing_ok=True)
    assert child.returncode == 0


def test_processes_whose_metrics_add_up_count_a_shared_stores_writes_once(path, tmp_path):
    source = """
        from tests.adapters.test_backend import Router
        with Router(sys.argv[1], shared=True) as router:
            print(flush=True)
            router.put([input().encode()])
            print(flush=True)
            input()
    """
    (folder := tmp_path / "metrics").mkdir()
    env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(folder)}
    with client_process(source, path, env=env) as one, client_process(source, path, env=env) as two:
        for _ in range(2):
            for process in (one, two):
                process.stdout.readline()
            for process in (one, two):
                print(process.pid, file=process.stdin, flush=True)
        assert one.wait(60) == two.wait(60) == 0
    MultiProcessCollector(registry := CollectorRegistry(), str(folder))
    totals = [
        registry.get_sample_value(f"kvflash_{name}_total", {"store": str(path)})
        for name in ("stored_blocks", "written_bytes")
    ]
    assert totals == [2, 32 * KIB]
