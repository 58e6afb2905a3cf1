"""What a release stored opens, whole, in this build. Never change these tests' data."""

import json
import tarfile
from pathlib import Path

import pytest

import kvflash
from kvflash.cli import fsck
from kvflash.cli.main import main
from kvflash.log.layout import FORMAT_VERSION
from tests.compat.make_stores import (
    COMPRESSED_SIZES,
    KEPT_NUMBER,
    QUOTA,
    coded_payload,
    labels_of,
    name_of,
    payload,
)
from tests.support import key, log_file, unplugged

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


@pytest.mark.parametrize("released", range(2, FORMAT_VERSION + 1), indirect=True)
@pytest.mark.parametrize("name", STORES)
def test_labels_names_quota_and_kept_block_read_back(released, name):
    paths, present, _ = described(released, name)
    with kvflash.open_sync(paths) as store:
        sets = [labels_of(number) for number in range(3)]
        usage = {sets.index(row.labels): row.stored_bytes for row in store.usage()}
        assert usage == {i: sum(present[n] for n in present if n % 3 == i) for i in range(3)}
        events = store.watch()
        names = {each.key: each.name for step in iter(events.take, []) for each in step}
        assert names == {key(number): name_of(number) for number in present}
        assert [(quota.labels, quota.limit_bytes) for quota in store.quotas()] == [QUOTA]
        assert store.stats().pinned_bytes == 8192
        store.keep([key(KEPT_NUMBER)], 0)
        assert store.stats().pinned_bytes == 0


@pytest.mark.parametrize("released", range(2, FORMAT_VERSION + 1), indirect=True)
def test_drive_that_was_away_applies_the_purge(released):
    with kvflash.open_sync([released / "purged", released / "away"]) as store:
        missing = [number for number in range(63) if key(number) not in store]
    assert missing == list(range(1, 60, 3))
    raw = log_file(released / "away").read_bytes()
    assert not any(payload(number, 64) in raw for number in missing)


@pytest.mark.parametrize("released", range(2, FORMAT_VERSION + 1), indirect=True)
def test_compressed_blocks_read_back(released):
    numbers = range(len(COMPRESSED_SIZES))
    with kvflash.open_sync(released / "compressed") as store:
        assert store.get(map(key, numbers)) == list(map(coded_payload, numbers))
        assert store.stats().compression_ratio > 1.2


@pytest.mark.parametrize("released", range(3, FORMAT_VERSION + 1), indirect=True)
def test_moved_drive_leads_to_the_other_which_applies_the_deletions(released):
    with kvflash.open_sync(released / "behind") as store:
        assert [number for number in range(60) if key(number) in store] == list(range(1, 60, 2))


@pytest.mark.parametrize("released", range(3, FORMAT_VERSION + 1), indirect=True)
def test_blocks_of_an_aligned_drive_read_back(released):
    assert log_file(released / "aligned").read_bytes()[1 << 20 :][:4096] == payload(0, 4096)
    with kvflash.open_sync(released / "aligned") as store:
        assert store.get(map(key, range(5))) == [payload(number, 600 << 10) for number in range(5)]


def test_one_path_leads_to_the_whole_store_after_its_first_open(released):
    paths, present, _ = described(released, "two drives")
    kvflash.open_sync(paths).close()
    with kvflash.open_sync(paths[1]) as store:
        assert len(store) == len(present)


def test_empty_folder_replaces_no_drive_of_a_released_store(released):
    paths, present, _ = described(released, "two drives")
    with unplugged(Path(paths[1])), kvflash.open_sync(paths) as store:
        assert store.stats().failed_drives == 1
        assert not Path(paths[1]).exists()
    with kvflash.open_sync(paths) as store:
        assert len(store) == len(present)


@pytest.mark.parametrize(("released", "version"), [(1, 1), (2, 2)], indirect=["released"])
@pytest.mark.parametrize("name", STORES)
def test_opening_upgrades_the_format_and_looking_changes_nothing(released, version, name, capsys):
    paths, _, _ = described(released, name)
    logs = [log_file(Path(path)) for path in paths]
    before = [log.read_bytes() for log in logs]
    assert main(["stat", *paths, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format_version"] == version
    assert fsck.main(paths) == 0
    assert [log.read_bytes() for log in logs] == before
    kvflash.open_sync(paths).close()
    assert {log.read_bytes()[at] for log in logs for at in (4, 4 - 4096)} == {3}


def test_adoption_markers_in_its_folders_hinder_no_change_to_a_store(released):
    (left, right), present, _ = described(released, "two drives")
    for path in left, right:
        Path(path, f"kvflash.adopted-{'a' * 32}-by-{'b' * 32}").touch()
    assert main(["resize", left, right, "16MiB"]) == 0
    assert main(["drive", "remove", left, right]) == 0
    assert list(Path(right).iterdir()) == []
    Path(right, "kvflash.adopted-c-by-d").touch()
    assert main(["drive", "add", left, right]) == 0
    with kvflash.open_sync([left, right]) as store:
        assert store.get(map(key, present)) == [payload(*each) for each in present.items()]
