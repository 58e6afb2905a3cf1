"""An error names an option as its reader would write it."""

import pytest

import kvflash
from kvflash.adapters.backend import Backend, Settings
from kvflash.cli.main import main


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--capacity 32MiB", "leave --capacity out, or pass --resize to"),
        ("--capacity 1KiB", ": --capacity must be at least"),
        ("--ram 1GiB", "neither --ram nor --write-back;"),
    ],
)
def test_command_names_flags(path, capsys, flags, advice):
    kvflash.open_sync(path, "16MiB").close()
    assert main(["serve", str(path), *flags.split()]) == 1
    assert advice in capsys.readouterr().err


def test_path_that_looks_like_an_option_stays_as_it_is(tmp_path, capsys):
    path = tmp_path / "resize=True" / "write_back"
    assert main(["stat", str(path)]) == 1
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize("shared", [False, True], ids=["own error", "server's error"])
def test_engine_gets_json_and_python_gets_keywords(path, shared):
    kvflash.open_sync(path, "16MiB").close()
    with pytest.raises(kvflash.CapacityError, match='pass "resize": true to'):
        Backend(Settings.parse({"path": path, "capacity": "32MiB", "shared": shared}))
    with pytest.raises(kvflash.CapacityError, match="pass resize=True to"):
        kvflash.open_sync(path, "32MiB", shared=shared)


@pytest.mark.parametrize(
    ("option", "advice"),
    [({"write_back": True}, '"ram": "8GiB"'), ({"resize": "yes"}, "true or false, not 'yes'")],
)
def test_engines_bad_option_is_explained_in_json(path, option, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        Settings.parse({"path": path, **option})


def test_store_in_use_names_the_way_to_share_it(path, capsys):
    with kvflash.open_sync(path, "16MiB"):
        assert main(["quota", str(path)]) == 1
        assert 'with --shared (in an engine, "shared": true).' in capsys.readouterr().err
        with pytest.raises(kvflash.StoreInUseError, match='with "shared": true'):
            Backend(Settings.parse({"path": path}))
