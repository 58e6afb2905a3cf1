import logging
import subprocess
import sys

import pytest

from kvflash.cli.failures import run_guarded
from kvflash.cli.main import main


def python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True)


def test_help_does_not_import_torch():
    result = python("-X", "importtime", "-m", "kvflash", "generate", "--help")
    assert (result.returncode, "--prompt-file" in result.stdout) == (0, True)
    assert "torch" not in result.stderr


def test_missing_torch_names_the_extra(tmp_path):
    (tmp_path / "p").write_text("Hello")
    hide = "import sys, kvflash.cli.main as m; sys.modules['torch'] = None; sys.exit(m.main())"
    result = python(
        "-c", hide, "generate", "--no-cache", "--model=m", f"--prompt-file={tmp_path}/p"
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "[transformers]" in line


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (ValueError("two\n  lines"), 1, "two lines"),
        (PermissionError(13, "Permission denied", "/kv"), 1, "/kv: Permission denied"),
        (KeyError("x"), 1, "KeyError: 'x'; set KVFLASH_TRACEBACK=1 to see where"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_failure_is_one_line(capsys, monkeypatch, error, status, line):
    def command():
        raise error

    monkeypatch.delenv("KVFLASH_TRACEBACK", raising=False)
    assert run_guarded("kvflash", command) == status
    assert capsys.readouterr() == ("", f"kvflash: {line}\n")


def test_library_message_names_the_program_once(capsys):
    run_guarded("kvflash", lambda: logging.getLogger("kvflash").warning("kvflash: a slow drive"))
    assert capsys.readouterr().err == "kvflash: a slow drive\n"


@pytest.mark.parametrize("name", ["fsck", "bench"])
def test_other_programs_are_pointed_to(capsys, name):
    with pytest.raises(SystemExit, match="2"):
        main([name, "kv", "--json"])
    assert capsys.readouterr().err.endswith(f"run kvflash-{name}\n")
