import contextlib
import os
import re
from pathlib import Path

import pytest

from kvflash.io.device import Opener
from tests.support import MIB

THREADS = Path("/proc/self/task")


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="this kernel does not count I/O")
@pytest.mark.parametrize(("offset", "requests"), [(MIB, 2), (MIB + 4096, 3)])
def test_writes_are_cut_at_each_mib_of_the_drive(tmp_path, offset, requests):
    others = set(THREADS.iterdir())
    with contextlib.closing(Opener("threads").open(tmp_path / "file", create=True)) as device:
        device.resize(4 * MIB)
        device.write([offset], data := os.urandom(2 * MIB))
        counts = [(thread / "io").read_text() for thread in set(THREADS.iterdir()) - others]
        assert sum(int(re.search(r"syscw: (\d+)", each)[1]) for each in counts) == requests
        assert device.read([offset], 2 * MIB)[0] == data
