"""The stores of three nodes act as one."""

import contextlib

import numpy as np
import pytest

from tests.cluster.rig import PATIENT_S, adapter, fresh
from tests.cluster.three_nodes.support import (
    DROPPED,
    DUPLICATE,
    NAME,
    SIZE,
    STORED,
    put,
    put_on,
    spread,
)
from tests.support import KIB, block, blocks


def test_chain_spread_over_nodes_reads_as_one(rig, client):
    before = len(client)
    chain, (absent,) = spread(rig, client), fresh(1)
    expected = blocks(chain, SIZE)
    assert len(client) == before + 6
    assert (chain[0] in client, absent in client) == (True, False)
    assert client.match([*chain, absent, chain[0]]) == 6
    assert client.sizes([absent, *chain]) == [None] + [SIZE] * 6
    assert client.get([absent, *chain]) == [None, *expected]
    assert client.get_prefix([*chain[:4], absent, chain[5]]) == expected[:4]
    assert not any(view.readonly for view in client.get(chain))
    buffers = [bytearray(SIZE) for _ in range(6)]
    hits = client.get_into([*chain, absent], [None, *buffers[1:], bytearray(1)])
    assert hits == [False, *[True] * 5, False]
    assert buffers == [bytes(SIZE), *expected[1:]]


def test_locate_ranks_nodes_by_their_share_of_the_prefix(rig, client):
    chain = spread(rig, client)
    assert list(client.locate(chain).items()) == [(rig.id(2), 3), (rig.id(1), 2), (rig.id(0), 1)]
    assert client.locate([chain[0], *fresh(1), *chain[2:]]) == {rig.id(1): 1}
    assert client.locate(fresh(2)) == client.locate([]) == {}


def test_put_stays_on_the_node_and_leaves_out_what_a_peer_has(rig, client):
    chain, before = fresh(5), client.stats()
    put_on(rig, 1, chain[1:3])
    statuses = put(client, [*chain, chain[0]])
    assert statuses == [STORED, DUPLICATE, DUPLICATE, STORED, STORED, DUPLICATE]
    assert client.locate(chain) == {rig.id(0): 3, rig.id(1): 2}
    assert client.get([*chain, *fresh(2)]) == [*blocks(chain, SIZE), None, None]
    after = client.stats()
    assert (after.blocks - before.blocks, after.misses - before.misses) == (3, 2)
    assert after.duplicate_blocks - before.duplicate_blocks == 3


@pytest.mark.parametrize("number", [0, 1])
def test_blocks_and_buffers_may_be_pieces_and_tensors(rig, client, number):
    torch = pytest.importorskip("torch")
    chain, tensor = fresh(2), torch.randn(3, 50).bfloat16()
    odd = memoryview(block(chain[0], 1001))[1:]
    given = [[odd, b"", np.arange(6.0).reshape(2, 3)], tensor]
    assert client.put(iter(chain), iter(given)) == [STORED] * 2
    expected = [bytes(odd) + given[0][2].tobytes(), tensor.view(torch.uint8).numpy().tobytes()]
    assert rig.on(number, NAME, lambda there: list(map(bytes, there.get(chain)))) == expected
    pieces, into = (bytearray(7), np.zeros(1041, np.uint8)), torch.zeros_like(tensor)
    assert client.get_into(chain, [pieces, into]) == [True] * 2
    assert (b"".join(pieces), torch.equal(into, tensor)) == (expected[0], True)


async def test_async_client_locates_and_deletes_on_all_nodes(rig):
    chain = fresh(3)
    put_on(rig, 1, chain[:1])
    async with adapter.connect(NAME, deadline_s=PATIENT_S) as client:
        assert await put(client, chain, 1) == [STORED] * 2
        assert await client.get(chain) == blocks(chain, SIZE)
        assert await client.locate(chain) == {rig.id(0): 2, rig.id(1): 1}
        assert await client.delete(chain[1:]) == []


def test_names_reach_the_store_with_their_blocks(rig, client):
    chain = fresh(4)
    put_on(rig, 1, chain[1:2])
    client.submit_put(chain, [b"a", b"b", None, b"d"], names=[b"0", b"1", b"2", b"3"]).result()

    def names(node):
        with contextlib.closing(node._store.watch()) as events:
            return {event.key: event.name for batch in iter(events.take, []) for event in batch}

    assert list(map(rig.in_store(0, NAME, names).get, chain)) == [b"0", None, None, b"3"]


def test_put_nowait_is_bounded_and_readable_at_once(rig):
    chain = fresh(6)
    given = [bytearray(each) for each in blocks(chain, 256 * KIB)]
    with adapter.connect_sync(NAME, deadline_s=PATIENT_S, staging="1100KiB") as client:
        assert client.put_nowait(chain, given) == [STORED] * 4 + [DROPPED] * 2
        given[0][:] = bytes(256 * KIB)
        assert client.get_prefix(chain) == blocks(chain[:4], 256 * KIB)
        client.flush()
        assert client.put_nowait(chain, given[4:], 4) == [STORED] * 2
    seen = rig.on(1, NAME, lambda there: list(map(bytes, there.get(chain))))
    assert seen == blocks(chain, 256 * KIB)


def test_delete_removes_from_every_node_and_from_unsent_puts(rig, client):
    chain = [*spread(rig, client), *fresh(1)]
    client.put_nowait(chain, [b"late"], 6)
    assert client.delete(chain) == []
    client.flush()
    assert client.sizes(chain) == [None] * 7


@pytest.mark.parametrize("use", ["get", "touch", "put", "put_nowait"])
def test_use_on_one_node_keeps_a_chain_on_another_head_last(rig, client, use, monkeypatch):
    monkeypatch.setattr("kvflash.cluster.payload.BATCH_BYTES", 1)
    chain, other, labels = fresh(3), fresh(1), {"tenant": f"order of {use}"}
    for each in (chain, other):
        rig.on(1, NAME, lambda there, keys: there.put(keys, [b"a"] * len(keys), 0, labels), each)
    arguments = ([*chain, *fresh(1)], [b"a"], 3) if use.startswith("put") else (chain,)
    getattr(client, use)(*arguments)
    client.match(chain)  # The node answers it after the touch.
    left = []
    for pages in (3, 2, 1):  # A quota takes the coldest.
        client.set_quota(labels, pages * 4096)
        left.append([size is not None for size in client.sizes(other + chain)])
    client.set_quota(labels, None)
    assert left == [[False, *[True] * count, *[False] * (3 - count)] for count in (3, 2, 1)]
