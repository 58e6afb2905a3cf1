import asyncio
import contextlib
import gc
import json
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.io.waiting import BlockingWaiter
from kvflash.log.files import SOCKET_NAME
from tests.cluster.rig import PATIENT_S, Rig, adapter, control, fresh, ray
from tests.support import KIB, MIB, block, blocks, eventually, run_python

STORED, DUPLICATE, DROPPED = kvflash.PutStatus
NAME, CAPACITY, SIZE = "three", 64 * MIB, 20_000


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster") / "kv"


@pytest.fixture(scope="module")
def rig(home):
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Rig(patch)) as rig:
        adapter.start(home, CAPACITY, name=NAME, staging="1MiB")
        yield rig


@pytest.fixture
def client(rig):
    with adapter.connect_sync(NAME, deadline_s=PATIENT_S) as client:
        yield client


@pytest.fixture
def hasty(rig):
    with adapter.connect_sync(NAME, deadline_s=1) as client:
        yield client


@pytest.fixture
def outsider(rig, monkeypatch, caplog):
    """A client to which its node's folder looks empty, as in another container."""
    from kvflash.adapters.ray import own_store

    def store_id(paths, real=own_store.store_id):
        return None if hidden.is_set() else real(paths)

    (hidden := threading.Event()).set()
    monkeypatch.setattr(own_store, "store_id", store_id)
    monkeypatch.setattr(own_store, "_RETRY_S", 3600)
    with adapter.connect_sync(NAME, deadline_s=PATIENT_S) as client:
        hidden.clear()
        assert "go through Ray" in caplog.text
        yield client


def folder_of(rig, number):
    return Path(rig.in_store(number, NAME, lambda node: node._open[1].paths[0]))


def put(client, chain, start=0, size=SIZE):
    return client.put(chain, blocks(chain[start:], size), start)


def put_on(rig, number, chain, start=0, size=SIZE):
    def there(client):
        return client.put(chain, blocks(chain[start:], size), start)

    return rig.on(number, NAME, there)


def spread(rig, client):
    """A chain with 2 blocks on node 1, then 1 here, then 3 on node 2."""
    chain = fresh(6)
    statuses = put_on(rig, 1, chain[:2]) + put(client, chain[:3], 2) + put_on(rig, 2, chain, 3)
    assert statuses == [STORED] * 6
    return chain


@contextlib.contextmanager
def store_patched(rig, number, method, wrap):
    """A fault: that node's store has `wrap(the method)` in the method's place."""
    rig.in_store(number, NAME, lambda n: setattr(n._store, method, wrap(getattr(n._store, method))))
    try:
        yield
    finally:
        rig.in_store(number, NAME, lambda node: delattr(node._store, method))


def gated(path):
    """Holds calls, and counts them in `path`'s length, until `path` is removed."""
    path.touch()

    def wrap(call):
        def held(*arguments, **options):
            with contextlib.suppress(FileNotFoundError):
                os.truncate(path, path.stat().st_size + 1)
            while path.exists():
                time.sleep(0.01)
            return call(*arguments, **options)

        return held

    return wrap


def label_on_each_node(rig, labels):
    """A flushed block on each node."""
    chain = fresh(3)
    for number, key in enumerate(chain):

        def there(client, key=key):
            client.put([key], [block(key, SIZE)], labels=labels)
            client.flush()

        rig.on(number, NAME, there)
    return chain


def on_drives(home, key):
    files = [path for path in home.glob("node-*/**/*") if path.is_file()]
    return any(block(key, SIZE)[:64] in path.read_bytes() for path in files)


def quota_limits(rig, number):
    return rig.in_store(number, NAME, lambda node: [quota.limit_bytes for quota in node.quotas()])


