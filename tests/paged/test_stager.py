"""`HostStager`: overlap, the bound on host memory, and what the store learns of a chain."""

import contextlib
import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest
import torch

import kvflash
from kvflash.paged import Layout, Plane
from kvflash.paged.stager import HostStager
from tests.support import blocks, keys

# Integers, since random bytes would hold NaN as floats.
LAYOUT = Layout((Plane(1, 128, torch.int32),) * 2, 4, "cpu")
SIZE, CHAIN = LAYOUT.block_bytes, keys(10)


@pytest.fixture
def kv(path, monkeypatch):
    monkeypatch.setattr("kvflash.paged.stager.BATCH_BYTES", 2 * SIZE)
    with kvflash.open_sync(path, "8MiB") as store:
        store.put(CHAIN, blocks(CHAIN, SIZE))
        store.flush()
        yield store


def test_the_next_batch_is_read_during_a_copy_and_two_buffers_serve_all(kv, monkeypatch):
    submit, chains, submitted, addresses, got = kv.submit_get_into, [], [], set(), []
    monkeypatch.setattr(kv, "submit_get_into", lambda k, b: chains.append(k) or submit(k, b))

    def decode(rows, batch):
        submitted.append(len(chains))
        addresses.add(rows.data_ptr())
        got.extend(row.tobytes() for row in rows.numpy())

    positions = [0, 2, 3, 5, 6, 8, 9]
    assert HostStager(kv, LAYOUT, 10, depth=2).read(CHAIN, positions, decode) == 7
    assert got == blocks([CHAIN[n] for n in positions], SIZE)
    assert (submitted, len(addresses), chains) == ([2, 3, 4, 4], 2, [CHAIN] * 4)


def test_a_miss_returns_only_after_the_read_ahead_has_ended(kv, monkeypatch):
    kv.delete(CHAIN[1:2])
    slow = Future()
    reads = iter([kv.submit_get_into, lambda *_: slow])
    monkeypatch.setattr(kv, "submit_get_into", lambda *arguments: next(reads)(*arguments))
    finish = threading.Timer(0.1, slow.set_result, [[]])
    stager = HostStager(kv, LAYOUT, 10, depth=2)
    assert stager.read(CHAIN, range(10), lambda *_: finish.start()) == 1
    assert slow.done()


def test_an_error_is_raised_only_after_the_side_streams_copies_have_ended(kv, monkeypatch):
    side = Mock()
    monkeypatch.setattr("kvflash.paged.stager._side_stream", lambda device: side)
    monkeypatch.setattr("kvflash.paged.stager.on_stream", contextlib.nullcontext)
    stager = HostStager(kv, LAYOUT, 10, depth=2, model_stream=Mock())
    with pytest.raises(ZeroDivisionError):
        stager.read(CHAIN, range(10), lambda *_: 1 / 0)
    assert side.synchronize.call_count == 1
    with pytest.raises(ValueError, match="planes"):
        stager.write(CHAIN, range(1), [], {})
    assert side.synchronize.call_count == 2
