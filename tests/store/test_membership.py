"""A store finds its own drives, and keeps its promises while they come, go and change."""

import os
import shutil
import threading
from dataclasses import replace

import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.client.api import SyncStore
from kvflash.client.client import Client
from kvflash.client.direct import DirectTransport
from kvflash.io.device import Opener
from kvflash.log import files
from kvflash.volume.discovery import store_paths
from kvflash.volume.options import Options
from kvflash.volume.removal import move_blocks
from tests.support import KIB, fill, flip_bit, key, keys, log_file, readable, unplugged

ALL = list(range(48))
ACME = {"tenant": "acme"}


@pytest.fixture
def drives(tmp_path):
    paths = tuple(tmp_path / "store" / name / "kv" for name in "cab")
    with kvflash.open_sync(paths, "12MiB") as store:
        fill(store, ALL)
    return paths


def hits(*paths, numbers=ALL):
    with kvflash.open_sync(paths) as store:
        return readable(store, numbers)


def contents(*paths):
    return [log_file(path).read_bytes() for path in paths]


def command(*arguments):
    return main(list(map(str, arguments)))


def test_any_path_leads_to_all_in_the_stores_own_order_and_spelling(drives, tmp_path):
    (link := tmp_path / "link").symlink_to(drives[1])
    for path in (*drives, link):
        assert hits(path) == ALL
        assert store_paths([path], 10) == drives
    assert store_paths([tmp_path / "new"], 10) == (tmp_path / "new",)


def test_absent_drive_is_listed_and_a_removed_one_is_not(drives):
    with unplugged(drives[0]):
        assert store_paths(drives[1:2], 10) == drives
    assert command("drive", "remove", *drives) == 0
    assert store_paths(drives, 10) == drives[:2]


def test_search_ends_at_the_deadline_beside_a_path_that_hangs(drives, monkeypatch):
    find_log, released = files.find_log, threading.Event()
    monkeypatch.setattr(
        files,
        "find_log",
        lambda path: released.wait() and None if path == drives[0] else find_log(path),
    )
    try:
        assert store_paths(drives[:2], 1) == drives
    finally:
        released.set()


def test_moved_store_is_found_from_any_path(drives, tmp_path):
    (tmp_path / "store").rename(tmp_path / "moved")
    assert hits(tmp_path / "moved" / "a" / "kv") == ALL
    renamed = (tmp_path / "moved" / "b").rename(tmp_path / "elsewhere")
    assert hits(renamed / "kv") == ALL
    assert hits(tmp_path / "moved" / "c" / "kv") == ALL


@pytest.mark.parametrize("whole", [False, True])
def test_copy_never_takes_the_drives_of_its_original(drives, tmp_path, whole):
    shutil.copytree(tmp_path / "store", copy := tmp_path / "copy")
    if not whole:
        shutil.rmtree(copy / "b")
    before = contents(*drives)
    for _ in range(2):
        assert (hits(copy / "a" / "kv") == ALL) == whole
    assert contents(*drives) == before


def test_other_store_at_a_recorded_path_is_not_touched(drives):
    shutil.rmtree(drives[0])
    kvflash.open_sync(drives[0], "2MiB").close()
    before = contents(drives[0])
    assert store_paths(drives[1:], 10) == drives[1:]
    with kvflash.open_sync(drives[1]) as store:
        assert store.purge(ACME, erase=True).unreached == [str(drives[0])]
    assert contents(drives[0]) == before


def test_drive_that_an_earlier_open_still_holds_does_not_keep_the_store_shut(drives):
    held = Opener().open(log_file(drives[0]))
    try:
        assert 0 < len(hits(drives[1])) < len(ALL)
    finally:
        held.close()
    assert hits(drives[1]) == ALL


@pytest.mark.parametrize("listed", [False, True])
def test_empty_mount_point_is_not_formatted_and_an_erasure_names_it(drives, listed):
    with unplugged(drives[2]):
        drives[2].mkdir()
        with kvflash.open_sync(drives if listed else drives[0]) as store:
            assert store.purge(ACME, erase=True).unreached == [str(drives[2])]
        drives[2].rmdir()
    assert hits(drives[0]) == ALL


def test_many_single_deletions_share_the_log_and_spare_a_key_that_was_put_again(drives):
    with unplugged(drives[2]), kvflash.open_sync(drives[0]) as store:
        for number in [*range(20), *range(1000, 1040)]:  # The log has 27 pages.
            store.delete([key(number)])
            store.flush()
        fill(store, range(10))
    for _ in range(2):
        assert hits(drives[2]) == [*range(10), *ALL[20:]]


def test_drive_applies_a_deletion_only_once_while_another_stays_away(drives):
    with unplugged(drives[2]):
        with unplugged(drives[1]), kvflash.open_sync(drives[0]) as store:
            store.delete(keys(48))
        with kvflash.open_sync(drives[0]) as store:
            assert len(store) == 0
            fill(store, range(24))
    with unplugged(drives[0]):
        kvflash.open_sync(drives[1]).close()
    assert hits(drives[0]) == ALL[:24]


