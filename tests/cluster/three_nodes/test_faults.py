"""Nodes that are frozen or late, or that damage or lose blocks."""

import asyncio

import numpy as np
import pytest

import kvflash
from tests.cluster.rig import PATIENT_S, adapter, fresh
from tests.cluster.three_nodes.support import (
    DROPPED,
    NAME,
    SIZE,
    STORED,
    gated,
    put,
    put_on,
    spread,
    store_patched,
)
from tests.support import block, blocks, eventually


def test_future_gives_up_on_a_frozen_node_at_the_deadline(rig, client, hasty_with):
    chain, hasty = spread(rig, client), hasty_with(2)
    with rig.frozen(2, NAME), hasty.submit_lease(chain).result(PATIENT_S / 2) as lease:
        assert lease.sizes == [SIZE] * 3 + [None] * 3
    eventually(lambda: not any(rig.stats(n, NAME).pinned_bytes for n in range(3)))


def test_block_damaged_between_nodes_is_a_miss(rig, client, monkeypatch, caplog):
    from kvflash.cluster import reader

    chain = fresh(3)
    put_on(rig, 1, chain)

    def flipping(buffer):
        arrived = np.frombuffer(buffer, np.uint8).copy()
        arrived[77] ^= arrived.tobytes() == block(chain[1], SIZE)
        return arrived

    monkeypatch.setattr(reader, "flat", flipping)
    assert client.get(chain) == [block(chain[0], SIZE), None, block(chain[2], SIZE)]
    assert client.get_prefix(chain) == blocks(chain[:1], SIZE)
    assert "damaged on its way" in caplog.text


@pytest.mark.parametrize("ending", ["deadline", "cancellation"])
async def test_late_answer_does_not_land_in_the_callers_buffer(rig, tmp_path, ending):
    chain, gate, buffer = fresh(1), tmp_path / "gate", bytearray(SIZE)
    put_on(rig, 1, chain)
    async with adapter.connect(NAME, deadline_s=1 if ending == "deadline" else PATIENT_S) as client:
        with store_patched(rig, 1, "get", gated(gate)):
            read = asyncio.create_task(client.get_into(chain, [buffer]))
            while not gate.stat().st_size:  # The loop runs while the call waits.
                assert not read.done()
                await asyncio.sleep(0.01)
            if ending == "deadline":
                assert await read == [False]
            else:
                read.cancel()
                await asyncio.wait([read])
            gate.unlink()
        while await client.get(chain) == [None]:
            await asyncio.sleep(0.05)
    assert buffer == bytes(SIZE)


def test_frozen_node_is_asked_once_loses_only_its_blocks_and_returns(
    rig, client, hasty_with, monkeypatch, caplog
):
    from kvflash.cluster.links import Link

    chain, asked, send = spread(rig, client), [], Link.send
    expected, hasty = blocks(chain, SIZE), hasty_with(2)

    def counting(link, *arguments, **options):
        asked.append(link.label)
        return send(link, *arguments, **options)

    with rig.frozen(2, NAME), monkeypatch.context() as patch:
        patch.setattr(Link, "send", counting)
        for _ in range(10):
            assert hasty.get(chain) == expected[:3] + [None] * 3
            assert put(hasty, fresh(1)) == [STORED]
        assert hasty.delete(chain[2:]) == [rig.id(2)]
    assert sum(rig.id(2)[:8] in label for label in asked) == 1
    assert caplog.text.count("has not answered") == 1
    eventually(lambda: hasty.get(chain) == [*expected[:2], None, *expected[3:]])


def test_frozen_own_store_drops_puts_and_peers_still_serve(rig, client, hasty):
    chain = spread(rig, client)
    with rig.frozen(0, NAME, server=True):
        assert put(hasty, fresh(2)) == [DROPPED] * 2
        assert hasty.get_prefix(chain) == blocks(chain[:2], SIZE)
        assert hasty.stats().failed_drives == 1
    eventually(lambda: hasty.match(chain) == 6)


def test_loss_that_another_client_heard_of_first_still_fails_the_flush(rig, outsider, client):
    put(outsider, fresh(1))
    rig.in_store(0, NAME, lambda node: node._store._core.transport.durability.note_lost_blocks(1))
    assert client.delete(fresh(1))
    with pytest.raises(kvflash.DriveError, match="may not be durable"):
        outsider.flush()
    outsider.flush()
