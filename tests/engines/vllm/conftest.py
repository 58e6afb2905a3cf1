import contextlib
import os

import pytest

os.environ.update(
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.engines.vllm.rig import make_model

    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model, path):
    """Starts an engine from the documented configuration, with this test's path."""
    from tests.engines.vllm.rig import Engine

    with contextlib.ExitStack() as running:

        def start(tier=None, **arguments):
            tier = {"path": str(path), "capacity": "32MiB", **(tier or {})}
            tier = {k: v for k, v in tier.items() if v is not None or k == "shared"}
            return running.enter_context(Engine(arguments.pop("model", model), tier, **arguments))

        yield start