def pinned_on_nodes(rig):
    return [rig.stats(number, NAME).pinned_bytes // (20 * KIB) for number in range(3)]


def test_nodes_of_one_machine_get_a_directory_each(rig, home, capsys):
    assert main(["cluster", "status", "--name", NAME, "--json"]) == 0
    nodes = json.loads(capsys.readouterr().out)["nodes"]
    assert {node["node_id"] for node in nodes} == {rig.id(n) for n in range(3)}
    assert sorted(node["paths"] for node in nodes) == [[f"{home}/node-{n}"] for n in range(3)]
    assert {(n["state"], n["stats"]["capacity_bytes"]) for n in nodes} == {("serving", CAPACITY)}


def test_actors_and_servers_run_at_the_priority_of_their_node(rig):
    supervisor = control.find_supervisor(NAME)
    pids = [ray.get(supervisor.__ray_call__.remote(lambda _: os.getpid()))]
    pids += [pid_of(n, NAME) for pid_of in (rig.store_pid, rig.server_pid) for n in range(3)]
    assert [os.getpriority(os.PRIO_PROCESS, pid) for pid in pids] == [os.nice(0)] * 7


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


def test_chain_on_the_own_node_needs_no_ray(rig, client, monkeypatch):
    from kvflash.adapters.ray.links import Link

    chain, asked, send, buffer = fresh(3), [], Link.send, bytearray(SIZE)
    expected = blocks(chain, SIZE)

    def noting(link, method, *arguments, **options):
        if not threading.current_thread().name.startswith("kvflash-store"):  # Housekeeping.
            asked.append(method)
        return send(link, method, *arguments, **options)

    monkeypatch.setattr(Link, "send", noting)
    assert put(client, chain[:2]) == [STORED] * 2
    assert client.put_nowait(chain, expected) == [DUPLICATE, DUPLICATE, STORED]
    assert put(client, chain) == [DUPLICATE] * 3
    client.flush()
    assert client.get(chain) == client.get_prefix(chain) == expected
    with client.submit_lease(chain).result() as lease:
        assert (lease.sizes, client.match(chain)) == ([SIZE] * 3, 3)
        assert client.submit_get_into(chain, [None, None, buffer]).result() == [False, False, True]
    assert (buffer, asked) == (expected[2], ["sizes"] * 2)  # The first put, to each peer.


def test_other_processes_of_the_host_share_the_nodes_store(rig, client):
    ours, theirs = fresh(1), fresh(1)
    put(client, ours)
    with kvflash.open_sync(folder_of(rig, 0), shared=True) as engine:
        assert engine.get(ours) == blocks(ours, SIZE)
        put(engine, theirs)
    assert rig.on(1, NAME, lambda there: bytes(there.get(theirs)[0])) == block(theirs[0], SIZE)


def test_client_that_cannot_join_its_nodes_store_goes_through_the_actor(rig, outsider, client):
    chain, buffer = [*spread(rig, outsider), *fresh(3)], bytearray(SIZE)
    expected = blocks(chain, SIZE)
    assert outsider.put_nowait(chain[:7], expected[5:7], 5) == [STORED] * 2
    statuses = outsider.submit_put(chain, [expected[7], None], 7, names=[b"a", b"b"]).result()
    assert (statuses, put(outsider, chain)) == ([STORED, DUPLICATE], [DUPLICATE] * 8 + [STORED])
    outsider.flush()
    assert outsider.get(chain) == client.get(chain) == expected
    assert (outsider.get_into(chain[2:3], [buffer]), buffer) == ([True], expected[2])
    assert outsider.locate(chain) == {rig.id(0): 5, rig.id(2): 3, rig.id(1): 2}
    assert len(outsider) == len(client)
    with outsider.submit_lease(chain).result() as lease:
        assert lease.sizes == [SIZE] * 9
    eventually(lambda: pinned_on_nodes(rig) == [0, 0, 0])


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


def test_lease_and_futures_reach_every_node(rig, client):
    chain, buffers = spread(rig, client), [bytearray(SIZE) for _ in range(6)]
    with client.submit_lease([*chain, *fresh(1)]).result() as lease:
        assert lease.sizes == [SIZE] * 6 + [None]
        assert [rig.stats(n, NAME).pinned_bytes // (20 * KIB) for n in range(3)] == [1, 2, 3]
        assert client.submit_get_into(chain, buffers).result() == [True] * 6
    assert buffers == blocks(chain, SIZE)
    eventually(lambda: not any(rig.stats(n, NAME).pinned_bytes for n in range(3)))


def test_future_gives_up_on_a_frozen_node_at_the_deadline(rig, client, hasty):
    chain = spread(rig, client)
    with rig.frozen(2, NAME), hasty.submit_lease(chain).result(20) as lease:
        assert lease.sizes == [SIZE] * 3 + [None] * 3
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


def test_failing_housekeeping_step_does_not_stop_the_others(rig, client, monkeypatch):
    ticked = threading.Event()
    monkeypatch.setattr(client._core._pins, "tick", lambda: 1 / 0)
    monkeypatch.setattr(client._core._cluster, "tick", ticked.set)
    assert ticked.wait(PATIENT_S)


def test_close_lets_a_read_with_a_skipped_key_finish(rig, client, tmp_path):
    put_on(rig, 1, chain := fresh(2))
    with store_patched(rig, 1, "get", gated(gate := tmp_path / "gate")):
        read = client.submit_get_into(chain, [None, bytearray(SIZE)])
        client._core.begin_close()
        gate.unlink()
        assert read.result() == [False, True]


def test_large_copy_holds_up_no_other_future(rig, client, monkeypatch):
    from kvflash.adapters.ray import session

    chain, buffer, fill = fresh(1), bytearray(2 * MIB), session.fill
    copying, finish = threading.Event(), threading.Event()
    put_on(rig, 1, chain, size=2 * MIB)
    monkeypatch.setattr(
        session, "fill", lambda *given: (copying.set(), finish.wait(), fill(*given))
    )
    read = client.submit_get_into(chain, [buffer])
    try:
        assert copying.wait(PATIENT_S)
        assert client.submit_put(fresh(1), [b"block"]).result(PATIENT_S) == [STORED]
    finally:
        finish.set()
    assert (read.result(), buffer) == ([True], block(chain[0], 2 * MIB))


def test_names_reach_the_store_with_their_blocks(rig, client):
    chain = fresh(4)
    put_on(rig, 1, chain[1:2])
    client.submit_put(chain, [b"a", b"b", None, b"d"], names=[b"0", b"1", b"2", b"3"]).result()

    def names(node):
        with contextlib.closing(node._store.watch()) as events:
            return {event.key: event.name for batch in iter(events.take, []) for event in batch}

    assert list(map(rig.in_store(0, NAME, names).get, chain)) == [b"0", None, None, b"3"]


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


def test_quota_that_one_node_refuses_is_set_on_none(rig, client):
    def refusing(call):
        def set_quota(labels, limit):
            if limit is not None:
                raise ValueError("this store may have 1 quotas")

        return set_quota

    with store_patched(rig, 1, "set_quota", refusing), pytest.raises(ValueError, match="may have"):
        client.set_quota({"tenant": "refused"}, MIB)
    assert client.quotas() == []


def test_purge_outlasts_the_deadline_and_names_a_missing_drive(rig, hasty, tmp_path):
    labels, gate = {"tenant": "slow"}, tmp_path / "gate"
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


def test_frozen_node_is_named_by_a_purge_and_applies_it_later(rig, client, hasty):
    labels = {"tenant": "frozen"}
    chain, later = label_on_each_node(rig, labels), fresh(1)
    with rig.frozen(2, NAME):
        hasty.match(fresh(1))  # Now it is overdue, and is sent nothing.
        assert hasty.purge(labels) == kvflash.PurgeResult(2, [rig.id(2)])
        hasty.put(later, [b"a"], labels=labels)
    eventually(lambda: client.sizes(chain + later) == [None] * 3 + [1])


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
    monkeypatch.setattr("kvflash.adapters.ray.payload.BATCH_BYTES", 1)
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


def test_pins_outlast_their_lease_but_not_their_client(rig, client):
    chain = spread(rig, client)

    with client.pin(chain), client.pin(chain[:1]):
        assert pinned_on_nodes(rig) == [1, 2, 3]
    assert pinned_on_nodes(rig) == [0, 0, 0]

    def pin_briefly(there):
        from kvflash.adapters.ray import pins

        pins.LEASE_S = 2
        (held := there.pin(chain)).__enter__()
        return held

    visitor = rig.new_visitor(1)
    ray.get(visitor.hold.remote(NAME, pin_briefly))
    rig.in_store(1, NAME, lambda n: setattr(n, "seen", [(x, x.ends_s) for x in n._leases.values()]))
    eventually(lambda: rig.in_store(1, NAME, lambda n: any(x.ends_s > t + 2 for x, t in n.seen)))
    eventually(lambda: pinned_on_nodes(rig) == [1, 2, 3])
    ray.kill(visitor)
    eventually(lambda: pinned_on_nodes(rig) == [0, 0, 0])


def test_block_damaged_between_nodes_is_a_miss(rig, client, monkeypatch, caplog):
    from kvflash.adapters.ray import reader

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
    async with adapter.connect(NAME, deadline_s=1) as client:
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
    rig, client, hasty, monkeypatch, caplog
):
    from kvflash.adapters.ray.links import Link

    chain, asked, send = spread(rig, client), [], Link.send
    expected = blocks(chain, SIZE)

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


def test_killed_actor_and_server_restart_with_their_blocks_and_pins_and_flush_tells(
    rig, client, outsider
):
    flushed = fresh(2)
    put(client, flushed)
    client.flush()
    for each in (client, outsider):
        put(each, fresh(1))
    with client.pin(flushed):
        for pid in (rig.store_pid(0, NAME), rig.server_pid(0, NAME)):
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: client.get(flushed) == outsider.get(flushed) == blocks(flushed, SIZE))
        eventually(lambda: client.stats().pinned_bytes == 2 * 20 * KIB)
    for each, message in ((client, "without a flush"), (outsider, "may not be durable")):
        with pytest.raises(kvflash.DriveError, match=message):
            each.flush()
        each.flush()


