import os

import pytest

import kvflash
from tests.support import keys, log_file


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": "lots"}, ValueError, "capacity"),
        ({"capacity": 0}, ValueError, "at least 1 MiB"),
        ({"capacity": 1.5}, TypeError, "capacity"),
        ({"capacity": "900PiB"}, kvflash.CapacityError, "needs 900 PiB but .* free"),
        ({"stagin": 1}, TypeError, "did you mean staging"),
        ({"deadline_s": 0}, ValueError, "deadline_s"),
        ({"ioengine": "aio"}, ValueError, "ioengine"),
        ({"resize": "no"}, TypeError, "resize"),
        ({"write_back": "false"}, TypeError, "write_back must be True or False.*the quotes"),
        ({"write_back": 1, "ram": "1MiB"}, TypeError, "write_back must be True or False"),
        ({"retention": "null"}, ValueError, "retention cannot be the text 'null'"),
        ({"write_budget": False}, TypeError, "write_budget must be a whole number"),
        ({"ram": None}, TypeError, "ram must be a whole number"),
        ({"policy": None}, TypeError, "policy must be a name"),
        ({"ioengine": ["auto"]}, ValueError, "ioengine must be one of"),
    ],
)
def test_bad_option_creates_nothing(path, options, error, message):
    with pytest.raises(error, match=message):
        kvflash.open_sync(path / "deeper", **options)
    assert not path.exists()


@pytest.mark.parametrize("paths", ["", [], None, 3, ["same", "./same"]])
def test_bad_paths_are_refused(paths):
    with pytest.raises((TypeError, ValueError), match="path"):
        kvflash.open_sync(paths)


@pytest.mark.parametrize(
    ("name", "opened"),
    [("notes.txt", "."), ("kvflash.log", "."), ("file", "file"), ("file", "file/below")],
)
@pytest.mark.parametrize("content", [b"", b"precious" * 2000], ids=["empty", "text"])
def test_path_that_holds_something_else_is_left_alone(tmp_path, name, opened, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(kvflash.NotAStoreError):
        kvflash.open_sync(tmp_path / opened, "16MiB")
    assert (os.listdir(tmp_path), (tmp_path / name).read_bytes()) == ([name], content)


def test_another_capacity_is_refused_and_changes_nothing(path):
    kvflash.open_sync(path, "16MiB").close()
    before = log_file(path).read_bytes()
    with pytest.raises(kvflash.CapacityError, match="16 MiB"):
        kvflash.open_sync(path, "32MiB")
    assert log_file(path).read_bytes() == before


def test_store_in_use_is_refused_and_its_owner_goes_on(path):
    with kvflash.open_sync(path, "16MiB") as store:
        with pytest.raises(kvflash.StoreInUseError, match="in use"):
            kvflash.open_sync(path)
        store.put(keys(1), [b"a"])
        store.flush()
        assert store.get(keys(1)) == [b"a"]
