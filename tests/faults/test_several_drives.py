"""A store on a list of paths, whose drives come and go."""

import errno
import random
import shutil
import signal
import threading
import time

import pytest

import kvflash
from kvflash.cli.main import main
from kvflash.io.device import FileDevice
from kvflash.volume.discovery import store_paths
from tests.faults.rig import SIZE
from tests.support import (
    MIB,
    blocks,
    disk_bytes,
    fill,
    keys,
    log_file,
    readable,
    run_python,
    unplugged,
)

ALL = list(range(96))


@pytest.fixture
def drives(tmp_path):
    """The three drives of a store with the blocks `ALL`, and an unused path."""
    a, b, c, new = (tmp_path / name for name in "abcd")
    with kvflash.open_sync([a, b, c], "24MiB") as store:
        fill(store, ALL)
    return a, b, c, new


def hits(*paths, numbers=ALL):
    with kvflash.open_sync(paths) as store:
        return readable(store, numbers)


def add(*paths):
    assert main(["drive", "add", *map(str, paths)]) == 0


def alone(path, *others, numbers=ALL):
    with unplugged(*(each for each in others if each != path)):
        return hits(path, numbers=numbers)


def shares(*paths):
    return [round(disk_bytes(path) / MIB) for path in paths]


def test_order_does_not_matter_and_each_drive_has_its_own_blocks(drives):
    a, b, c, _ = drives
    assert hits(c, a, b) == ALL
    parts = [alone(each, a, b, c) for each in (a, b, c)]
    assert sorted(number for part in parts for number in part) == ALL
    assert min(map(len, parts)) > 20


@pytest.mark.parametrize("new", [False, True])
def test_every_read_write_and_sync_of_an_open_runs_on_all_drives_at_once(drives, monkeypatch, new):
    paths = [path.with_suffix(".new") if new else path for path in drives[:3]]
    together, calls = threading.Barrier(len(paths), timeout=30), set()

    def held_for_the_others(call):
        def held(*arguments):
            together.wait()
            calls.add(call.__name__)
            return call(*arguments)

        return held

    for name in ("read", "write", "sync"):
        monkeypatch.setattr(FileDevice, name, held_for_the_others(getattr(FileDevice, name)))
    with kvflash.open_sync(paths, "24MiB") as store:
        monkeypatch.undo()
        assert calls == {"read", "write", "sync"}
        assert readable(store, ALL) == ([] if new else ALL)


def test_ctrl_c_ends_the_opening_of_every_drive_and_loses_nothing(drives, monkeypatch):
    paths, write = drives[:3], FileDevice.write
    together, stopped = threading.Barrier(len(paths), timeout=30), []

    def slow_write(device, *arguments):
        if together.wait() == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        give_up = time.monotonic() + 30
        while not device.queue.failure and time.monotonic() < give_up:
            time.sleep(0.01)
        stopped.append(bool(device.queue.failure))
        write(device, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FileDevice, "write", slow_write)
        kvflash.open_sync(paths)
    assert stopped == [True] * len(paths)
    assert hits(*paths) == ALL


@pytest.mark.parametrize("failing", ["a", "b", "ab"])
def test_store_that_cannot_be_made_leaves_no_folder_of_any_drive(tmp_path, monkeypatch, failing):
    write = FileDevice.write

    def failing_write(device, *arguments):
        if device.path.parent.name in failing:
            raise OSError(errno.EIO, "Input/output error")
        write(device, *arguments)

    monkeypatch.setattr(FileDevice, "write", failing_write)
    with pytest.raises(kvflash.Error, match=f"new/{failing[0]}: Input/output error"):
        kvflash.open_sync([tmp_path / "new" / name for name in "ab"], "16MiB")
    assert list(tmp_path.iterdir()) == []


def test_drive_that_missed_no_deletion_keeps_its_blocks_and_its_share(drives, caplog):
    a, b, c, _ = drives
    with unplugged(b), kvflash.open_sync([a, c], "24MiB") as store:
        fill(store, range(100, 110))
    assert f"{b} no longer holds its drive" in caplog.text
    assert shares(a, b, c) == [8, 8, 8]
    assert hits(a, b, c, numbers=range(110)) == [*ALL, *range(100, 110)]


@pytest.mark.parametrize("how", ["left out", "empty", "gone", "dangling link"])
@pytest.mark.parametrize("deleting", [False, True])
def test_returning_drive_loses_only_the_blocks_that_were_deleted(drives, how, deleting):
    a, b, c, aside = drives
    b.rename(aside)
    if how == "empty":
        b.mkdir()
    elif how == "dangling link":
        b.symlink_to(b.with_name("nowhere"))
    with kvflash.open_sync([a, c] if how == "left out" else [a, b, c]) as store:
        left = readable(store, ALL)
        assert 0 < len(left) < len(ALL)
        if deleting:
            store.delete(keys(48))
    assert hits(a, aside, c) == (ALL[48:] if deleting else ALL)
    assert shares(a, aside, c) == [8, 8, 8]


def test_deletion_without_a_flush_bars_the_missing_drive(drives):
    a, b, c, _ = drives
    source = """
        store = kvflash.open_sync(sys.argv[1:])
        store.delete(keys(96))
        idle(2, Path(sys.argv[1]).parent)  # What the store promises.
        os.kill(os.getpid(), 9)
    """
    with unplugged(b):
        run_python(source, a, c, returncode=-signal.SIGKILL)
    assert alone(b, a) == []


