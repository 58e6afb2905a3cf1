"""Keys as releases derived them. A change here would turn every stored block into a miss."""

from types import SimpleNamespace

import torch

from kvflash import Namespace
from kvflash.adapters.backend import Scope
from kvflash.adapters.transformers import fingerprint
from kvflash.adapters.transformers.fingerprint import Snapshot
from kvflash.adapters.transformers.identity import Identity
from tests.adapters.models import tiny


def test_chain_of_a_plain_namespace():
    keys = Namespace("org/name@revision", "bfloat16", 4).keys(range(9))
    assert [key.hex() for key in keys] == [
        "c4962b83c7e85ecc7456963b6f6a5076fe59c2232a51aa7df2593745d1e897cc",
        "aaee0e34730b51db08f6a64144b0a0d8e86afc8b3301d03c6fd1a88802864a12",
    ]


def test_chain_with_every_field_and_extra_data():
    fields = {"layout": "l", "adapter": "a", "shard": "0/2", "codec": "fp8", "salt": "sécret"}
    keys = Namespace("m", "float32", 2, **fields).keys([2**40, -1, 7, 0], extra={1: b"image"})
    assert keys[1].hex() == "8dc5ce874e51a0c85e93b52f986461285b869a77f825fbfd81f9165b9ab6faf9"


def test_key_of_an_engines_block():
    key = Scope("engine", "tenant", dtype="bfloat16", shard=[0, 2]).key(b"name")
    assert key.hex() == "b66529cefe8ee23d331ece4fde6707d7f9c8b6ef2f299cbb6124e7070e4d3279"


def test_fingerprint_of_a_model(monkeypatch):
    class Model(torch.nn.Module):
        pass

    monkeypatch.setattr(fingerprint.transformers, "__version__", "5.27.0")
    Model.__qualname__ = "Model"
    model = Model()
    del model.training
    model.config = SimpleNamespace(to_dict=lambda: {"layers": 1}, _attn_implementation="sdpa")
    model.scale, model.weight = 0.5, torch.nn.Parameter(torch.arange(6.0).view(2, 3))
    snapshot = Snapshot(model)
    assert snapshot.weights() == "7db20f4e9a80c799f33a15a6e69d15fdbc7864f997ce9460ea6c525841881184"
    assert snapshot.settings == "c624a6ec31d520bfc2a39f4f696630454c8d4609ba48c5b4e2b61cac2bb28ed6"


def test_namespace_of_a_model():
    snapshot = Snapshot(model := tiny())
    assert Identity(model, 32, "salt").current()[0] == Namespace(
        f"weights:{snapshot.weights()} settings:{snapshot.settings}",
        "float32",
        32,
        layout="cpu:layer,kv,head,token,channel:2x8xtorch.float32,2x8xtorch.float32,2x8xtorch.float32,2x8xtorch.float32",
        salt="salt",
    )
