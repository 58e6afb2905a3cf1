import io

import pytest

from kvflash.cli.failures import CommandError
from kvflash.cli.models.prompt import MAX_PROMPT_BYTES, read_prompt

TEXT = "  Café 灯台\n\nsecond line \n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, newline):
    (tmp_path / "p").write_text("\ufeff" + TEXT, encoding, newline=newline)
    assert read_prompt(str(tmp_path / "p")) == TEXT


def test_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert read_prompt("-") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        ("one\ncafé au lait".encode("cp1252"), "line 2 has the byte 0xe9"),
        (b"SQLite format 3\0", "binary"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(CommandError, match=message):
        read_prompt(str(tmp_path / "p"))


def test_prompt_may_reach_the_limit_but_not_pass_it(tmp_path):
    (tmp_path / "p").write_bytes(b"a" * MAX_PROMPT_BYTES)
    assert len(read_prompt(str(tmp_path / "p"))) == MAX_PROMPT_BYTES
    with pytest.raises(CommandError, match="/dev/zero is over the limit of 16 MiB"):
        read_prompt("/dev/zero")
