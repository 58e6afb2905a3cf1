"""Blocks whose keys name a model but not its weights go to the first model that asks."""

import contextlib
import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvflash
from kvflash.adapters.backend import Adoption, Backend, Scope, Settings
from kvflash.cli.main import main
from kvflash.volume import folders
from tests.engines.released import put_as_released
from tests.faults.conftest import rig  # noqa: F401
from tests.support import PATIENCE_S

EARLIER = Scope("engine", "", model="name")
FIRST, SECOND = (Scope("engine", "", model=weights) for weights in ("first", "second"))


def write_earlier(path, capacity="8MiB"):
    with kvflash.open_sync(path, capacity) as store:
        store.put(EARLIER.keys([b"a"]), [b"earlier"])


def read(path, scope, earlier=EARLIER, **options):
    with contextlib.closing(Backend(Settings.parse({"path": path, **options}))) as backend:
        (found,) = backend.store.get(backend.adopt(scope, earlier).find([b"a"]))
        return found and bytes(found)


@pytest.mark.parametrize("raw", [False, True])
def test_only_the_first_model_ever_reads_earlier_blocks(path, raw, request):
    if raw:
        path = request.getfixturevalue("rig").loop()
        assert main(["format", str(path)]) == 0
    write_earlier(path, None if raw else "8MiB")
    found = [read(path, scope) for scope in (FIRST, SECOND, FIRST, SECOND)]
    assert found == [b"earlier", None, b"earlier", None]


def test_model_of_another_name_does_not_take_the_blocks_from_their_own(path):
    write_earlier(path)
    assert read(path, SECOND, Scope("engine", "", model="other")) is None
    assert read(path, FIRST) == b"earlier"


def test_own_block_comes_before_an_earlier_one(path):
    write_earlier(path)
    with kvflash.open_sync(path) as store:
        store.put(FIRST.keys([b"a"]), [b"own"])
    assert read(path, FIRST) == b"own"


def test_each_drive_remembers_the_adopter(tmp_path):
    drives = [tmp_path / "a", tmp_path / "b"]
    write_earlier(drives)
    assert read(drives, FIRST) == b"earlier"
    assert [read(drive, SECOND) for drive in drives] == [None, None]
    assert read(drives, FIRST) == b"earlier"


def test_nothing_is_adopted_where_that_cannot_be_recorded(path, monkeypatch, caplog):
    def refuse(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_earlier(path)
    monkeypatch.setattr(folders, "sync_directory", refuse)
    assert read(path, FIRST) is None
    assert "No space left" in caplog.text


def test_adopted_blocks_are_announced_to_their_adopter_only(path):
    def announced(scope):
        names = []
        with contextlib.closing(Backend(Settings.parse({"path": path}))) as backend:
            backend.follow(
                scope, lambda _, new, __: names.extend(new), backend.adopt(scope, EARLIER)
            )
        return names

    with kvflash.open_sync(path, "4MiB") as store:
        put_as_released(store, EARLIER, {b"a": b"earlier"})
    assert [announced(scope) for scope in (FIRST, SECOND, FIRST)] == [[b"a"], [], [b"a"]]


def test_of_two_models_that_join_a_shared_store_by_different_drives_one_adopts(tmp_path):
    drives = [tmp_path / "a", tmp_path / "b"]
    write_earlier(drives)
    with kvflash.open_sync(drives, shared=True):
        pairs = zip(drives * 2, (FIRST, SECOND, FIRST, FIRST), strict=True)
        found = [read(drive, scope, shared=True) for drive, scope in pairs]
    assert found == [b"earlier", None, b"earlier", b"earlier"]


@pytest.mark.parametrize("other", [FIRST, SECOND])
def test_clients_that_claim_at_once_all_adopt_only_if_they_are_one_model(path, other, monkeypatch):
    def put_record(self, keys):
        both_have_looked.wait(PATIENCE_S)
        original(self, keys)

    write_earlier(path)
    both_have_looked, original = threading.Barrier(2), Adoption._put_record
    monkeypatch.setattr(Adoption, "_put_record", put_record)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda scope: read(path, scope, shared=True), (FIRST, other)))
    assert found == [b"earlier"] * 2 if other is FIRST else None in found


def test_shared_store_of_labelled_blocks_gets_no_record(path):
    with kvflash.open_sync(path, "4MiB", shared=True) as store:
        store.put(FIRST.keys([b"a"]), [b"own"], labels={"engine": "vllm"})
        assert read(path, FIRST, shared=True) == b"own"
        assert (len(store), folders.adoption_markers(path)) == (1, [])
