"""The adapter when the drive writes more slowly than KV arrives."""

from tests.engines.lmcache.server import OBJECT_BYTES, chain, payload
from tests.engines.pacing import Gate
from tests.support import eventually


def test_stores_leave_half_of_l1_to_loads_and_drop_tails_first(start, monkeypatch, caplog):
    server = start(capacity="64MiB")
    server.store(old := chain("old", 4))
    half = server.l1_memory.size // OBJECT_BYTES // 2
    first, second, third = chain(1, half - 3), chain(2, 8), chain(3, 4)
    for keys in (first, second, third):
        assert not server.fetch(keys)  # An engine looks a prompt up before it computes it.
    writer = server.adapter._objects._writer
    with Gate(monkeypatch, server.adapter._backend.store, "submit_put") as gate:
        server.write(first)
        eventually(gate.reached.is_set)
        server.write(second[:6])
        eventually(lambda: writer._dropped_blocks == 3)
        assert not server.store(third)
        assert server.fetch(old) == list(map(payload, old))
    eventually(lambda: not server.store_controller.report_status()["in_flight_task_count"])
    assert not server.store(second[6:])  # The drive is idle now, but their head is missing.
    assert writer._dropped_blocks == 3 + 4 + 2 and "more slowly than KV arrives" in caplog.text
    assert len(server.listener.sizes) == len(old) + half
    assert server.fetch(second) == list(map(payload, second[:3]))
    assert server.store(second[3:])  # That lookup began another request.
    assert server.fetch(second) == list(map(payload, second))
