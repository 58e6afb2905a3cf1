"""Actors, servers and nodes that are killed, and return."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash.log.files import SOCKET_NAME
from tests.cluster.rig import control, fresh
from tests.cluster.three_nodes.support import (
    NAME,
    SIZE,
    folder_of,
    label_on_each_node,
    on_drives,
    put,
    put_on,
    quota_limits,
)
from tests.support import KIB, MIB, blocks, eventually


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
            eventually(lambda: list(map(hasty.get, chains)) == expected)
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
