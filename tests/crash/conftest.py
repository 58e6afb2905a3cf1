import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def memory_path():
    """On tmpfs where there is one, since the simulation decides what is durable."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="kvflash-", dir=parent) as root:
        yield Path(root)
