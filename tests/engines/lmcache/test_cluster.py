"""The adapter on a cluster, in namespaces that have only loopback and end Ray's processes."""

import os
import subprocess
import tempfile

import pytest

from tests.support import python_command

UNSHARE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "--map-root-user"]
SOURCE = """
    import fcntl, socket, struct
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # Loopback up.
    from kvflash.adapters import ray
    from tests.engines.lmcache.server import *

    ray.start(sys.argv[1], "32MiB", name="shared")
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
"""


def test_servers_share_objects_and_locks_pin_on_a_cluster(path):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs namespaces, to keep clear of any other Ray here")
    with tempfile.TemporaryDirectory(prefix="kv") as scratch:  # Short, for Ray's sockets.
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        reaper = ["sh", "-c", '"$@"; exit', "sh"]
        command = [*UNSHARE, *reaper, *python_command(SOURCE, path)]
        done = subprocess.run(
            command, env=environment | {"RAY_TMPDIR": scratch}, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr[-4000:]