def test_no_order_of_comings_and_goings_revives_a_deletion(tmp_path):
    """As long as a drive is there that saw it. In each history, `!` deletes all blocks."""
    histories = ["ab +c b! bc", "ab +c b! ab bc", "ab +c b! c! bc", "abc ab! ac bc abc"]
    draw = random.Random(4)
    for _ in range(6):
        steps = ["".join(draw.sample("abc", draw.randint(1, 3))) for _ in range(5)]
        histories.append(" ".join(["abc", *(s + draw.choice(["", "!"]) for s in steps)]))
    for number, history in enumerate(histories):
        root, deletions, count = tmp_path / str(number), [], 0
        for step in history.split():
            if step == "+c":  # It replaces b, which so knows nothing of it.
                with unplugged(root / "b"):
                    add(root / "a", root / "c")
                continue
            names = set(step) - {"!"}
            paths = [root / name for name in sorted(names)]
            with unplugged(*(root / name for name in set("abc") - names)):
                if count and not set(paths) <= set(store_paths(paths, 10)):  # b was replaced.
                    add(root / min(names - {"b"}), root / "b")
                with kvflash.open_sync(paths, "6MiB") as store:
                    for witnesses, before in deletions:
                        assert not (names & witnesses and readable(store, range(before))), history
                    if "!" in step:
                        store.delete(keys(count))
                        deletions.append((names, count))
                    fill(store, range(count, count := count + 3))
                newest = list(range(count - 3, count))
                assert hits(*paths, numbers=newest) == newest, history


def test_replaced_drive_that_was_used_alone_does_not_hide_its_successor(drives):
    a, b, c, new = drives
    with unplugged(b):
        add(a, new)
        with kvflash.open_sync(a) as store:
            fill(store, range(96, 150))
    for _ in range(6):
        alone(b, a, c)
    assert hits(b, numbers=range(96, 150)) == hits(a, numbers=range(96, 150)) == [*range(96, 150)]


def test_replacement_takes_the_share_of_the_lost_drive(drives):
    a, b, c, new = drives
    shutil.rmtree(b)
    left = hits(a, c)
    assert hits(a, new, c) == left and not new.exists()
    add(a, new)
    assert hits(a) == left
    assert shares(a, new, c) == [8, 8, 8]


def test_cap_holds_in_total_when_a_replaced_drive_returns_beside_its_successor(drives):
    a, b, _, new = drives
    with unplugged(b):
        add(a, new)
    add(a, b)
    assert hits(*drives) == ALL
    with kvflash.open_sync(drives) as store:
        fill(store, range(100, 600))
        assert 16 * MIB < len(readable(store, range(600))) * SIZE <= 24 * MIB
    assert 23 * MIB < sum(map(disk_bytes, drives)) <= 24 * MIB


def test_resizing_gives_away_the_share_of_a_missing_drive(drives):
    a, b, c, _ = drives
    with unplugged(b):
        kvflash.open_sync([a, c], "32MiB", resize=True).close()
    assert shares(a, c) == [16, 16]


@pytest.mark.parametrize("chain_blocks", [1, 32])
def test_new_drive_fills_before_full_ones_evict(drives, chain_blocks):
    a, b, c, new = drives
    with kvflash.open_sync([a, b, c]) as store:
        fill(store, range(100, 600))
    with kvflash.open_sync(drives, "32MiB", resize=True) as store:
        held = readable(store, range(600))
        for start in range(1000, 1064, chain_blocks):
            chain = keys(start, start + chain_blocks)
            store.put(chain, blocks(chain, SIZE))
        store.flush()
        assert readable(store, range(600)) == held
    assert len(alone(new, a, b, c, numbers=range(1000, 1064))) > 48


def test_drives_of_different_sizes_fill_together(rig, path):
    small = rig.disk(12 * MIB)
    with kvflash.open_sync([small.path, path], "48MiB") as store:
        fill(store, range(500))
        assert len(readable(store, range(500))) == 500
    assert shares(small.path)[0] < 12
    assert 47 * MIB < disk_bytes(small.path) + disk_bytes(path) <= 48 * MIB
    assert len(alone(small.path, path, numbers=range(500))) > 30


def test_small_drive_replaces_a_dead_one_and_the_others_grow(rig, drives):
    a, b, c, _ = drives
    point = rig.mount("-t", "tmpfs", "-o", "size=4m", "tmpfs")
    shutil.rmtree(b)
    add(a, point)
    assert shares(a, point, c) == [10, 4, 10]


@pytest.mark.parametrize("what", ["different stores", "copies of one drive"])
def test_foreign_drive_is_refused_and_nothing_is_touched(drives, path, what):
    a, b, _, new = drives
    if what == "different stores":
        kvflash.open_sync(path, "8MiB").close()
    else:
        shutil.copytree(a, path)
    before = [log_file(each).read_bytes() for each in (a, b, path)]
    with pytest.raises(kvflash.NotAStoreError, match=what):
        kvflash.open_sync([new, a, b, path])
    assert [log_file(each).read_bytes() for each in (a, b, path)] == before
    assert not new.exists()


def test_long_put_goes_on_to_other_drives_past_one_that_pins_fill(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    with kvflash.open_sync(paths, "32MiB") as store:
        fill(store, range(440))
    shutil.rmtree(paths[1])
    add(*paths)
    with kvflash.open_sync(paths) as store, store.pin(keys(440) + keys(1000, 1150)):
        fill(store, range(2000, 2300))
        statuses = store.put(keys(1000, 1150), [bytes(64 << 10)] * 150)
        assert statuses == [kvflash.PutStatus.STORED] * 150
