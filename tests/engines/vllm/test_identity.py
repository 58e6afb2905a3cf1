"""Which engines may load each other's chunks."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from kvflash.adapters.backend import Adoption
from kvflash.adapters.vllm import identity
from tests.engines.vllm.rig import CHUNK_BYTES, make_model, prompt
from tests.engines.vllm.test_tier import Gate, eviction_order, fill
from tests.support import flip_bit


@pytest.fixture
def model(tmp_path):
    folder = make_model(tmp_path / "model")
    save_file({"weight": torch.zeros(4)}, Path(folder, "model.safetensors"))
    return folder


def retrain(model):
    """Doing it again gives the first weights back."""
    file = Path(model, "model.safetensors")
    flip_bit(file, file.stat().st_size - 1)


def serve(start, **arguments):
    with start(**arguments) as engine:
        return engine.serve(prompt(1, 2))


def fill_as_released(start, *prompts, **arguments):
    """Under the keys that know only the model's name, which `test_key_derivation_is_fixed` pins."""
    with (
        mock.patch.object(identity, "describe_model", return_value=None),
        mock.patch.object(Adoption, "_claim", return_value=False),
    ):
        fill(start, *prompts, **arguments)


def changing(part, **values):
    return {"adjust": lambda config: vars(getattr(config, part)).update(values)}


def test_settings_of_one_checkpoint_share_a_store_and_no_chunk(start):
    variants = [
        {},
        {"revision": "v2"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"hf_overrides": lambda config: config.update({"rms_norm_eps": 0.2}) or config},
        changing("model_config", quantization="fp8"),
        changing("load_config", load_format="dummy"),
        changing("attention_config", backend="FLASHINFER"),
    ]
    for expected in (0, 2):
        assert [serve(start, **variant) for variant in variants] == [expected] * len(variants)


def test_files_that_change_under_one_name_share_a_store_and_no_chunk(start, model):
    config = Path(model, "config.json")
    original = json.loads(config.read_text())
    for expected in (0, 2):
        for edit in ({}, {"rope_theta": 5.0}):
            config.write_text(json.dumps(original | edit))
            for _ in range(2):
                assert serve(start) == expected
                retrain(model)


def test_copies_of_a_checkpoint_share_chunks(start, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copyfile)
    assert [serve(start, model=each) for each in (model, str(copy))] == [0, 2]


def test_files_count_even_where_vllms_configuration_is_out_of_reach(start, model, caplog):
    with mock.patch.object(identity, "find_engine_config", return_value=None):
        assert [serve(start), serve(start)] == [0, 2]
        retrain(model)
        assert serve(start) == 0
    assert "cannot reach vLLM's configuration" in caplog.text


def test_released_chunks_go_to_the_first_revision_only(start):
    fill_as_released(start, prompt(1, 2), prompt(2, 2))
    fill(start, revision="first")
    assert serve(start, revision="second") == 0
    with start(revision="first") as engine:
        assert engine.serve(prompt(2, 4)) == 2
        assert engine.store.stats().written_bytes == 2 * CHUNK_BYTES
        assert eviction_order(engine)[-4:-2] == engine.keys(prompt(2, 4))[:1:-1]
    with start(revision="first") as engine:
        assert (engine.serve(prompt(1, 2)), engine.serve(prompt(2, 4))) == (2, 4)
    assert start(revision="second").serve(prompt(2, 4)) == 0


def test_adopted_chunk_that_leaves_during_a_store_is_not_written_again(start, monkeypatch):
    fill_as_released(start, prompt(1, 2))
    engine = start({"access_mode": "write"})
    released_keys = eviction_order(engine)
    with Gate(monkeypatch, engine.store, "submit_put") as gate:
        engine.add(prompt(1, 3))
        engine.run_until(gate.reached.is_set)
        engine.store.delete(released_keys)
    engine.settle()
    assert eviction_order(engine) == engine.keys(prompt(1, 3))[2:]
