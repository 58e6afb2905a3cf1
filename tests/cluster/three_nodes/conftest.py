"""One cluster for all the tests of this folder, and its clients."""

import contextlib
import threading

import pytest

from tests.cluster.rig import PATIENT_S, Rig, adapter
from tests.cluster.three_nodes.support import (
    CAPACITY,
    NAME,
)


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster") / "kv"


@pytest.fixture(scope="package")
def rig(home):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Rig(patch)) as rig:
        adapter.start(home, CAPACITY, name=NAME, staging="1MiB")
        yield rig


@pytest.fixture
def client(rig):
    with adapter.connect_sync(NAME, deadline_s=PATIENT_S) as client:
        yield client


@pytest.fixture
def hasty(rig):
    with adapter.connect_sync(NAME, deadline_s=1) as client:
        yield client


@pytest.fixture
def hasty_with(rig):
    """Makes a client that gives one node a second, and still waits for the healthy ones."""
    with contextlib.ExitStack() as clients:

        def connect(number):
            client = clients.enter_context(adapter.connect_sync(NAME, deadline_s=PATIENT_S))
            client._core._cluster.links[rig.id(number)]._deadline_s = 1
            return client

        yield connect


@pytest.fixture
def outsider(rig, monkeypatch, caplog):
    """A client to which its node's folder looks empty, as in another container."""
    from kvflash.cluster import own_store

    def store_id(paths, real=own_store.store_id):
        return None if hidden.is_set() else real(paths)

    (hidden := threading.Event()).set()
    monkeypatch.setattr(own_store, "store_id", store_id)
    monkeypatch.setattr(own_store, "_RETRY_S", 3600)
    with adapter.connect_sync(NAME, deadline_s=PATIENT_S) as client:
        hidden.clear()
        assert "go through Ray" in caplog.text
        yield client
