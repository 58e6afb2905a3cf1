import os

os.environ.update(DO_NOT_TRACK="1", LMCACHE_TRACK_USAGE="false", RAY_USAGE_STATS_ENABLED="0")

import pytest

from tests.engines.lmcache.server import Server


@pytest.fixture
def start(path):
    """Starts LMCache's storage manager on this test's path, after it has stopped the last one."""
    servers = []

    def start(spec=None, **params):
        if servers:
            servers.pop().close()
        defaults = {} if "cluster" in params else {"path": str(path), "capacity": "32MiB"}
        servers.append(Server({**defaults, **params}, spec or {}))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
