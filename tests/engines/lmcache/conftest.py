import os
import time
from types import SimpleNamespace

os.environ.update(DO_NOT_TRACK="1", LMCACHE_TRACK_USAGE="false", RAY_USAGE_STATS_ENABLED="0")

import pytest
from lmcache.v1.distributed.storage_controllers import eviction_controller

from tests.engines.lmcache.server import Server


@pytest.fixture
def start(path, monkeypatch):
    """Starts LMCache's storage manager on this test's path, after it has stopped the last one."""
    servers = []
    # Its eviction loops sleep a second at a time, and each stop would wait for them.
    hurried = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: time.sleep(seconds / 20)})
    monkeypatch.setattr(eviction_controller, "time", hurried)

    def start(spec=None, **params):
        if servers:
            servers.pop().close()
        defaults = {} if "cluster" in params else {"path": str(path), "capacity": "32MiB"}
        servers.append(Server({**defaults, **params}, spec or {}))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
