"""A page pool above a real cluster's client."""

import asyncio

import pytest

from tests.cluster.rig import PATIENT_S, adapter
from tests.cluster.three_nodes.support import NAME
from tests.paged.rig import BLOCK_BYTES, assert_holds, exact, fill, make_pool

A, B = list(range(17)), list(range(100, 117))  # Four blocks and a token.


def test_evicted_and_flushed_blocks_come_back_bit_for_bit(client, monkeypatch):
    monkeypatch.setattr("kvflash.paged.stager.BATCH_BYTES", 3 * BLOCK_BYTES)
    pool = make_pool(5, client)
    for tokens in (A, B):
        fill(pool, tokens).close()
    pool.flush()
    for reader, tokens in ((pool, A), (make_pool(4, client), B)):
        assert_holds(reader.open(tokens), exact(tokens[:16]))
        assert reader.stats().store_hits == 4


def test_an_asyncio_client_is_refused(client):
    async def make():
        async with adapter.connect(NAME, deadline_s=PATIENT_S) as asynchronous:
            make_pool(4, asynchronous)

    with pytest.raises(TypeError, match=r"connect_sync, not Client"):
        asyncio.run(make())
