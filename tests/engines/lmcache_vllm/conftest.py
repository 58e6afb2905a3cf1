import os

os.environ.update(
    DO_NOT_TRACK="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
)

import pytest
from vllm.lora.request import LoRARequest

from tests.engines.lmcache_vllm.rig import Engine, Server, documented_transfer, write_model


class Deployment:
    """One LMCache server and one engine at a time, both configured as the docs say."""

    def __init__(self, path, model):
        self._params, self.model = {"path": str(path), "capacity": "32MiB"}, model
        self.server, self._engine = Server(self._params), None

    def start(self, extra=(), transfer=(), **arguments):
        """Another engine, on the same server. `extra` goes into the connector's configuration."""
        self._stop_engine()
        address = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self.server.port}
        transfer = documented_transfer() | dict(transfer)
        transfer["kv_connector_extra_config"] = address | dict(extra)
        self._engine = Engine(self.model, transfer, **arguments)
        return self._engine

    def restart(self, *settings, **arguments):
        """Another server too, so that each hit comes from flash."""
        self.close()
        self.server = Server(self._params)
        return self.start(*settings, **arguments)

    def close(self):
        self._stop_engine()
        self.server.close()

    def _stop_engine(self):
        if engine := self._engine:
            self._engine = None
            try:
                self.server.wait_for_flash()
            finally:
                engine.close()


@pytest.fixture
def site(path, tmp_path):
    write_model(tmp_path / "model", 0.0)
    yield (deployment := Deployment(path, tmp_path / "model"))
    deployment.close()


@pytest.fixture
def lora(tmp_path):
    """Writes a version of the adapter with a number, always under the same name and path."""

    def write(version, number=1, **arguments):
        (folder := tmp_path / f"adapter-{number}").mkdir(exist_ok=True)
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.bin").write_text(version)
        return LoRARequest(folder.name, number, str(folder), **arguments)

    return write
