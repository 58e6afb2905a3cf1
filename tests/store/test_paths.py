import os
from pathlib import Path

import pytest

import kvflash
from kvflash.adapters.backend.settings import Settings
from kvflash.cli.main import main
from tests.support import fill, readable

MISREAD = {
    "file://{0}/kv": "URL",
    "s3://bucket/kv": "URL",
    "user@host:/kv": "remote path",
    "D:\\kv": "remote path",
    "$NVME/kv": "variable",
    "${{NVME}}/kv": "variable",
    "{0}/$USER/kv": "variable",
    "%NVME%/kv": "variable",
    "a,b": "several paths",
    "{0}/a,{0}/b": "several paths",
    "{0}/a:{0}/b": "several paths",
    "{0}/a {0}/b": "several paths",
    '["{0}/a"]': "several paths",
    "{0}/nvme*/kv": "pattern",
    "{0}/nvme{{0,1}}": "pattern",
    '"{0}/kv"': "quotes",
    "{0}/kv\n": "white space",
    "./a:./b": "several paths",
    "disk={0}/kv": "option's name",
    "\u201c{0}/kv\u201d": "quotes",
    "\ufeff{0}/kv": "white space",
    "~nobody-of-this-name/kv": "unknown home",
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("form", "cause"), MISREAD.items())
def test_path_as_other_tiers_take_it_is_refused(tmp_path, form, cause):
    text = form.format(tmp_path)
    for given in (text, Path(text), ["plain", text]):
        with pytest.raises(ValueError, match=cause):
            kvflash.open_sync(given, "4MiB")
    with pytest.raises(ValueError, match=f"kvflash: .*{cause}"):
        Settings.parse({"path": text})
    assert not os.listdir()


@pytest.mark.parametrize(
    "command",
    [
        "stat",
        "format",
        "replay trace --blocks 100 --store",
        "generate --model none --prompt-file none --store",
    ],
)
def test_commands_refuse_such_a_path(command, capsys):
    assert main([*command.split(), "$NVME/kv"]) != 0
    assert "holds a variable" in capsys.readouterr().err and not os.listdir()


@pytest.mark.parametrize("name", ["file:///kv", "$NVME/kv", "a,b", "a/kv,/b/kv"])
def test_store_that_has_such_a_name_opens(name):
    with kvflash.open_sync("plain", "4MiB") as store:
        fill(store, range(3))
    os.renames("plain", name)
    with kvflash.open_sync(name) as store:
        assert readable(store, range(3)) == [0, 1, 2]


@pytest.mark.parametrize("name", ["my cache", "12:30", "Zoë's (2)", "lr=1,bs=2/kv"])
def test_ordinary_name_is_taken_as_it_is(name):
    os.mkdir("lr=1,bs=2")
    kvflash.open_sync(name, "4MiB").close()
    assert Path(name, "kvflash.log").is_file()
