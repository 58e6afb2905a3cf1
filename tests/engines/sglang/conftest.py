import os
import sys
from pathlib import Path

import pytest
import torch

os.environ["DO_NOT_TRACK"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# SGLang builds its page hash with the ninja of this environment.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

try:
    import torchvision
except RuntimeError:
    # SGLang imports torchvision, whose wheel loads its operators only beside a CUDA build of torch
    # and insists that these two exist. Nothing here calls them.
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")
    import torchvision  # noqa: F401


@pytest.fixture
def start(path):
    """Starts a rank on this test's path. All are stopped at the end. Sharing is opt-in here."""
    from tests.engines.sglang.scheduler import Scheduler

    started = []

    def start(*flags, options=None, **keywords):
        options = {"path": str(path), "capacity": "16MiB", "shared": False, **(options or {})}
        started.append(Scheduler(flags, options, **keywords))
        return started[-1]

    yield start
    for scheduler in started:
        scheduler.stop()
