import contextlib

import pytest

import kvflash
from kvflash.volume.survey import store_id

node_dirs = pytest.importorskip("kvflash.cluster.node_dirs", exc_type=ModuleNotFoundError)


def claim(paths, user, live="abc"):
    return node_dirs.claim(paths, user, lambda: live)


def test_restarted_store_gets_its_own_directory_and_a_new_node_a_free_one(tmp_path):
    paths = [tmp_path / "x", tmp_path / "y"]
    with claim(paths, "a") as first, claim(paths, "b") as second:
        assert first == (tmp_path / "x/node-0", tmp_path / "y/node-0")
        assert second == (tmp_path / "x/node-1", tmp_path / "y/node-1")
    with claim(paths, "b") as again, claim(paths, "c") as returned:
        assert (again, returned) == (second, first)


def test_directory_held_by_a_stranger_is_refused_and_no_other_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(node_dirs, "_TIMEOUT_S", 0)
    with claim([tmp_path], "stranger"), pytest.raises(kvflash.StoreInUseError, match="another"):
        contextlib.ExitStack().enter_context(claim([tmp_path], "a"))
    assert [path.name for path in tmp_path.iterdir()] == ["node-0.lock"]


def test_existing_store_is_used_where_it_is_by_one_node(path):
    kvflash.open_sync(path, "1MiB").close()
    with claim([path], "a") as paths:
        assert paths == (path,)
        with pytest.raises(kvflash.StoreInUseError, match="another Ray node"), claim([path], "b"):
            pass
    assert len(store_id(paths)) == 32


def test_lost_first_drive_does_not_cost_the_others(tmp_path):
    (tmp_path / "lost").symlink_to(tmp_path / "nowhere")
    with claim([tmp_path / "lost", tmp_path / "sound"], "a") as paths:
        assert paths[1] == tmp_path / "sound/node-0"
    with pytest.raises(kvflash.Error, match=r"cannot open .*lost"), claim([tmp_path / "lost"], "a"):
        pass
