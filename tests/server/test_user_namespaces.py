"""Who gets in when a user namespace shows all the users that it does not map as one."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kvflash
from kvflash.cli.main import main
from tests.faults.rig import Rig
from tests.server.rig import client_process, is_served_by, running, serving
from tests.server.test_access import GROUP, OTHER, OWNER, join_as
from tests.support import MIB, eventually, needs_root, python_command

pytestmark = needs_root
NOBODY = 65534
# In each of these, the host's root is the only user that is mapped.
AS_ROOT = ["unshare", "--user", "--map-root-user"]
AS_NOBODY = ["unshare", "--user", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]
SERVE = [sys.executable, "-m", "kvflash", "serve"]
JOINS = """
    try:
        with kvflash.open_sync(sys.argv[1], shared=True) as store:
            print("hits", readable(store, [0]))
    except kvflash.Error as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def _needs_user_namespaces():
    if subprocess.run([*AS_NOBODY, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a user namespace here")


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as parent:  # Only root can reach `tmp_path`.
        os.chmod(parent, 0o755)
        (path := Path(parent, "kv")).mkdir()
        path.chmod(0o777)
        yield path


@pytest.fixture
def device(tmp_path):
    with contextlib.ExitStack() as undo:
        loop = Rig(tmp_path, undo).loop(16 * MIB)
        assert main(["format", str(loop)]) == 0
        yield loop


@contextlib.contextmanager
def serving_in(namespace, path, *flags):
    with running([*namespace, *SERVE, path, *flags]) as server:
        eventually(lambda: is_served_by(path, server.pid))
        yield


def join_in(namespace, path):
    command = [*namespace, *python_command(JOINS, path)]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def test_unmapped_user_is_not_the_unmapped_owner_of_the_folder(folder):
    os.chown(folder, OWNER, OWNER)
    with serving_in(AS_ROOT, folder, "--capacity=8MiB"):
        (folder / "kvflash.sock").chmod(0o777)
        assert f"does not let user {NOBODY} in" in join_as(folder, OTHER, OTHER)
        assert join_in(AS_ROOT, folder) == "hits []"


def test_server_that_runs_as_the_overflow_user_lets_in_only_that_user(folder):
    kvflash.open_sync(folder, "8MiB").close()
    assert join_in(AS_NOBODY, folder) == "hits []"  # It starts the server.
    with serving_in(AS_NOBODY, folder):
        assert join_in(AS_NOBODY, folder) == "hits []"
        assert "permission denied" in join_as(folder, OTHER, OTHER)
        (folder / "kvflash.sock").chmod(0o777)
        assert f"does not let user {NOBODY} in" in join_as(folder, OTHER, OTHER)


def test_overflow_group_cannot_be_the_group_that_gets_in(folder):
    command = [*AS_NOBODY, *SERVE, folder, "--capacity=8MiB", f"--group={NOBODY}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert (done.returncode, "does not map" in done.stderr) == (1, True)
    assert list(folder.iterdir()) == []


def test_nobody_is_an_ordinary_owner_outside_a_user_namespace(folder):
    os.chown(folder, NOBODY, NOBODY)
    with serving(folder, "--capacity=8MiB"):
        assert join_as(folder, NOBODY, GROUP) == "hits []"


def test_unmapped_user_is_refused_at_the_socket_of_a_raw_device(device):
    with serving_in(AS_NOBODY, device):
        assert f"does not let user {NOBODY} in" in join_as(device, OTHER, OTHER)


def test_client_does_not_trust_an_unmapped_server_of_a_raw_device(device):
    source = """
        import socket
        from pathlib import Path
        from kvflash.server.sockets import identity
        os.setuid(int(sys.argv[2]))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\\0kvflash/device/{identity(Path(sys.argv[1]))}")
            listener.listen()
            print(flush=True); input()
    """
    with client_process(source, device, OTHER) as other_server:
        other_server.stdout.readline()
        assert f"belongs to another user ({NOBODY})" in join_in(AS_NOBODY, device)
