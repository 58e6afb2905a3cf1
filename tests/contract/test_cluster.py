"""The whole suite against the Ray client.

It is collected again here, since tests/ray_isolation.py picks the tests that start Ray by file.
"""

import contextlib
import shutil
from functools import partial

import pytest

from tests.cluster.rig import PATIENT_S, Rig, adapter
from tests.contract.implementations import CAPACITY, Implementation, coldest_first
from tests.contract.test_bad_input import *  # noqa: F403
from tests.contract.test_calls import *  # noqa: F403
from tests.contract.test_closing import *  # noqa: F403
from tests.contract.test_events import *  # noqa: F403
from tests.contract.test_eviction import *  # noqa: F403
from tests.contract.test_futures import *  # noqa: F403
from tests.contract.test_labels import *  # noqa: F403

NAME = "contract"


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Rig(patch, 1)) as rig:
        adapter.start(tmp_path_factory.mktemp("contract") / "kv", CAPACITY, name=NAME)
        yield rig


@pytest.fixture
def implementation(rig):
    def replace_store(node):
        """Much quicker than starting a new actor."""
        with node._opening:
            node._held.close()
            shutil.rmtree(*node._open[1].paths)
            node._open = node._open_store()
            node._counts.clear()

    if quotas := rig.in_store(0, NAME, lambda node: node.quotas()):  # The new store would get them.
        with adapter.connect_sync(NAME, deadline_s=PATIENT_S) as client:
            for quota in quotas:
                client.set_quota(quota.labels, None)
    rig.in_store(0, NAME, replace_store)
    return Implementation(
        partial(adapter.connect_sync, NAME, deadline_s=PATIENT_S),
        partial(adapter.connect, NAME, deadline_s=PATIENT_S),
        lambda _: rig.in_store(0, NAME, lambda node: coldest_first(node._store)),
        has_events=False,
        queues_puts=True,
    )
