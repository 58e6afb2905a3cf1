"""Every test here runs against each `implementation`. test_cluster.py adds the Ray client."""

from functools import partial

import pytest

import kvflash
from tests.contract.implementations import (
    CAPACITY,
    Implementation,
    coldest_first,
    coldest_first_when_closed,
)
from tests.support import MIB

LOCAL_OPTIONS = {
    "local": {},
    "threads": {"ioengine": "threads"},
    "write_back": {"ram": 8 * MIB, "write_back": True},
    "shared": {"shared": True},
    "shared_write_back": {"shared": True, "ram": 8 * MIB, "write_back": True},
    "compress": {"compress": True},
}


@pytest.fixture(params=LOCAL_OPTIONS)
def implementation(request, path):
    options = LOCAL_OPTIONS[request.param]
    return Implementation(
        partial(kvflash.open_sync, path, CAPACITY, **options),
        partial(kvflash.open, path, CAPACITY, **options),
        partial(coldest_first_when_closed, path) if options.get("shared") else coldest_first,
        options.get("ram", 0),
        lists_dirty_blocks=request.param != "shared_write_back",
    )


@pytest.fixture
def connect(implementation):
    return implementation.open_sync


@pytest.fixture
def store(connect):
    with connect() as opened:
        yield opened


@pytest.fixture
async def async_store(implementation):
    async with implementation.open_async() as opened:
        yield opened
