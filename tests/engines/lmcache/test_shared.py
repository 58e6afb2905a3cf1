"""LMCache servers that share one store."""

from tests.engines.lmcache.server import LAYOUT, OBJECT_BYTES, Server, chain, layout, payload
from tests.engines.processes import EngineProcess, kill_server, stopped_server
from tests.support import eventually


def test_server_hits_on_and_hears_of_another_process_across_a_restart_of_the_store(start, path):
    server, keys = start(shared=None, capacity="8MiB"), chain("a", 4)
    with EngineProcess(Server, {"path": str(path), "shared": None}, {}) as other:
        assert other.run(Server.store, keys)
        assert server.fetch(keys) == list(map(payload, keys))
        eventually(lambda: server.listener.sizes == dict.fromkeys(keys, OBJECT_BYTES))
        kill_server(path)
        eventually(lambda: other.run(Server.store, chain("b", 1)))
        other.run(Server.flood, "c", 256)
        eventually(lambda: keys[0] not in server.listener.sizes)
        store = server.adapter._backend.store
        eventually(lambda: server.used_bytes() == store.stats().stored_bytes > 0)
        assert len(server.listener.sizes) * OBJECT_BYTES == server.used_bytes()


def test_usage_is_right_when_a_task_ends_and_a_key_stays_while_a_layout_is_left(start):
    (key,) = keys = chain("a", 1)
    server = start(shared=True)
    server.store(keys)
    server.store(keys, layout(64, 64), lambda key, size: b"h" * size)
    assert server.used_bytes() == OBJECT_BYTES + 8192
    store = server.adapter._backend.store
    store.delete(event.key for event in store.watch().take() if event.size == OBJECT_BYTES)
    eventually(lambda: (server.listener.sizes, server.used_bytes()) == ({key: 8192}, 8192))


def test_stopped_server_holds_up_no_call_of_a_controller(start, path, monkeypatch):
    server, keys = start(shared=True, deadline_s=600), chain("a", 2)
    adapter = server.adapter
    assert server.store(keys)
    memory = list(server.manager.reserve_write(new := chain("b", 2), LAYOUT).values())
    monkeypatch.setattr("kvflash.client.shared.transport._REPORT_TIMEOUT_S", 600)
    monkeypatch.setattr("kvflash.client.shared.events._REPLY_TIMEOUT_S", 600)
    with stopped_server(path):
        lookup = adapter.submit_lookup_and_lock_task(keys, {0: LAYOUT})
        load = adapter.submit_load_task(keys[:1], memory[:1])
        adapter.submit_store_task(new[1:], memory[1:])
        adapter.submit_touch(keys)
        adapter.submit_unlock(keys)
        adapter.report_status()
        assert server.used_bytes() == 2 * OBJECT_BYTES
        assert adapter.query_lookup_and_lock_result(lookup) is None
    eventually(lambda: adapter.query_load_result(load) is not None)
    assert bytes(memory[0].byte_array) == payload(keys[0])
    eventually(lambda: server.used_bytes() == 3 * OBJECT_BYTES)
