"""The window of writes beside reads, on a model of drives that this machine does not have."""

import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.fixture(scope="module")
def settle(tmp_path_factory):
    program = tmp_path_factory.mktemp("share") / "check"
    source = Path(__file__).with_name("check_bulk_share.cpp")
    subprocess.run(["c++", "-std=c++17", "-I", ROOT / "native", source, "-o", program], check=True)
    return lambda *drive: [
        *map(float, subprocess.check_output([program, *map(str, drive)]).split())
    ]


@pytest.mark.parametrize("read_gbs, write_gbs", [(5, 0.8), (5, 2.3), (7, 5), (0.7, 0.35), (14, 10)])
def test_reads_and_writes_that_never_pause_both_get_their_share(settle, read_gbs, write_gbs):
    reads, writes, _ = settle(read_gbs, write_gbs, 32)
    assert reads >= 0.5 and writes >= 0.25


def test_lone_reads_keep_the_smallest_window(settle):
    assert settle(5, 2.3, 16)[2] == 1
