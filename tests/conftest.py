import functools
import signal

import pytest

import kvflash
from kvflash import _native

pytest_plugins = ["tests.ray_isolation"]

# A shell ignores SIGINT in a background job, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def server_logs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
        yield folder / "kvflash"


@functools.cache
def _rings_work():
    queue = _native.Queue(-1, 10)
    refused = queue.start_rings(1)
    queue.close()
    return not refused


@pytest.fixture(params=["io_uring", "threads"])
def ioengine(request):
    if request.param == "io_uring" and not _rings_work():
        pytest.skip("io_uring is refused here, or liburing was missing at build time")
    return request.param


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def open_store(path, ioengine):
    """`kvflash.open` on this test's path, once for each engine."""
    return functools.partial(kvflash.open, path, ioengine=ioengine)


@pytest.fixture
def open_sync(path, ioengine):
    return functools.partial(kvflash.open_sync, path, ioengine=ioengine)


@pytest.fixture
async def store(open_store):
    async with open_store("64MiB") as opened:
        yield opened


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="many more crashes, kills and fuzzing")
    parser.addoption("--crash-seed", type=int, default=0, help="the crash tests' first seed")
