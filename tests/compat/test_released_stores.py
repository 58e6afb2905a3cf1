"""What a release stored opens, whole, in this build. Never change these tests' data."""

import json
import tarfile
from pathlib import Path

import pytest

import kvflash
from kvflash.adapters.backend import Backend, Settings
from kvflash.cli import fsck
from kvflash.cli.main import main
from kvflash.log.layout import FORMAT_VERSION
from tests.compat.make_stores import NAMES, SCOPE, payload
from tests.support import key

STORES = ["closed", "killed", "two drives"]


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def released(request, tmp_path):
    with tarfile.open(Path(__file__).parent / f"stores-v{request.param}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # New in 3.11.4.
        archive.extractall(tmp_path)
    return tmp_path


def described(released, name):
    store = json.loads((released / "contents.json").read_text())[name]
    present = {int(number): size for number, size in store["present"].items()}
    return [str(released / path) for path in store["paths"]], present, store["absent"]


@pytest.mark.parametrize("name", STORES)
def test_every_block_reads_back_and_no_other_returns(released, name, ioengine):
    paths, present, absent = described(released, name)
    for _ in range(2):
        with kvflash.open_sync(paths, ioengine=ioengine) as store:
            assert len(store) == len(present) > 50
            assert store.get(map(key, present)) == [payload(*each) for each in present.items()]
            assert not any(store.get(map(key, absent)))


@pytest.mark.parametrize("name", STORES)
def test_released_store_takes_new_blocks_and_compacts(released, name):
    paths, present, _ = described(released, name)
    with kvflash.open_sync(paths) as store:
        for number in range(2000, 2100):
            store.put([key(number)], [payload(number, 60000)])
            store.touch([key(1004)])
    with kvflash.open_sync(paths) as store:
        expected = [payload(1004, present[1004]), payload(2099, 60000)]
        assert store.get([key(1004), key(2099)]) == expected


@pytest.mark.parametrize("name", STORES)
def test_fsck_finds_every_block_sound(released, name, capsys):
    paths, present, _ = described(released, name)
    assert fsck.main([*paths, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["blocks"] == len(present)
    assert main(["stat", *paths, "--json"]) == 0
    drives = json.loads(capsys.readouterr().out)["drives"]
    assert all(drive["segment_bytes"] < present[1004] for drive in drives)
    assert all(drive["clean"] == (name != "killed") for drive in drives)


def test_engine_finds_the_names_of_its_blocks(released):
    backend, events = Backend(Settings.parse({"path": released / "catalog"})), []
    backend.open_catalog(SCOPE, lambda *event: events.append(event))
    backend.close()
    assert events == [(True, NAMES, [10, 20])]
