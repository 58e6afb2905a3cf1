"""The identity of a checkpoint, as the engines' adapters put it into their keys."""

import hashlib
import json
import os
import shutil

import pytest

from kvflash.adapters.backend import weights
from kvflash.adapters.backend.weights import UnknownWeightsError, identify
from tests.support import KIB, block, flip_bit, key

WEIGHTS = "model.safetensors"


@pytest.fixture(autouse=True)
def reads(monkeypatch, tmp_path):
    """The names of the files that were read. A file of 64 KiB counts as a large, old one."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(weights, "_MIN_CACHED_BYTES", 64 * KIB)
    monkeypatch.setattr(weights, "_TIMESTAMP_STEP_S", 0)
    names, real = [], weights._hash
    monkeypatch.setattr(weights, "_hash", lambda path: names.append(path.name) or real(path))
    return names


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text('{"rope_theta": 1}')
    (folder / WEIGHTS).write_bytes(block(key(0), 64 * KIB))
    return folder


def test_digest_is_fixed(model):
    (model / WEIGHTS).write_bytes(b"weights")
    digest = "075c36599c46c2b2620a12d85b38cb3dc48be687d235e1acfea38c1eb8bf7002"
    assert identify(str(model)) == digest


def test_copy_with_another_path_time_and_tokenizer_is_the_same(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    os.utime(copy / WEIGHTS, (1, 1))
    for name in ("README.md", "tokenizer.json", "optimizer.pt", "._model.safetensors"):
        (copy / name).write_text("other")
    assert identify(str(copy)) == identify(str(model))


def test_copy_with_other_weight_formats_and_results_is_the_same(model, tmp_path, reads):
    copy = shutil.copytree(model, tmp_path / "copy")
    for name in ("pytorch_model.bin", "consolidated.00.pth", "q4.gguf", "eval_results.json"):
        (copy / name).write_text("other")
    index = {"weight_map": {"w": "pytorch_model.bin"}}
    (copy / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert identify(str(copy)) == identify(str(model))
    assert set(reads) == {WEIGHTS, "config.json"}


@pytest.mark.parametrize(
    ("load_format", "counted"),
    [
        ("auto", {WEIGHTS}),
        ("npcache", {"model.bin"}),
        ("pt", {"model.pt"}),
        ("sharded_state", {WEIGHTS, "model.bin", "model.pt"}),
    ],
)
def test_load_format_picks_the_weights_that_count(model, reads, load_format, counted):
    for name in ("model.bin", "model.pt"):
        (model / name).write_text("weights")
    identify(str(model), load_format=load_format)
    assert set(reads) == {"config.json", *counted}


def test_bin_files_count_where_there_are_no_safetensors(model):
    file = (model / WEIGHTS).rename(model / "pytorch_model.bin")
    before = identify(str(model))
    file.write_text("retrained")
    assert identify(str(model)) != before


@pytest.mark.parametrize("name", ["params.json", "hf_quant_config.json", "adapter_config.json"])
def test_settings_file_makes_another_model(model, name):
    before = identify(str(model))
    (model / name).write_text("{}")
    assert identify(str(model)) != before


@pytest.mark.parametrize(
    "name", [WEIGHTS, "config.json", "trained.safetensors", "modeling.py", "part/1.safetensors"]
)
def test_one_bit_makes_another_model_though_size_and_time_stay(model, name):
    (model / "part").mkdir()
    (model / "a.index.json").write_text(json.dumps({"weight_map": {"w": "part/1.safetensors"}}))
    (file := model / name).write_bytes(block(key(1), 64 * KIB))
    before, status = identify(str(model)), file.stat()
    flip_bit(file, 40_001)
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.touch()
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert identify(str(model)) != before


def test_large_file_is_read_once_unless_it_has_just_been_written(model, reads, monkeypatch):
    assert identify(str(model)) == identify(str(model))
    assert reads.count(WEIGHTS) == 1
    monkeypatch.setattr(weights, "_TIMESTAMP_STEP_S", 600)
    identify(str(model))
    assert reads.count(WEIGHTS) == 2


def test_digests_that_are_damaged_or_cannot_be_saved_change_nothing(model, tmp_path, monkeypatch):
    before = identify(str(model))
    (entry,) = (tmp_path / "cache/kvflash/sha256").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert identify(str(model)) == before
    monkeypatch.setenv("XDG_CACHE_HOME", str(model / "config.json"))
    assert identify(str(model)) == before


def test_hub_model_is_its_snapshot_and_its_blobs_are_read_only_if_edited(model, tmp_path, reads):
    repository = tmp_path / "hub/models--org--name"
    snapshot = shutil.copytree(model, repository / "snapshots/abc")
    blob = repository / "blobs" / hashlib.sha256((model / WEIGHTS).read_bytes()).hexdigest()
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir()
    (repository / "refs/main").write_text("abc")
    os.utime((snapshot / WEIGHTS).rename(blob), (1, 1))
    (snapshot / WEIGHTS).symlink_to(blob)
    found = [identify("org/name", each, str(tmp_path / "hub")) for each in (None, "abc")]
    assert found[0] == found[1] == identify(str(model))
    with pytest.raises(UnknownWeightsError):
        identify("org/name", "def", str(tmp_path / "hub"))
    assert blob.name not in reads
    flip_bit(blob, 0)
    assert identify("org/name", None, str(tmp_path / "hub")) != found[0]


def test_later_part_of_a_gguf_counts(tmp_path):
    for number in (1, 2):
        (last := tmp_path / f"m-0000{number}-of-00002.gguf").write_bytes(b"weights")
    before = identify(first := str(tmp_path / "m-00001-of-00002.gguf"))
    flip_bit(last, 0)
    assert identify(first) != before


def test_weights_that_are_elsewhere_are_unknown(model):
    with pytest.raises(UnknownWeightsError, match="s3://bucket/a are not on this host"):
        identify("s3://bucket/a")
    with pytest.raises(UnknownWeightsError, match="the load format tensorizer"):
        identify(str(model), load_format="tensorizer")


def test_weights_that_cannot_be_read_are_unknown(model, monkeypatch):
    monkeypatch.setattr(weights, "_hash", lambda path: os.read(-1, 1))
    with pytest.raises(UnknownWeightsError, match=f"{model} cannot be read"):
        identify(str(model))
