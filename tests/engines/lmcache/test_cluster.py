"""The adapter on a cluster."""

from kvflash.adapters import ray
from tests.engines.lmcache.server import NEEDS_0_5_7, OBJECT_BYTES, Server, chain, payload
from tests.support import eventually


def test_servers_share_objects_and_locks_pin_on_a_cluster(path):
    ray.start(path, "32MiB", name="shared")
    keys = chain("a", 4)
    first = Server({"cluster": "shared"}, {})
    assert first.fetch(keys) == [] and first.store(keys)
    first.close()
    second = Server({"cluster": "shared"}, {})
    assert second.fetch(chain("a", 6)) == [payload(key) for key in keys]
    assert second.used_bytes() == 4 * OBJECT_BYTES
    assert second.lock(keys[:2]) == keys[:2]
    with ray.connect_sync("shared") as client:
        eventually(lambda: client.stats().pinned_bytes == 2 * OBJECT_BYTES)
        second.adapter.delete(keys)
        assert second.fetch(keys) == [payload(key) for key in keys[:2]]
        second.close()
        assert client.stats().pinned_bytes == 0
    ray.stop("shared")


@NEEDS_0_5_7
def test_cluster_is_remote_and_keeps_what_is_touched(start, path):
    ray.start(path, "8MiB", name="touched")
    touched, idle = chain("touched", 4), chain("idle", 4)
    server = start(cluster="touched")
    assert server.adapter.get_memory_tags().residency == "remote"
    assert server.store(touched + idle)
    for turn in range(16):
        server.manager.touch_cached_keys(touched)
        server.flood(turn, 16)
    assert (server.fetch(touched), server.fetch(idle)) == ([payload(key) for key in touched], [])
    server.close()
    ray.stop("touched")
