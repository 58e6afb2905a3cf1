import dataclasses
import hashlib
import struct

import numpy as np
import pytest

from kvflash import Namespace
from tests.support import run_python

SPACE = Namespace("org/name@1", "bfloat16", 4)


def test_keys_follow_the_documented_derivation():
    fields = [b"4", b"org/name@1", b"bfloat16", b"", b"", b"", b"", b""]
    root = b"kvflash/keys/1" + b"".join(struct.pack("<Q", len(f)) + f for f in fields)
    first = hashlib.sha256(hashlib.sha256(root).digest() + struct.pack("<4q", 0, 1, 2, 3)).digest()
    second = hashlib.sha256(first + struct.pack("<4q", 4, 5, 6, 7) + b"image").digest()
    assert SPACE.keys(range(11), extra={1: b"image"}) == [first, second]


def test_key_depends_on_all_tokens_before_it_and_none_after():
    base = SPACE.keys(range(12))
    changed = SPACE.keys([0, 1, 2, 3, 99, *range(5, 12)])
    assert [a == b for a, b in zip(base, changed, strict=True)] == [True, False, False]


@pytest.mark.parametrize("field", ["model", "dtype", "layout", "adapter", "shard", "codec", "salt"])
def test_every_field_changes_the_keys(field):
    assert dataclasses.replace(SPACE, **{field: "x"}).keys(range(4)) != SPACE.keys(range(4))


def test_text_cannot_slide_from_one_field_into_the_next():
    assert Namespace("ab", "c", 1).keys([1]) != Namespace("a", "bc", 1).keys([1])


def test_lists_arrays_and_tensors_give_the_same_keys():
    torch = pytest.importorskip("torch")
    forms = [np.arange(8, dtype=kind) for kind in ("u1", ">i4", "i8")]
    forms += [tuple(range(8)), torch.arange(8), torch.arange(8, dtype=torch.int32)[None]]
    assert all(SPACE.keys(form) == SPACE.keys(list(range(8))) for form in forms)


def test_prompt_shorter_than_a_block_has_no_keys():
    assert SPACE.keys([]) == SPACE.keys([1, 2, 3]) == []


@pytest.mark.parametrize(
    ("tokens", "extra", "error"),
    [
        ("text", None, TypeError),
        ([1.5], None, TypeError),
        ([1 << 70], None, TypeError),
        ([[1], [2]], None, ValueError),
        (range(8), {2: b"x"}, ValueError),
        (range(8), {0: "x"}, TypeError),
    ],
)
def test_bad_tokens_or_extra_data_are_refused(tokens, extra, error):
    with pytest.raises(error):
        SPACE.keys(tokens, extra)


@pytest.mark.parametrize("fields", [("", "f", 1), ("m", "f", 0), ("m", 16, 1), ("m", "f", 1.0)])
def test_bad_namespace_is_refused(fields):
    with pytest.raises((TypeError, ValueError)):
        Namespace(*fields)


def test_salt_stays_out_of_logs():
    assert "secret" not in repr(Namespace("m", "f", 1, salt="secret"))


def test_importing_kvflash_does_not_import_torch():
    assert run_python("print('torch' in sys.modules)").stdout == "False\n"
