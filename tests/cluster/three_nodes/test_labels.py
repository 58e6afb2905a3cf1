"""Usage, quotas and purges across nodes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash.core.labels import pack_labels
from kvflash.core.removals import host_time_ns
from tests.cluster.rig import adapter, fresh
from tests.cluster.three_nodes.support import (
    NAME,
    SIZE,
    gated,
    label_on_each_node,
    on_drives,
    pinned_on_nodes,
    quota_limits,
    store_patched,
)
from tests.server.staging import held_back
from tests.support import KIB, MIB, blocks, eventually


def test_usage_quotas_keep_and_purge_cover_every_node(rig, client, home):
    labels, others = {"tenant": "everywhere"}, label_on_each_node(rig, {"tenant": "other"})
    chain = [*label_on_each_node(rig, labels), *fresh(2)]
    client.put_nowait(chain[3:4], blocks(chain[3:4], SIZE), labels=labels)
    assert kvflash.LabelUsage(labels, 4, 4 * SIZE) in client.usage()
    client.set_quota(labels, "60KiB")
    assert client.quotas() == [kvflash.Quota(labels, 60 * KIB, 40 * KIB)]
    assert [quota_limits(rig, number) for number in range(3)] == [[60 * KIB]] * 3
    client.keep(chain, "1h")
    assert pinned_on_nodes(rig) == [2, 1, 1]
    client.put_nowait(chain[4:], blocks(chain[4:], SIZE), labels=labels)
    assert on_drives(home, chain[2])
    assert client.purge(labels, erase=True) == kvflash.PurgeResult(5, [])
    assert not any(on_drives(home, key) for key in chain)
    assert client.get(chain + others) == [None] * 5 + blocks(others, SIZE)
    client.set_quota(labels, None)
    assert client.quotas() == []


def test_purge_covers_what_another_client_has_staged(client, hasty_with):
    other, labels, chain = hasty_with(1), {"tenant": "staged"}, fresh(1)
    with held_back(other._core._own.core):
        other.put_nowait(chain, [b"a"], labels=labels)
        assert client.purge(labels, erase=True).unreached == []
        assert other.get(chain) == [None]
    other.flush()
    assert client.get(chain) == [None]


def test_put_that_reaches_its_actor_after_a_purge_is_dropped(rig, client):
    labels, chain, sent_ns = {"tenant": "late"}, fresh(1), host_time_ns()
    client.purge(labels)
    put = chain, [[b"a"]], 0, pack_labels(labels), None, True, sent_ns
    assert rig.in_store(0, NAME, lambda node: node.put(*put)[1]) == [kvflash.PutStatus.DROPPED]


@pytest.mark.parametrize("removal", ["purge", "delete"])
def test_removal_waits_for_a_put_that_its_actor_has_begun(rig, outsider, client, tmp_path, removal):
    labels, chain, gate = {"tenant": "begun"}, fresh(1), tmp_path / "gate"
    selected = labels if removal == "purge" else chain
    with store_patched(rig, 0, "put", gated(gate)), ThreadPoolExecutor(2) as threads:
        try:
            putting = threads.submit(outsider.put, chain, [b"a"], labels=labels)
            eventually(lambda: gate.stat().st_size)
            removing = threads.submit(getattr(client, removal), selected)
            with pytest.raises(TimeoutError):
                removing.result(1.5)
        finally:
            gate.unlink()
        assert putting.result() == [kvflash.PutStatus.STORED]
        removing.result()
    assert client.get(chain) == [None]


async def test_calls_on_a_loop_do_not_wait_for_a_frozen_node(rig):
    """One that did would outlast the test's time limit."""
    async with adapter.connect(NAME, deadline_s=3600) as client:
        with rig.frozen(2, NAME):
            chain = fresh(1)
            assert (client.sizes(chain), chain[0] in client) == ([None], False)
            with client.pin(chain):
                assert len(client) >= client.stats().blocks
            for call in client.usage, client.quotas:
                with pytest.raises(kvflash.Error, match=f"no answer from .*{rig.id(2)[:8]}"):
                    call()


def test_quota_that_one_node_refuses_is_set_on_none(rig, client):
    def refusing(call):
        def set_quota(labels, limit):
            if limit is not None:
                raise ValueError("this store may have 1 quotas")

        return set_quota

    with store_patched(rig, 1, "set_quota", refusing), pytest.raises(ValueError, match="may have"):
        client.set_quota({"tenant": "refused"}, MIB)
    assert client.quotas() == []


def test_purge_outlasts_the_deadline_and_names_a_missing_drive(rig, hasty_with, tmp_path):
    labels, gate, hasty = {"tenant": "slow"}, tmp_path / "gate", hasty_with(1)
    label_on_each_node(rig, labels)

    def lacking_a_drive(call):
        return lambda *given, **more: kvflash.PurgeResult(call(*given, **more).blocks, ["/away"])

    hold = gated(gate)
    with (
        store_patched(rig, 1, "purge", lambda call: hold(lacking_a_drive(call))),
        ThreadPoolExecutor(1) as thread,
    ):
        purge = thread.submit(hasty.purge, labels)
        try:
            with pytest.raises(TimeoutError):
                purge.result(1.5)
        finally:
            gate.unlink()
        assert purge.result() == kvflash.PurgeResult(3, [f"{rig.id(1)}:/away"])


def test_frozen_node_is_named_by_a_purge_and_applies_it_later(rig, client, hasty_with):
    labels, hasty = {"tenant": "frozen"}, hasty_with(2)
    chain, later = label_on_each_node(rig, labels), fresh(1)
    with rig.frozen(2, NAME):
        hasty.match(fresh(1))  # Now it is overdue, and is sent nothing.
        assert hasty.purge(labels) == kvflash.PurgeResult(2, [rig.id(2)])
        hasty.put(later, [b"a"], labels=labels)
    eventually(lambda: client.sizes(chain + later) == [None] * 3 + [1])
