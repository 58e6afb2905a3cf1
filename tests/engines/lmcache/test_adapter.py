"""The adapter behind LMCache's real factory, storage manager and controllers."""

import json
import re
import subprocess
import threading
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from lmcache.cli.main import main
from lmcache.v1.distributed import api
from lmcache.v1.distributed.serde import (
    AsyncSerdeProcessor,
    Deserializer,
    Serializer,
    register_serde_factory,
)
from lmcache.v1.mp_observability.event import EventType
from lmcache.v1.mp_observability.event_bus import EventBusConfig, init_event_bus
from prometheus_client import REGISTRY

import kvflash
from kvflash.adapters.backend import Settings
from kvflash.adapters.lmcache import names
from kvflash.adapters.lmcache.keys import KeyReader
from tests.engines.lmcache.server import (
    LAYOUT,
    NAMESPACE,
    NEEDS_0_5_7,
    OBJECT_BYTES,
    adapter_json,
    chain,
    layout,
    payload,
)
from tests.support import MIB, PATIENCE_S, corrupt_block, eventually, python_command

SMAPS = Path("/proc/self/smaps")
SMALL, SMALL_OBJECTS = "8MiB", 128


def payloads(*rows):
    return [payload(key) for row in rows for key in row]


def test_objects_usage_and_keys_survive_a_restart(start):
    plain, salted = chain("a", 5), chain("b", 3, salt="tenant")
    server = start()
    assert server.fetch(plain) == []
    assert server.store(plain + salted)
    for restarted in (False, True):
        server = start() if restarted else server
        usage = server.adapter.get_usage()
        assert (usage.total_bytes_used, usage.total_capacity_bytes) == (8 * OBJECT_BYTES, 32 * MIB)
        by_salt = server.manager.get_usage_bytes_by_cache_salt()
        assert by_salt == {"": 5 * OBJECT_BYTES, "tenant": 3 * OBJECT_BYTES}
        assert server.listener.sizes == dict.fromkeys(plain + salted, OBJECT_BYTES)
        assert server.fetch(chain("a", 9)) == payloads(plain)
        assert server.fetch(salted) == payloads(salted)
        assert server.listener.accessed == plain + salted
        assert server.store(plain)
        assert server.used_bytes() == 8 * OBJECT_BYTES
        assert server.manager.report_status()["is_healthy"]


