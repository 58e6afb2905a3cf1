"""A plug-in that runs the tests which start Ray in a pytest of their own, in new namespaces.

Ray leaves threads and signal handlers in its process, and ends it if its node dies. The
namespaces have only loopback, hide any other Ray cluster, and take all of Ray's processes along.
"""

import fcntl
import functools
import json
import os
import secrets
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

REPORTS = os.environ.get("KVFLASH_TEST_REPORTS")
_UNSHARE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
_SET_FLAGS, _UP = 0x8914, 1


def _in_cluster_folder(item):
    return item.nodeid.startswith("tests/cluster/")


def _ours(item):
    return _in_cluster_folder(item) or item.path.name == "test_cluster.py"


def _isolation():
    for command in (_UNSHARE, [*_UNSHARE, "--map-root-user"]) if shutil.which("unshare") else ():
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return [*command, "sh", "-c", '"$@"; exit', "sh"]  # A first process that reaps.
    return []


def _download_model():
    """There is no network inside."""
    import transformers

    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@functools.cache
def _run_inside(session):
    isolation = _isolation()
    if any(map(_in_cluster_folder, session.items)):
        _download_model()
    with tempfile.TemporaryDirectory(prefix="kv") as scratch:  # Short, for Ray's sockets.
        reports = Path(scratch, "reports")
        reports.touch()
        environment = {name: value for name, value in os.environ.items() if name[:4] != "RAY_"} | {
            "KVFLASH_TEST_REPORTS": str(reports),
            "KVFLASH_TEST_ISOLATED": "1" if isolation else "",
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "DO_NOT_TRACK": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        names = [item.nodeid for item in session.items if _ours(item)]
        done = subprocess.run(
            [*isolation, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *names],
            cwd=ROOT,
            env=environment,
            capture_output=True,
            text=True,
        )
        return [json.loads(line) for line in reports.read_text().splitlines()], done


def pytest_collection_modifyitems(items):
    for item in items:
        if _ours(item) and not REPORTS:  # The first waits for all, and the inner run has timeouts.
            item.add_marker(pytest.mark.timeout(0))


def pytest_runtest_setup(item):
    if _ours(item) and not os.environ.get("KVFLASH_TEST_ISOLATED"):
        from kvflash.cluster import membership

        if _foreign_ray(membership):
            pytest.skip("without namespaces, it would join the Ray that runs here")


@functools.cache
def _foreign_ray(membership):
    return bool(membership._running_here())


def pytest_runtest_protocol(item):
    if REPORTS or not _ours(item):
        return None
    hook, (all_data, done) = item.config.hook, _run_inside(item.session)
    reports = [
        hook.pytest_report_from_serializable(config=item.config, data=data)
        for data in all_data
        if data["nodeid"] == item.nodeid
    ]
    if len(reports) < 2:
        output = f"the inner pytest ended early:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", output, "call")]
    hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports:
        if report.skipped:
            report.longrepr = tuple(report.longrepr)
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if REPORTS:
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        with open(REPORTS, "a") as file:
            print(json.dumps(data), file=file)
    return report


if os.environ.get("KVFLASH_TEST_ISOLATED"):
    with socket.socket() as _any:
        fcntl.ioctl(_any, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
