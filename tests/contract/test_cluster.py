"""The whole suite against the Ray client.

It is collected again here, since tests/ray_isolation.py picks the tests that start Ray by file.
"""

import contextlib
from functools import partial

import pytest

import kvflash
from kvflash.core.stats import CLIENT_COUNTERS
from tests.cluster.rig import PATIENT_S, Rig, adapter
from tests.contract.implementations import CAPACITY, Implementation, coldest_first
from tests.contract.test_bad_input import *  # noqa: F403
from tests.contract.test_calls import *  # noqa: F403
from tests.contract.test_closing import *  # noqa: F403
from tests.contract.test_events import *  # noqa: F403
from tests.contract.test_eviction import *  # noqa: F403
from tests.contract.test_futures import *  # noqa: F403
from tests.contract.test_labels import *  # noqa: F403
from tests.support import keys

NAME = "contract"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Rig(patch, 1)) as rig:
        adapter.start(tmp_path_factory.mktemp("contract") / "kv", CAPACITY, name=NAME)
        yield rig


@pytest.fixture
def implementation(rig):
    def empty_store(node):
        """Much quicker than starting a new server."""
        node._store.keep(keys(100), 0)
        node._store.purge({"no block has this": None})
        node._counts.clear()
        numbers = set(CLIENT_COUNTERS) - {"drop_causes"}
        node._counts.subtract({name: getattr(node.stats({}), name) for name in numbers})

    def order_when_closed(node):
        with node._opening:
            node._held.close()
            with kvflash.open_sync(node._open[1].paths) as store:
                order = coldest_first(store)
            node._open = node._open_store()
        return order

    def eviction_order(client):
        client.close()
        return rig.in_store(0, NAME, order_when_closed)

    if quotas := rig.in_store(0, NAME, lambda node: node.quotas()):
        with adapter.connect_sync(NAME, deadline_s=PATIENT_S) as client:
            for quota in quotas:
                client.set_quota(quota.labels, None)
    rig.in_store(0, NAME, empty_store)
    return Implementation(
        partial(adapter.connect_sync, NAME, deadline_s=PATIENT_S),
        partial(adapter.connect, NAME, deadline_s=PATIENT_S),
        eviction_order,
        has_events=False,
    )


def test_store_with_a_ram_tier_stays_private_to_its_actor(rig, path):
    adapter.start(path, CAPACITY, name="private", ram="8MiB", write_back=True)
    try:
        with adapter.connect_sync("private", deadline_s=PATIENT_S) as client:
            client.put(keys(1), [b"a"])
            client.put_nowait(keys(2), [b"b"], 1)
            assert (client.prefetch(keys(3)), client.get(keys(2))) == (2, [b"a", b"b"])
            assert client.stats().ram_hits == 2
    finally:
        adapter.stop("private")
    with kvflash.open_sync(path / "node-0") as store:
        assert store.get(keys(2)) == [b"a", b"b"]
