import fcntl
import json
import os
import signal
import struct

import pytest

import kvflash
from kvflash import _native
from kvflash.cli import fsck
from kvflash.cli.main import main as kvflash_main
from tests.support import (
    KIB,
    MIB,
    block,
    corrupt_block,
    fill,
    flip_bit,
    key,
    keys,
    log_file,
    readable,
    run_python,
    unplugged,
)

SIZE = 100 * KIB


@pytest.fixture
def filled(path):
    with kvflash.open_sync(path, "16MiB") as store:
        fill(store, range(60), SIZE)
        store.delete(keys(50, 60))
    return path


@pytest.fixture
def check(capsys):
    def run(*arguments):
        status = fsck.main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run


def directory_offset(path, segment):
    (segment_pages,) = struct.unpack_from("<I", log_file(path).read_bytes(), 64)
    return ((segment + 1) * segment_pages - 1) * 4096


def test_sound_store_is_clean_and_is_not_written_even_with_repair(filled, check):
    before = log_file(filled).read_bytes()
    for flags in ([], ["--quick"], ["--repair"]):
        result = {"blocks": 50, "damaged": 0, "repaired": False, "findings": []}
        assert check(filled, *flags) == (0, result)
    assert log_file(filled).read_bytes() == before


def test_damaged_blocks_are_named_and_repair_drops_only_them(filled, check):
    for number in (3, 40):
        corrupt_block(filled, block(key(number), SIZE), at=100)
    before = log_file(filled).read_bytes()
    assert check(filled, "--quick")[0] == 0
    status, result = check(filled)
    assert (status, result["blocks"], result["damaged"]) == (4, 48, 2)
    assert [f["key"] for f in result["findings"]] == [key(3).hex(), key(40).hex()]
    assert log_file(filled).read_bytes() == before
    assert check(filled, "--repair")[0] == 1
    assert check(filled) == (0, {"blocks": 48, "damaged": 0, "repaired": False, "findings": []})
    with kvflash.open_sync(filled) as store:
        assert len(readable(store, range(60), SIZE)) == len(store) == 48


@pytest.mark.parametrize("where", ["first superblock", "last superblock", "copy A", "copy B"])
def test_damage_to_one_copy_is_found_and_loses_and_revives_nothing(filled, check, where):
    offset = {
        "first superblock": 100,
        "last superblock": log_file(filled).stat().st_size - 100,
        "copy A": directory_offset(filled, 34) + 100,
        "copy B": directory_offset(filled, 34) + 4196,
    }[where]
    flip_bit(log_file(filled), offset)
    for flags, expected in [(["--quick"], 4), (["--repair"], 1), ([], 0)]:
        status, result = check(filled, *flags)
        assert (status, result["blocks"], result["damaged"]) == (expected, 50, min(expected, 1))


def test_losing_both_copies_of_a_page_loses_only_its_blocks(filled, check):
    for at in (100, 4196):
        flip_bit(log_file(filled), directory_offset(filled, 5) + at)
    status, result = check(filled, "--repair")
    assert status == 1
    assert 47 <= result["blocks"] < 50
    assert check(filled)[0] == 0
    with kvflash.open_sync(filled) as store:
        assert len(readable(store, range(60), SIZE)) == result["blocks"]


def test_file_that_was_cut_short_is_damage(filled, check):
    os.truncate(log_file(filled), 4 * MIB)
    assert [check(filled, *flags)[0] for flags in ([], ["--repair"], [])] == [4, 1, 0]


def test_unclean_shutdown_alone_is_not_damage(filled, check):
    source = "fill(kvflash.open_sync(sys.argv[1]), range(100, 600)); os.kill(os.getpid(), 9)"
    run_python(source, filled, returncode=-signal.SIGKILL)
    status, result = check(filled)
    assert (status, result["damaged"], result["findings"][0]["kind"]) == (0, 0, "unclean")


def test_several_drives_are_checked_together(tmp_path, check):
    paths = [tmp_path / name for name in "abc"]
    with kvflash.open_sync(paths, "48MiB") as store:
        fill(store, range(200), SIZE)
    assert check(*reversed(paths))[1]["blocks"] == 200
    assert check(paths[1])[1]["blocks"] == 200
    with unplugged(paths[0], paths[2]):
        assert 40 < check(paths[1])[1]["blocks"] < 100


@pytest.mark.parametrize(
    ("at", "value", "name"), [(4, 4, "format version 4"), (16, 16, "feature bit 4")]
)
def test_unknown_format_is_refused_by_name_and_left_untouched(filled, capsys, at, value, name):
    with open(log_file(filled), "r+b") as file:  # Only the first copy, as in a broken-off upgrade.
        page = bytearray(file.read(4096))
        page[at] = value
        struct.pack_into("<I", page, 0, _native.crc32c(page[4:]))
        os.pwrite(file.fileno(), page, 0)
    before = log_file(filled).read_bytes()
    with pytest.raises(kvflash.UnsupportedFormatError, match=name):
        kvflash.open_sync(filled)
    assert fsck.main([str(filled), "--repair"]) == 8
    assert name in capsys.readouterr().err
    assert log_file(filled).read_bytes() == before


def test_what_cannot_be_checked_gives_8_and_one_line(filled, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    with kvflash.open_sync(filled):
        for path in (filled, tmp_path / "empty", tmp_path / "missing", tmp_path):
            assert fsck.main([str(path), "--json"]) == 8
            output = capsys.readouterr()
            assert (output.out, output.err.count("\n")) == ("", 1)
    assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize("arguments", [[], ["x", "--fast"]])
def test_bad_usage_gives_16(arguments):
    with pytest.raises(SystemExit) as stop:
        fsck.main(arguments)
    assert stop.value.code == 16


def test_text_report_ends_with_the_verdict(filled, capsys):
    corrupt_block(filled, block(key(0), SIZE))
    assert fsck.main([str(filled)]) == 4
    finding, verdict = capsys.readouterr().out.splitlines()
    assert key(0).hex() in finding
    assert verdict.startswith("49 sound blocks, 1 damaged")


def test_stat_describes_a_store_also_while_it_is_in_use(filled, capsys):
    with kvflash.open_sync(filled):
        assert kvflash_main(["stat", str(filled), "--json"]) == 0
    store = json.loads(capsys.readouterr().out)
    assert (store["capacity_bytes"], store["blocks"], store["stored_bytes"]) == (
        16 * MIB,
        50,
        50 * SIZE,
    )
    assert [drive["clean"] for drive in store["drives"]] == [False]
    assert kvflash_main(["stat", str(filled)]) == 0
    assert "16 MiB" in capsys.readouterr().out


def test_memory_does_not_grow_with_a_page_for_each_tiny_block(path):
    with kvflash.open_sync(path, "300MiB") as store:
        store.put(keys(60_000), [b"x"] * 60_000)
    source = """
        from kvflash.cli import fsck
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * KIB
        before = peak()
        assert fsck.main([sys.argv[1]]) == 0
        print(peak() - before)
    """
    assert int(run_python(source, path).stdout.split()[-1]) < 150 * MIB  # The pages are 234 MiB.


def test_check_takes_a_shared_lock_and_repair_an_exclusive_one(filled):
    with open(log_file(filled), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # NFS gives no other on a file that is open for reading.
        assert fsck.main([str(filled)]) == 0
        assert fsck.main([str(filled), "--repair"]) == 8
