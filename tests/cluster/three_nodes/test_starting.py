"""Starting and stopping the stores."""

import json
import os

import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.log.files import SOCKET_NAME
from tests.cluster.rig import PATIENT_S, adapter, control, fresh, node_actor, ray
from tests.cluster.three_nodes.support import (
    CAPACITY,
    DROPPED,
    NAME,
    SIZE,
    STORED,
    put,
    quota_limits,
    spread,
)
from tests.support import MIB, blocks, eventually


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


def test_clients_miss_after_stop_and_hit_again_after_start(rig, client, home):
    chain = spread(rig, client)
    client.put_nowait(chain := [*chain, *fresh(1)], blocks(chain[6:], SIZE), 6)
    rig.in_store(1, NAME, lambda node: node._store._core.transport.durability.note_lost_blocks(1))
    # The sockets go only if the client has left before its node stops waiting for that.
    rig.in_store(0, NAME, lambda _: setattr(node_actor, "_LEAVING_TIMEOUT_S", PATIENT_S))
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
    client.set_quota({"tenant": "saved"}, None)
