"""Leases, pins and futures across nodes."""

import gc
import threading

import pytest

import kvflash
from kvflash.io.waiting import BlockingWaiter
from tests.cluster.rig import PATIENT_S, fresh, ray
from tests.cluster.three_nodes.support import (
    NAME,
    SIZE,
    STORED,
    gated,
    pinned_on_nodes,
    put,
    put_on,
    spread,
    store_patched,
)
from tests.support import KIB, MIB, block, blocks, eventually


def test_lease_and_futures_reach_every_node(rig, client):
    chain, buffers = spread(rig, client), [bytearray(SIZE) for _ in range(6)]
    with client.submit_lease([*chain, *fresh(1)]).result() as lease:
        assert lease.sizes == [SIZE] * 6 + [None]
        assert [rig.stats(n, NAME).pinned_bytes // (20 * KIB) for n in range(3)] == [1, 2, 3]
        assert client.submit_get_into(chain, buffers).result() == [True] * 6
    assert buffers == blocks(chain, SIZE)
    eventually(lambda: not any(rig.stats(n, NAME).pinned_bytes for n in range(3)))


def test_lease_that_its_own_node_answers_does_not_wait_for_a_peer(rig, client):
    put(client, chain := fresh(2))
    with rig.frozen(1, NAME), client.submit_lease(chain).result(PATIENT_S / 2) as lease:
        assert lease.sizes == [SIZE] * 2


@pytest.mark.parametrize("ending", ["collected", "interrupted"])
def test_lease_that_nobody_can_release_ends(rig, client, ending):
    chain = spread(rig, client)
    eventually(lambda: pinned_on_nodes(rig) == [0, 0, 0])
    if ending == "collected":
        future = client.submit_lease(chain)
        assert (future.result().sizes, pinned_on_nodes(rig)) == ([SIZE] * 6, [1, 2, 3])
        del future
    else:

        class Interrupted(BlockingWaiter):
            async def wait(self, future, timeout_s):
                future.result()
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            client._core.lease(kvflash._native.Chain(chain), Interrupted()).send(None)
    eventually(lambda: gc.collect() >= 0 and pinned_on_nodes(rig) == [0, 0, 0])


def test_close_lets_a_read_with_a_skipped_key_finish(rig, client, tmp_path):
    put_on(rig, 1, chain := fresh(2))
    with store_patched(rig, 1, "get", gated(gate := tmp_path / "gate")):
        read = client.submit_get_into(chain, [None, bytearray(SIZE)])
        client._core.begin_close()
        gate.unlink()
        assert read.result() == [False, True]


def test_large_copy_holds_up_no_other_future(rig, client, monkeypatch):
    from kvflash.cluster import reader

    chain, buffer, fill = fresh(1), bytearray(2 * MIB), reader.fill
    copying, finish = threading.Event(), threading.Event()
    put_on(rig, 1, chain, size=2 * MIB)
    monkeypatch.setattr(reader, "fill", lambda *given: (copying.set(), finish.wait(), fill(*given)))
    read = client.submit_get_into(chain, [buffer])
    try:
        assert copying.wait(PATIENT_S)
        assert client.submit_put(fresh(1), [b"block"]).result(PATIENT_S) == [STORED]
    finally:
        finish.set()
    assert (read.result(), buffer) == ([True], block(chain[0], 2 * MIB))


def test_pins_outlast_their_lease_but_not_their_client(rig, client):
    chain = spread(rig, client)

    with client.pin(chain), client.pin(chain[:1]):
        assert pinned_on_nodes(rig) == [1, 2, 3]
    assert pinned_on_nodes(rig) == [0, 0, 0]

    def pin_briefly(there):
        from kvflash.cluster import pins

        pins.LEASE_S = 2
        (held := there.pin(chain)).__enter__()
        return held

    visitor = rig.new_visitor(1)
    ray.get(visitor.hold.remote(NAME, pin_briefly))
    rig.in_store(1, NAME, lambda n: setattr(n, "seen", [(x, x.ends_s) for x in n._pins.values()]))
    eventually(lambda: rig.in_store(1, NAME, lambda n: any(x.ends_s > t + 2 for x, t in n.seen)))
    eventually(lambda: pinned_on_nodes(rig) == [1, 2, 3])
    ray.kill(visitor)
    eventually(lambda: pinned_on_nodes(rig) == [0, 0, 0])
