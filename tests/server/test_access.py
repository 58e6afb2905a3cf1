"""Who gets in. The users and groups are numbers that no account has."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.server.rig import client_process, kill_server, serving, shared
from tests.support import fill, needs_root

pytestmark = needs_root
OWNER, OTHER, GROUP = 61_001, 61_002, 61_003
# It changes user only after its imports, as this Python may lie where others cannot read.
JOINS_AS = """
    import kvflash.client.shared.transport
    user, group, *groups = map(int, sys.argv[2:])
    os.setgroups(groups), os.setgid(group), os.setuid(user)
    try:
        with kvflash.open_sync(sys.argv[1], shared=True) as store:
            fill(store, [os.getpid()])
            print("hits", readable(store, [0]))
    except kvflash.Error as error:
        print(error)
"""


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # Only root can reach `tmp_path`.
        os.chmod(folder, 0o755)
        yield Path(folder, "kv")


def join_as(path, *ids):
    with client_process(JOINS_AS, path, *ids) as client:
        return client.stdout.read().strip()


def test_another_user_is_refused_even_if_the_modes_would_let_it_in(path):
    with shared(path, "8MiB") as store:
        assert "permission denied" in join_as(path, OTHER, OTHER)
        for each in (path, path / "kvflash.sock"):
            each.chmod(0o777)
        assert f"does not let user {OTHER} in" in join_as(path, OTHER, GROUP)
        assert len(store) == 0


def test_member_of_the_group_may_not_change_the_store(path):
    source = JOINS_AS.replace("shared=True", "'16MiB', shared=True, resize=True")
    with serving(path, "--capacity", "8MiB", "--group", str(GROUP)), shared(path) as store:
        with client_process(source, path, OTHER, GROUP) as client:
            assert "only root and the owner" in client.stdout.read()
        assert store.stats().capacity_bytes == 8 << 20


def test_member_of_the_group_starts_no_server_and_joins_the_next(path):
    source = JOINS_AS.replace(
        """            print("hits", readable(store, [0]))""",
        """            started = []
            sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(1))
            print("joined", flush=True)
            eventually(lambda: not readable(store, [0]))
            print("misses", flush=True)
            eventually(lambda: readable(store, [0]))
            print("started", len(started))""",
    )
    flags = "--capacity", "8MiB", "--group", str(GROUP)
    with serving(path, *flags) as server:
        with shared(path) as store:
            fill(store, [0])
        with client_process(source, path, OTHER, GROUP) as client:
            assert client.stdout.readline() == "joined\n"
            server.terminate()
            assert client.stdout.readline() == "misses\n"
            with serving(path, *flags):
                assert client.stdout.readline() == "started 0\n"


def test_owner_gets_in_when_root_has_started_the_server(path):
    path.mkdir(0o700)
    os.chown(path, OWNER, OWNER)
    with shared(path, "8MiB") as store:
        fill(store, [0])
        assert join_as(path, OWNER, OWNER) == "hits [0]"


def test_only_the_named_group_gets_in_and_also_after_a_kill(path):
    with serving(path, "--capacity", "8MiB", "--group", str(GROUP)), shared(path) as store:
        fill(store, [0])
        assert join_as(path, OTHER, GROUP) == "hits [0]"
        assert join_as(path, OTHER, OTHER, *range(50_000, 50_300), GROUP) == "hits [0]"
        assert "permission denied" in join_as(path, OTHER, OTHER)
        kill_server(store)
        assert join_as(path, OTHER, OTHER, GROUP) == "hits [0]"
