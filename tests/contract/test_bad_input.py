"""Misuse raises at once, also from a call that gives a future, and changes nothing."""

import numpy as np
import pytest

from tests.contract.implementations import KEYS_AND_BLOCKS, KEYS_ONLY
from tests.support import MIB, key, keys


@pytest.mark.parametrize(
    ("chain", "payload", "start", "error", "message"),
    [
        ([key(0), b"short"], [b"a", b"b"], 0, ValueError, r"keys\[1\] must be 32 bytes long"),
        (["0" * 32], [b"a"], 0, TypeError, "not str"),
        (key(0), [b"a"], 0, TypeError, "list of 32-byte keys"),
        (None, [b"a"], 0, TypeError, "list of 32-byte keys"),
        (keys(2), [b"a"], 0, ValueError, "1 blocks for the 2 keys"),
        (keys(2), [b"a"] * 3, -1, ValueError, "start"),
        (keys(1), [], 2, ValueError, "start must be from 0 to 1"),
        (keys(1), [b"a"], 0.0, TypeError, "integer"),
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
    # pytest escapes a backslash again when test_cluster.py collects this a second time.
    ids=lambda value: value.replace("\\", "") if isinstance(value, str) else "",
)
def test_bad_put_stores_nothing(store, chain, payload, start, error, message):
    with pytest.raises(error, match=message):
        store.put(chain, payload, start)
    with pytest.raises(error, match=message):
        store.put_nowait(chain, payload, start)
    if message != "not NoneType":  # To this call, None is a gap.
        with pytest.raises(error, match=message):
            store.submit_put(chain, payload, start)
    assert (len(store), store.stats().staged_bytes) == (0, 0)


def test_strided_or_meta_tensor_is_refused(store):
    torch = pytest.importorskip("torch")
    for tensor, message in [(torch.ones(2, 3).T, "strided"), (torch.ones(2, device="meta"), "CPU")]:
        with pytest.raises(ValueError, match=message):
            store.put(keys(1), [tensor])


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
def test_bad_buffer_is_refused_before_anything_is_read(store, second, message):
    store.put(keys(2), [b"abcd", b"efgh"])
    first = bytearray(4)
    with pytest.raises(ValueError, match=message):
        store.get_into(keys(2), [first, *second(first)])
    with pytest.raises(ValueError, match=message):
        future = store.submit_get_into(keys(2), [first, *second(first)])
        assert "its block" in message  # Only a wrong size may take a lookup to find.
        future.result()
    assert first == bytes(4)
    assert store.get(keys(2)) == [b"abcd", b"efgh"]


@pytest.mark.parametrize(
    ("chain", "error", "message"),
    [
        (key(0), TypeError, "list of 32-byte keys"),
        ({key(0)}, TypeError, "list of 32-byte keys"),
        ([b"short"], ValueError, "32 bytes long"),
        ([None], TypeError, "NoneType"),
        ([1], TypeError, "int"),
    ],
    ids=["bare", "set", "short", "none", "number"],
)
def test_bad_keys_are_refused_by_every_call(store, chain, error, message):
    store.put(keys(1), [b"a"])
    for name in KEYS_ONLY:
        with pytest.raises(error, match=message):
            getattr(store, name)(chain)
    for name in KEYS_AND_BLOCKS:
        with pytest.raises(error, match=message):
            getattr(store, name)(chain, [bytearray(1)])
    with pytest.raises(TypeError, match="str"):
        store.__contains__("text")
    assert store.get(keys(1)) == [b"a"]
