import os

import numpy as np
import pytest

import kvflash
from tests.support import MIB, key, keys, log_file


@pytest.mark.parametrize(
    ("chain", "payload", "start", "error", "message"),
    [
        ([key(0), b"short"], [b"a", b"b"], 0, ValueError, r"keys\[1\] must be 32 bytes long"),
        (["0" * 32], [b"a"], 0, TypeError, "not str"),
        (key(0), [b"a"], 0, TypeError, "list of 32-byte keys"),
        (None, [b"a"], 0, TypeError, "list of 32-byte keys"),
        (keys(2), [b"a"], 0, ValueError, "1 blocks for the 2 keys"),
        (keys(2), [b"a"] * 3, -1, ValueError, "start"),
        (keys(1), b"a", 0, TypeError, "list of buffers"),
        (keys(2), [b"a", b""], 0, ValueError, r"blocks\[1\] is empty"),
        (keys(2), [b"a", []], 0, ValueError, "empty"),
        (keys(2), [b"a", bytes(8 * MIB + 1)], 0, ValueError, "largest block .* 8 MiB"),
        (keys(2), [b"a", np.zeros(8)[::2]], 0, ValueError, "strided"),
        (keys(2), [b"a", np.zeros((2, 3)).T], 0, ValueError, "strided"),
        (keys(2), [b"a", np.array([object()])], 0, TypeError, "Python objects"),
        (keys(1), [np.zeros(1, [("a", "i8"), ("b", "O")])], 0, TypeError, "Python objects"),
        (keys(2), [b"a", "text"], 0, TypeError, "not str"),
        (keys(2), [b"a", None], 0, TypeError, "not NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_bad_put_stores_nothing(store, chain, payload, start, error, message):
    with pytest.raises(error, match=message):
        await store.put(chain, payload, start)
    with pytest.raises(error, match=message):
        store.put_nowait(chain, payload, start)
    assert (len(store), store.stats().staged_bytes) == (0, 0)


async def test_strided_or_meta_tensor_is_refused(store):
    torch = pytest.importorskip("torch")
    for tensor, message in [(torch.ones(2, 3).T, "strided"), (torch.ones(2, device="meta"), "CPU")]:
        with pytest.raises(ValueError, match=message):
            await store.put(keys(1), [tensor])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda first: [bytes(4)], "read-only"),
        (lambda first: [np.zeros(8, np.uint8)[::2]], "strided"),
        (lambda first: [bytearray(5)], "has 5 bytes but its block has 4"),
        (lambda first: [first], "overlap"),
        (lambda first: [], "2 keys but 1 buffers"),
    ],
)
async def test_bad_buffer_is_refused_before_anything_is_read(store, second, message):
    await store.put(keys(2), [b"abcd", b"efgh"])
    first = bytearray(4)
    with pytest.raises(ValueError, match=message):
        await store.get_into(keys(2), [first, *second(first)])
    assert first == bytes(4)
    assert await store.get(keys(2)) == [b"abcd", b"efgh"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": "lots"}, ValueError, "capacity"),
        ({"capacity": 0}, ValueError, "at least 1 MiB"),
        ({"capacity": 1.5}, TypeError, "capacity"),
        ({"capacity": "900PiB"}, kvflash.CapacityError, "needs 900 PiB but .* free"),
        ({"stagin": 1}, TypeError, "did you mean staging"),
        ({"deadline_s": 0}, ValueError, "deadline_s"),
        ({"ioengine": "aio"}, ValueError, "ioengine"),
        ({"resize": "no"}, TypeError, "resize"),
        ({"write_back": "false"}, TypeError, "write_back must be True or False.*the quotes"),
        ({"write_back": 1, "ram": "1MiB"}, TypeError, "write_back must be True or False"),
        ({"retention": "null"}, ValueError, "retention cannot be the text 'null'"),
        ({"write_budget": False}, TypeError, "write_budget must be a whole number"),
        ({"ram": None}, TypeError, "ram must be a whole number"),
        ({"policy": None}, TypeError, "policy must be a name"),
        ({"ioengine": ["auto"]}, ValueError, "ioengine must be one of"),
    ],
)
def test_bad_option_creates_nothing(path, options, error, message):
    with pytest.raises(error, match=message):
        kvflash.open_sync(path / "deeper", **options)
    assert not path.exists()


@pytest.mark.parametrize("paths", ["", [], None, 3, ["same", "./same"]])
def test_bad_paths_are_refused(paths):
    with pytest.raises((TypeError, ValueError), match="path"):
        kvflash.open_sync(paths)


@pytest.mark.parametrize(
    ("name", "opened"),
    [("notes.txt", "."), ("kvflash.log", "."), ("file", "file"), ("file", "file/below")],
)
@pytest.mark.parametrize("content", [b"", b"precious" * 2000], ids=["empty", "text"])
def test_path_that_holds_something_else_is_left_alone(tmp_path, name, opened, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kvflash.NotAStoreError):
        kvflash.open_sync(tmp_path / opened, "16MiB")
    assert (os.listdir(tmp_path), (tmp_path / name).read_bytes()) == ([name], content)


def test_another_capacity_is_refused_and_changes_nothing(path):
    kvflash.open_sync(path, "16MiB").close()
    before = log_file(path).read_bytes()
    with pytest.raises(kvflash.CapacityError, match="16 MiB"):
        kvflash.open_sync(path, "32MiB")
    assert log_file(path).read_bytes() == before


def test_store_in_use_is_refused_and_its_owner_goes_on(path):
    with kvflash.open_sync(path, "16MiB") as store:
        with pytest.raises(kvflash.StoreInUseError, match="in use"):
            kvflash.open_sync(path)
        store.put(keys(1), [b"a"])
        store.flush()
        assert store.get(keys(1)) == [b"a"]


async def test_closed_store_refuses_every_call(store):
    await store.close()
    chain, payload = keys(1), [bytearray(1)]
    for call in (store.match, store.get, store.get_prefix, store.delete):
        with pytest.raises(kvflash.StoreClosedError):
            await call(chain)
    for call in (store.put, store.get_into):
        with pytest.raises(kvflash.StoreClosedError):
            await call(chain, payload)
    with pytest.raises(kvflash.StoreClosedError):
        await store.flush()
    for call in (
        lambda: store.put_nowait(chain, payload),
        lambda: store.touch(chain),
        lambda: store.sizes(chain),
        lambda: store.pin(chain).__enter__(),
        lambda: key(0) in store,
        lambda: len(store),
    ):
        with pytest.raises(kvflash.StoreClosedError):
            call()