def test_objects_survive_a_kill(start, path):
    source = """
        from tests.engines.lmcache.server import *
        assert Server({"path": sys.argv[1], "capacity": "32MiB"}, {}).store(chain("a", 4))
        idle(3, Path(sys.argv[1]).parent)
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run(python_command(source, path)).returncode == -9
    server = start()
    assert server.used_bytes() == 4 * OBJECT_BYTES
    assert server.fetch(chain("a", 4)) == payloads(chain("a", 4))


def test_event_bus_hears_of_an_earlier_runs_objects_though_it_subscribes_late(start):
    keys = chain("a", 4)
    start().store(keys)
    bus = init_event_bus(EventBusConfig(enabled=True))
    try:
        bus.start()
        start()
        eventually(lambda: bus.queue_depth() == 0)
        events = []
        bus.subscribe(EventType.L2_KEYS_STORED, lambda event: events.append(event.metadata))
        eventually(lambda: events)
        told = {"keys": keys, "sizes": [OBJECT_BYTES] * 4, "backend": "plugin", "shared": False}
        assert events == [told]
        start()  # Now the subscriber is there first, and must hear no nameless event.
        eventually(lambda: len(events) > 1)
        assert events == [told, told]
    finally:
        bus.stop()
        init_event_bus(EventBusConfig(enabled=False))


def test_corrupted_object_ends_the_prefix_and_can_be_stored_again(start, path):
    keys = chain("a", 6)
    server = start()
    server.store(keys)
    server.close()
    corrupt_block(path, payload(keys[3]), at=40_000)
    server = start()
    assert server.fetch(keys) == payloads(keys[:3])
    assert set(server.listener.sizes) == set(keys) - {keys[3]}
    assert server.used_bytes() == 5 * OBJECT_BYTES
    labels = {"store": str(path)}
    eventually(lambda: REGISTRY.get_sample_value("kvflash_corrupt_blocks_total", labels) == 1)
    assert server.store(keys[3:])
    assert server.fetch(keys) == payloads(keys)


def test_locks_hold_under_eviction_pressure_until_the_last_is_gone(start):
    locked, loose = chain("locked", 4), chain("loose", 4)
    server = start(capacity=SMALL)
    assert server.store(locked + loose)
    assert server.lock(chain("locked", 6)) == locked
    assert server.lock(locked) == locked
    server.adapter.submit_unlock(locked)
    server.flood("first", 2 * SMALL_OBJECTS)
    server.adapter.delete(locked)
    assert server.fetch(loose) == []
    assert server.fetch(locked) == payloads(locked)
    server.adapter.submit_unlock(locked + loose)
    server.flood("second", 2 * SMALL_OBJECTS)
    assert server.fetch(locked) == []


def test_lookup_during_a_slow_deletion_misses_its_objects_without_waiting(start, monkeypatch):
    keys, server = chain("a", 4), start()
    assert server.store(keys)
    delete, began, resume = kvflash.SyncStore.delete, threading.Event(), threading.Event()

    def slow_delete(store, keys):
        began.set()
        resume.wait(PATIENCE_S)
        delete(store, keys)

    monkeypatch.setattr(kvflash.SyncStore, "delete", slow_delete)
    deletion = threading.Thread(target=server.adapter.delete, args=(keys[2:],))
    deletion.start()
    assert began.wait(PATIENCE_S)
    assert server.lock(keys) == keys[:2]
    assert server.used_bytes() == 4 * OBJECT_BYTES
    resume.set()
    deletion.join()
    assert server.used_bytes() == 2 * OBJECT_BYTES
    assert server.store(keys) and server.fetch(keys) == payloads(keys)


def test_store_alone_evicts_and_usage_follows(start):
    eviction = {"eviction_policy": "LRU", "trigger_watermark": 0.1, "eviction_ratio": 1.0}
    server = start({"eviction": eviction}, capacity=SMALL)
    assert server.manager.report_status()["l2_eviction_controller"]["adapters"] == []
    server.flood("a", 2 * SMALL_OBJECTS)
    server = start(capacity=SMALL)
    server.flood("b", SMALL_OBJECTS // 2)
    every = [k for name in "ab" for i in range(0, 256, 16) for k in chain(f"{name} {i}", 16)]
    present = server.lock(every)
    assert SMALL_OBJECTS // 2 < len(present) < SMALL_OBJECTS
    eventually(lambda: set(server.listener.sizes) == set(present))
    assert server.used_bytes() == len(present) * OBJECT_BYTES


def test_quota_of_a_salt_covers_objects_of_an_earlier_run(start):
    kept, barred = chain("a", 3, salt="paying"), chain("a", 3, salt="other")
    assert start().store(kept + barred)
    server = start({"eviction": {"eviction_policy": "IsolatedLRU"}})
    server.manager.quota_manager.set_quota("paying", 16 * MIB)
    eventually(lambda: set(server.listener.sizes) == set(kept))
    assert (server.fetch(kept), server.fetch(barred)) == (payloads(kept), [])


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("last", ["store", "load", pytest.param("touch", marks=NEEDS_0_5_7)])
def test_head_of_a_chain_is_hottest_on_every_rank(start, path, ranks, last):
    rows = [chain("a", 6, rank=rank) for rank in range(ranks)]
    server = start()
    server.fetch(*rows)
    for part in (slice(0, 2), slice(2, 6)):  # As a chunked prefill stores them.
        for row in rows:
            server.store(row[part])
    if last != "store":  # The order that the stores left must not pass for that of the last call.
        for row in rows:
            assert server.fetch(row[2:]) == payloads(row[2:])
    if last == "load":
        assert server.fetch(*rows) == payloads(*rows)
    if last == "touch":
        server.manager.touch_cached_keys([key for row in rows for key in row])
    server.close()
    tag = names._layout(*LAYOUT.shapes, *LAYOUT.dtypes)
    by_depth = [key for column in zip(*rows, strict=True) for key in column]
    own = KeyReader(Settings.parse({"path": path} | NAMESPACE)).read(by_depth)
    wanted = names.make_scope(**NAMESPACE).keys(names.name_of(key, tag) for key in own)
    with kvflash.open_sync(path) as store:
        coldest = store._core.transport.index.coldest(len(store))
    assert [key for key in reversed(coldest) if key in wanted] == wanted


@NEEDS_0_5_7
def test_touched_objects_outlive_the_others_after_a_restart(start):
    touched, idle = chain("touched", 4), chain("idle", 4)
    assert start(capacity=SMALL).store(touched + idle)
    server = start(capacity=SMALL)
    for turn in range(8):
        server.manager.touch_cached_keys(chain("touched", 6))
        server.flood(turn, SMALL_OBJECTS // 4)
    assert server.listener.accessed == chain("touched", 6) * 8
    assert (server.fetch(touched), server.fetch(idle)) == (payloads(touched), [])


@NEEDS_0_5_7
@pytest.mark.parametrize(("shared", "residency"), [(False, "local"), (True, "remote")])
def test_prefetch_that_names_a_medium_finds_the_store_under_its_own(start, shared, residency):
    keys, server = chain("a", 2), start({"shared": shared})
    assert server.store(keys)
    for each in api.MemoryResidency:
        tags = frozenset([api.MemoryTags(api.MemorySegment.STORAGE, each)])
        found = server.fetch(keys, allowed_l2_memory_tags=tags)
        assert found == (payloads(keys) if each == residency else [])


def test_keys_cover_model_rank_group_salt_dtype_shape_and_namespace(start):
    keys = chain("a", 2)
    server = start()
    assert server.store(keys)
    for other in ({"model": "org/other"}, {"rank": 1}, {"group": 1}, {"salt": "tenant"}):
        assert server.fetch(chain("a", 2, **other)) == []
    half = layout(2, 4, 32, 128, dtype=torch.float16)
    for same_size in (half, layout(2, 8, 16, 128), layout(OBJECT_BYTES, dtype=torch.uint8)):
        assert server.fetch(keys, layout=same_size) == []
    server.store(keys, half, lambda key, size: b"h" * size)
    assert server.fetch(keys, layout=half) == [b"h" * OBJECT_BYTES] * 2
    assert server.fetch(keys) == payloads(keys)
    server = start(namespace="new weights")
    assert (server.fetch(keys), server.used_bytes()) == ([], 0)
    assert start().fetch(keys) == payloads(keys)


def test_key_stays_announced_while_one_of_its_layouts_is_left(start, path):
    (key,) = keys = chain("a", 1)
    server = start()
    server.store(keys)
    server.store(keys, layout(64, 64), lambda key, size: b"h" * size)
    server.close()
    corrupt_block(path, payload(key))
    server = start()
    assert server.fetch(keys) == []
    assert (server.listener.sizes, server.used_bytes()) == ({key: 8192}, 8192)
    server.adapter.delete(keys)
    assert (server.listener.sizes, server.used_bytes()) == ({}, 0)


def test_objects_of_any_size_read_back(start):
    keys, server = chain("a", 3), start()
    for size in (2, 4096, 6006, 131072, 131074, MIB):
        server.store(keys, layout(size // 2))
        assert server.fetch(keys, layout=layout(size // 2)) == [payload(key, size) for key in keys]


def test_serde_reads_back_after_a_restart(start):
    def ones(key, size):
        return torch.ones(size // 2, dtype=torch.bfloat16).view(torch.uint8).numpy().tobytes()

    keys, serde = chain("a", 3), {"serde": {"type": "fp8"}}
    start(serde).store(keys, content=ones)
    server = start(serde)
    assert server.used_bytes() == 3 * OBJECT_BYTES // 2
    assert server.fetch(keys) == [ones(None, OBJECT_BYTES)] * 3
    assert start().fetch(keys) == []


def test_serde_may_use_a_part_of_its_buffer(start):
    class Trimmer(Serializer, Deserializer):
        def estimate_serialized_size(self, layout_desc):
            return OBJECT_BYTES

        def serialize(self, src, dst, key):
            kept = bytes(src.byte_array).rstrip(b"\0")
            dst.byte_array.cast("B")[: len(kept)] = kept
            return len(kept)

        def deserialize(self, src, dst, key):
            dst.byte_array.cast("B")[:] = bytes(src.byte_array).ljust(OBJECT_BYTES, b"\0")

    register_serde_factory("trim", lambda options: AsyncSerdeProcessor(Trimmer(), Trimmer()))
    keys, content = chain("a", 2), b"x" * 5000 + bytes(OBJECT_BYTES - 5000)
    server = start({"serde": {"type": "trim"}})
    server.store(keys, content=lambda key, size: content)
    assert (server.used_bytes(), server.fetch(keys)) == (10_000, [content] * 2)


def test_task_fails_if_an_object_is_not_stored_and_later_tasks_work(start, caplog):
    server = start(capacity=SMALL)
    assert not server.store(chain("huge", 1), layout(MIB))
    assert "the largest block that this store takes is 1 MiB" in caplog.text
    keys = chain("longer than the store", 2 * SMALL_OBJECTS)
    assert not server.store(keys)
    found = server.fetch(keys)
    assert len(found) > SMALL_OBJECTS // 2 and found == payloads(keys[: len(found)])
    assert server.store(chain("a", 2))


def test_listing_pages_through_the_objects_of_a_model(start):
    ours, theirs = chain("a", 7), chain("a", 5, model="org/other")
    start().store(ours + theirs)
    adapter, listed, cursor = start().adapter, [], None
    while cursor or not listed:
        page = adapter.list_l2_keys("org/model", 3, cursor)
        assert len(page.entries) <= 3
        listed += [(entry.key.to_object_key(), entry.size_bytes) for entry in page.entries]
        cursor = page.next_page_token
    assert len(listed) == 7 and dict(listed) == dict.fromkeys(ours, OBJECT_BYTES)
    assert len(adapter.list_l2_keys().entries) == 12
    with pytest.raises(ValueError, match="not the token"):
        adapter.list_l2_keys(cursor="?")


@pytest.mark.parametrize(
    ("spec", "params", "message"),
    [
        ({}, {"capacty": "1GiB"}, "capacty.*capacity"),
        ({}, {"capacity": "lots"}, "capacity.*lots"),
        ({}, {"policy": "lur"}, "lur"),
        ({"adapter_params": {"capacity": "1GiB"}}, {}, "path is required"),
        ({"adapter_params": {}, "path": "kv"}, {}, 'options go in "adapter_params"'),
    ],
)
def test_mistyped_option_stops_start_up(start, path, spec, params, message):
    with pytest.raises((TypeError, ValueError), match=f"kvflash: .*{message}"):
        start(spec, **params)
    assert not path.exists()


def test_untested_release_is_warned_of_when_the_adapter_is_imported():
    source = """
        from kvflash.core.versions import TESTED
        TESTED["lmcache"] = ("0.0.1",)
        import kvflash.adapters.lmcache
    """
    child = subprocess.run(python_command(source), capture_output=True, text=True, check=True)
    assert child.stderr.count(f"lmcache {version('lmcache')} has not been tested") == 1


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no THP")
def test_l1_memory_is_offered_huge_pages(start):
    pool = start().l1_memory
    mappings = re.findall(r"^(\w+)-(\w+) .*?VmFlags:(.*?)$", SMAPS.read_text(), re.M | re.S)
    middle = pool.ptr + pool.size // 2
    (flags,) = (flags for low, high, flags in mappings if int(low, 16) <= middle < int(high, 16))
    assert "hg" in flags.split()


def test_lmcache_bench_succeeds_and_verifies(path, tmp_path, capsys):
    spec = adapter_json({"path": str(path), "capacity": "32MiB"})
    flags = "--data-size-kb=64 --in-flight=2 --lookup-max-hit-rate=1 --no-skip-verify --format=json"
    main(["bench", "l2", f"--l2-adapter={spec}", f"--output={tmp_path / 'out'}", *flags.split()])
    assert "All 64 keys data verified OK" in capsys.readouterr().out
    metrics = json.loads((tmp_path / "out").read_text())["metrics"]
    assert [metrics[f"op_{i}"]["total_success"] for i in range(3)] == [64] * 3


def test_object_that_a_nan_has_reached_is_left_for_a_healthy_request_to_store(start):
    def with_nan(key, size):
        healthy = payloads([key])[0]
        return healthy[:-128] + b"\xc0\x7f" * 64 if key == keys[2] else healthy

    keys, server = chain("a", 4), start()
    assert not server.store(keys, content=with_nan)
    assert server.fetch(keys) == payloads(keys[:2])
    assert server.store(keys)
    assert server.fetch(keys) == payloads(keys)
