"""Joins and leaves a Ray cluster, and starts a local one if there is none.

All use of Ray's private names is in this file.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import node, ray_constants, services, state
from ray.job_config import JobConfig

from kvflash.core.errors import Error
from kvflash.core.versions import warn_if_untested

NAMESPACE = "kvflash"
_LOCAL_LABEL = "kvflash-local"
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# The head gets this process's sys.path, or `python -c` would prefer the working directory.
_HEAD = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from kvflash.cluster.membership import run_local_head; run_local_head()"
)
_SHUTDOWN_TIMEOUT_S = 20

_lock = threading.Lock()
_user_pid: int | None = None
_own_job: Any = None


class _Job(JobConfig):
    """A job whose workers import from the working directory only if this process does.

    Ray puts that directory first on their path, where a clone of kvflash would hide the installed
    package.
    """

    def _serialize(self) -> Any:
        own = {os.path.abspath(entry) for entry in sys.path}
        self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if entry in own]
        return super()._serialize()


def join(*, or_start: bool = False) -> bool:
    """Joins the running Ray cluster, unless this process has. False if there is none."""
    global _user_pid
    warn_if_untested("ray")
    if _user_pid not in (None, os.getpid()) and ray.is_initialized():
        raise Error("a process forked from one that uses Ray cannot use it; spawn it instead")
    with _lock:
        address = os.environ.get("RAY_ADDRESS", "")
        proxy: Any = ray.util.client.ray
        if proxy.is_connected() or ("://" in address and not ray.is_initialized()):
            raise Error("a ray:// address gives this process no node; run it on a Ray node")
        if not ray.is_initialized():
            if address or _running_here():
                _init()
            elif or_start:
                with _local_head():
                    _init()
            else:
                return False
        _user_pid = os.getpid()
        return True


def leave_if_idle() -> None:
    """Leaves a cluster that kvflash started, once it has no stores. The last user sees it end."""
    with _lock:
        context = ray.get_runtime_context()
        ours = any(_LOCAL_LABEL in each["Labels"] for each in live_nodes())
        if not ours or context.get_job_id() != _own_job or _has_stores():
            return
        address = context.gcs_address
        is_last = _driver_count() <= 2  # This process and the head are drivers.
        ray.shutdown()
        give_up = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while is_last and address in _running_here() and time.monotonic() < give_up:
            time.sleep(0.1)


def live_nodes() -> list[dict[str, Any]]:
    return [each for each in ray.nodes() if each["Alive"]]  # type: ignore[no-untyped-call]


def own_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def find_actor(name: str) -> Any:
    """None if there is no such actor."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, NAMESPACE)
    return None


def omit_dashboard() -> None:
    """Keeps the heads that this process starts from running any part of Ray's dashboard.

    With the dashboard and usage reports both off, Ray still runs a part of them, which asks the
    clouds' metadata addresses where it is.
    """
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def run_local_head() -> None:
    """Runs a cluster of one node for as long as it has stores or drivers.

    It waits for the drivers too, since Ray kills the processes of a node that shuts down.
    """
    omit_dashboard()
    ray.init(
        "local",
        include_dashboard=False,
        log_to_driver=False,
        labels={_LOCAL_LABEL: "1"},
        job_config=_Job(),
    )
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdin.read()  # Until the process that started this one has joined, or died.
    while _has_stores() or _driver_count() > 1:
        time.sleep(0.5)
    ray.shutdown()


@contextlib.contextmanager
def _local_head() -> Iterator[None]:
    with tempfile.TemporaryFile("w+") as log:
        head = subprocess.Popen(
            [sys.executable, "-P", "-c", _HEAD, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | _LOOPBACK_ONLY,
            start_new_session=True,
        )
        threading.Thread(target=head.wait, name="kvflash-reaper", daemon=True).start()
        assert head.stdin and head.stdout
        with head.stdin, head.stdout:
            if b"ready\n" not in head.stdout:
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise Error(f"cannot start a local Ray cluster: {cause}")
            yield


def _init() -> None:
    global _own_job
    # Otherwise Ray swaps a loopback address for the machine's outer one, where nothing listens.
    flag, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("auto", log_to_driver=False, logging_level=logging.ERROR, job_config=_Job())
    except ray.exceptions.AuthenticationError as error:
        raise Error(
            f"cannot join Ray, which has not accepted this process's token: {error}"
        ) from error
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise Error(  # Before 2.61, Ray reports a rejected token as a failure to connect.
            f"cannot join Ray: {error}; check RAY_ADDRESS, that this machine runs a Ray node, "
            "and that this process has the cluster's token"
        ) from error
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = flag
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaced the program's own handler.
    _own_job = ray.get_runtime_context().get_job_id()


def _running_here() -> frozenset[str]:
    """The addresses of the clusters that have a node on this machine."""
    find: Any = services.find_gcs_addresses
    find.cache_clear()
    return frozenset(find())


def _has_stores() -> bool:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return any(actor["namespace"] == NAMESPACE for actor in actors)


def _driver_count() -> int:
    return sum(not job["IsDead"] for job in state.jobs())  # type: ignore[no-untyped-call]