def test_loss_that_another_client_heard_of_first_still_fails_the_flush(rig, outsider, hasty):
    put(outsider, fresh(1))
    rig.in_store(0, NAME, lambda node: node._store._core._durability.note_lost_blocks(1))
    assert hasty.delete(fresh(1))
    with pytest.raises(kvflash.DriveError, match="may not be durable"):
        outsider.flush()
    outsider.flush()


def test_prefix_computed_on_one_node_is_restored_on_another(rig, client):
    pytest.importorskip("transformers")

    def generate(store):
        import transformers

        from kvflash.adapters.transformers import CachedModel

        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        text = "The quick brown fox jumps over the lazy dog. " * 7
        inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        model = CachedModel(transformers.AutoModelForCausalLM.from_pretrained(name), store)
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = model.generate(**inputs, max_new_tokens=4, **options)
        logits = [each.float().numpy().tobytes() for each in output.logits]
        return model.report.cached_tokens, output.sequences.tolist(), logits

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(rig.on, 1, NAME, generate)
        import kvflash.adapters.transformers  # noqa: F401  (It takes seconds, so do it meanwhile.)
    cached, *computed = first.result()
    hits = rig.stats(1, NAME).flash_hits
    assert (cached, generate(client)) == (0, (64, *computed))
    assert rig.stats(1, NAME).flash_hits == hits + 2