def test_drives_that_took_deletions_apart_keep_all_other_blocks(drives):
    for number, path in enumerate(drives):
        with unplugged(*set(drives) - {path}), kvflash.open_sync(path) as store:
            store.delete(keys(8 * number, 8 * number + 8))
    assert hits(*drives) == ALL[24:]


def test_drive_that_fails_learns_of_deletions_that_were_not_flushed(drives):
    store = kvflash.open_sync(drives)
    saved = contents(drives[2])[0]
    store.delete(keys(24))
    os.truncate(log_file(drives[2]), 0)
    with pytest.raises(kvflash.DriveError):
        store.close()
    log_file(drives[2]).write_bytes(saved)
    assert hits(*drives) == ALL[24:]


@pytest.mark.parametrize("cause", ["too many deletions", "a damaged log"])
def test_returning_drive_is_wiped_if_its_deletions_are_not_known(drives, cause):
    with unplugged(drives[2]), kvflash.open_sync(drives[0]) as store:
        store.delete(keys(10) + (keys(1000, 6000) if cause == "too many deletions" else []))
        left = readable(store, ALL)
    for path in drives[:2] if cause == "a damaged log" else ():
        flip_bit(log_file(path), contents(path)[0].index(b"".join(keys(10))))
    assert hits(*drives) == left


@pytest.mark.parametrize("how", ["delete", "purge"])
@pytest.mark.parametrize("copied_while_open", [False, True])
def test_old_copy_of_a_drive_is_left_out_until_it_is_added(
    drives, tmp_path, how, copied_while_open
):
    with kvflash.open_sync(drives) as store:
        for each in keys(100, 130):
            store.put([each], [bytes(64 * KIB)], labels=ACME)
            store.flush()
    copy = tmp_path / "copy"
    if not copied_while_open:
        shutil.copytree(drives[2], copy)
    with kvflash.open_sync(drives) as store:
        if copied_while_open:
            shutil.copytree(drives[2], copy)
        store.delete(keys(100, 130)) if how == "delete" else store.purge(ACME)
    shutil.copy(log_file(copy), log_file(drives[2]))
    for failed in (1, 0):
        with kvflash.open_sync(drives) as store:
            assert not any(store.sizes(keys(100, 130)))
            assert store.stats().failed_drives == failed
        if failed:
            assert contents(drives[2]) == contents(copy)
            assert command("drive", "add", *drives) == 0


def with_pins(paths, capacity, numbers):
    options = Options.parse(paths, capacity, {"resize": True})
    return replace(options, pinned=tuple(map(key, numbers)))


@pytest.mark.parametrize(("old", "new"), [("8MiB", "4MiB"), ("40MiB", "2MiB")])
def test_shrinking_keeps_cold_pinned_and_kept_blocks(path, old, new):
    with kvflash.open_sync(path, old) as store:
        fill(store, range(90))
        store.keep(keys(6), "1h")
    with SyncStore(Client(with_pins(path, new, range(6, 12)), DirectTransport)) as store:
        assert readable(store, range(12)) == list(range(12)) and len(store) < 90


@pytest.mark.parametrize("promise", ["pins", "keeps", "quotas"])
def test_shrink_that_would_break_a_promise_is_refused_and_writes_nothing(path, promise):
    with kvflash.open_sync(path, "8MiB") as store:
        fill(store, ALL)
        store.keep(keys(48), 3600 * (promise == "keeps"))
        for number in range(40 * (promise == "quotas")):
            store.set_quota({"tenant": str(number)}, "1MiB")
    before = contents(path)
    with pytest.raises(kvflash.CapacityError, match="quotas"):
        Client(with_pins(path, "1MiB", ALL if promise == "pins" else []), DirectTransport)
    assert contents(path) == before


def test_pinned_and_kept_blocks_move_to_drives_that_are_full(drives):
    with kvflash.open_sync(drives) as store, store.pin(keys(48)):
        store.keep(keys(24), "1h")
        fill(store, range(100, 400))
    move_blocks(with_pins(drives, None, ALL[24:]), drives[1:2])
    shutil.rmtree(drives[1])
    with kvflash.open_sync(drives[0]) as store:
        assert readable(store, ALL) == ALL and len(store) > 70
        assert store.stats().pinned_bytes == 24 * 64 * KIB


def test_removal_is_refused_if_the_kept_blocks_would_not_fit(drives, capsys):
    with kvflash.open_sync(drives) as store:
        fill(store, range(48, 130))
        store.keep(keys(130), "1h")
    before = contents(*drives)
    assert command("drive", "remove", *drives) != 0
    assert "kept blocks" in capsys.readouterr().err and contents(*drives) == before
