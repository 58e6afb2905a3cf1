import contextlib
import functools

import pytest

import kvflash
from tests.faults.rig import DEADLINE_S, Rig


@pytest.fixture
def rig(tmp_path):
    with contextlib.ExitStack() as undo:
        yield Rig(tmp_path, undo)


@pytest.fixture
def open_drives(ioengine):
    """`kvflash.open_sync` with a short deadline, once for each engine."""
    return functools.partial(kvflash.open_sync, ioengine=ioengine, deadline_s=DEADLINE_S)