def test_process_joins_by_itself_from_a_thread_and_its_exit_flushes(rig, client):
    chain = fresh(2)
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from kvflash.adapters.ray import connect_sync
        client = ThreadPoolExecutor().submit(connect_sync, sys.argv[1], deadline_s=30).result()
        chain = list(map(bytes.fromhex, sys.argv[2:]))
        if not os.fork():
            with pytest.raises(kvflash.Error, match="fork"):
                connect_sync(sys.argv[1])
            os._exit(0)
        assert os.wait()[1] == 0
        client.put_nowait(chain, blocks(chain, 1000))
    """
    run_python(source, NAME, *(key.hex() for key in chain))
    assert client.get(chain) == blocks(chain, 1000)


def test_mistakes_in_starting_name_their_cause_and_harm_nothing(rig, client, home, capsys):
    adapter.start(home, name=NAME, staging="1MiB")
    with pytest.raises(kvflash.Error, match="another value of capacity; stop it first"):
        adapter.start(home, 2 * CAPACITY, name=NAME, staging="1MiB")
    with pytest.raises(TypeError, match="did you mean ram"):
        adapter.start(home, rams="1GiB")
    with pytest.raises(ValueError, match="letters"):
        adapter.connect("a/b")
    with pytest.raises(kvflash.Error, match="no cluster named 'other'"):
        adapter.connect_sync("other")
    assert main(["cluster", "stop", "--name", "other"]) == 1
    assert "no cluster named 'other'" in capsys.readouterr().err
    with pytest.raises(kvflash.CapacityError):
        adapter.start(home.with_name("huge"), "900TiB", name="other")
    with pytest.raises(control.NotRunningError):
        control.survey("other")
    assert put(client, fresh(1)) == [STORED]


def test_node_killed_under_load_returns_with_its_blocks_and_what_it_missed(
    rig, client, hasty, home
):
    size, ending, dead_id = 128 * KIB, threading.Event(), rig.id(2)
    dead_socket = folder_of(rig, 2) / SOCKET_NAME
    chains = [fresh(8) for _ in range(3)]
    put(client, chains[0], size=size)
    put_on(rig, 1, chains[1], size=size)
    put_on(rig, 2, chains[2], size=size)
    expected = [blocks(chain, size) for chain in chains]
    labels, later, rounds = {"tenant": "away"}, fresh(1), [0] * 3
    purged = label_on_each_node(rig, labels)
    client.set_quota({"tenant": "lifted"}, 2 * MIB)

    def load(number):
        choices = random.Random(number)
        while not ending.is_set():
            which, buffers = choices.randrange(3), [bytearray(size) for _ in range(8)]
            with hasty.pin(chains[which]):
                hits = hasty.get_into(chains[which], buffers)
            for hit, buffer, right in zip(hits, buffers, expected[which], strict=True):
                assert buffer == (right if hit else bytes(size))
            hasty.put_nowait(fresh(1), [b"block"])
            hasty.locate(chains[which])
            rounds[number] += 1

    def more_rounds():
        goals = [count + 5 for count in rounds]
        eventually(lambda: any(w.done() for w in workers) or all(map(int.__ge__, rounds, goals)))

    with ThreadPoolExecutor(3) as threads:
        workers = [threads.submit(load, number) for number in range(3)]
        try:
            more_rounds()
            rig.kill_node(2, NAME)
            more_rounds()
            eventually(lambda: list(map(hasty.get, chains)) == [*expected[:2], [None] * 8])
            eventually(lambda: "away" in {member.state for member, _ in control.survey(NAME)})
            eventually(lambda: not dead_socket.exists())  # Its server has ended.
            assert client.delete(fresh(1)) == [dead_id]
            assert client.purge(labels, erase=True) == kvflash.PurgeResult(2, [dead_id])
            client.set_quota({"tenant": "lifted"}, None)
            client.set_quota(labels, MIB)
            client.put(later, [b"a"], labels=labels)
            assert on_drives(home, purged[2])
            rig.add_node()
            eventually(lambda: list(map(hasty.get, chains)) == expected, 60)
            assert hasty.sizes(purged) == [None] * 3
            more_rounds()
        finally:
            ending.set()
    assert [worker.exception() for worker in workers] == [None] * 3
    assert client.delete(fresh(1)) == []
    assert (client.match(later), on_drives(home, purged[2])) == (1, False)
    assert [quota_limits(rig, number) for number in range(3)] == [[MIB]] * 3
    client.set_quota(labels, None)
    assert client.locate(chains[2]) == {rig.id(2): 8}
    assert sorted(path.name for path in home.glob("*/")) == ["node-0", "node-1", "node-2"]


def test_clients_miss_after_stop_and_hit_again_after_start(rig, client, home):
    chain = spread(rig, client)
    client.put_nowait(chain := [*chain, *fresh(1)], blocks(chain[6:], SIZE), 6)
    rig.in_store(1, NAME, lambda node: node._store._core._durability.note_lost_blocks(1))
    with pytest.raises(kvflash.DriveError, match=rig.id(1)[:8]):
        adapter.stop(NAME)
    assert not list(home.glob(f"*/{SOCKET_NAME}"))
    client.flush()
    assert len(client.purge({"tenant": "nobody"}).unreached) == 3
    assert client.get(chain) == [None] * 7
    assert put(client, fresh(1)) == [DROPPED]
    with kvflash.open_sync(home / "node-0") as store:
        assert any(store.sizes(chain))
        store.set_quota({"tenant": "saved"}, MIB)
    adapter.start(home, name=NAME, staging="1MiB")
    eventually(lambda: client.get(chain) == blocks(chain, SIZE))
    eventually(lambda: [quota_limits(rig, number) for number in range(3)] == [[MIB]] * 3)
    eventually(lambda: client._core._own.core)
