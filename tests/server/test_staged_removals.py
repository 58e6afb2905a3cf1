"""A purge or a deletion covers what other clients have staged, and spares what they put later."""

import signal

import pytest

import kvflash
from kvflash.core import removals
from kvflash.core.removals import Kind, RemovalLog
from tests.server.late_writes import go_on, stopped_in_mid_write
from tests.server.rig import kill_server, server_pid, serving, shared, stopped
from tests.server.staging import held_back
from tests.support import KIB, block, eventually, keys

STORED = kvflash.PutStatus.STORED
# The rest is random, since a block that was compressed could not be found on the drive.
ACME, SECRET = {"tenant": "acme"}, b"SECRET.." + block(bytes(8), 64 * KIB - 8)
REMOVALS = {
    "erase": lambda store: store.purge(ACME, erase=True),
    "delete": lambda store: store.delete(keys(2)),
}


def is_on_drive(path):
    return any(b"SECRET.." in file.read_bytes() for file in path.iterdir() if file.is_file())


@pytest.fixture
def admin(path):
    with shared(path, "16MiB") as store:
        yield store


@pytest.fixture
def engine(path, admin):
    with shared(path) as store:
        yield store


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
@pytest.mark.parametrize("call", [None, "get", "get_prefix", "sizes", "match", "len"])
def test_staged_blocks_are_neither_served_nor_written(path, admin, engine, remove, call):
    with held_back(engine._core):
        assert engine.put_nowait(keys(2), [SECRET] * 2, labels=ACME) == [STORED] * 2
        engine.put_nowait(keys(2, 3), [b"other"], labels={"tenant": "other"})
        remove(admin)
        if call == "len":
            assert len(engine) == 1
        elif call:
            assert getattr(engine, call)(keys(2)) in (0, [], [None, None])
    engine.flush()
    assert admin.get(keys(3)) == [None, None, b"other"]
    assert not is_on_drive(path)


def test_deletion_spares_the_other_blocks_of_a_staged_put(admin, engine):
    with held_back(engine._core):
        engine.put_nowait(keys(3), [b"a", b"b", b"c"])
        admin.delete(keys(1, 2))
    engine.flush()
    assert admin.get(keys(3)) == [b"a", None, b"c"]


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
@pytest.mark.parametrize("put", ["put", "put_nowait"])
def test_key_that_is_put_again_afterwards_stays(admin, engine, remove, put):
    with held_back(engine._core):
        engine.put_nowait(keys(1), [SECRET], labels=ACME)
        remove(admin)
        assert getattr(engine, put)(keys(1), [b"new"], labels=ACME) == [STORED]
        assert engine.get(keys(1)) == [b"new"]
    engine.flush()
    assert admin.get(keys(1)) == [b"new"]


def test_puts_whose_previews_time_out_fall_on_their_own_side_of_a_purge(admin, engine):
    with held_back(engine._core):
        with stopped(server_pid(admin)):
            engine.put_nowait(keys(2), [SECRET] * 2, labels=ACME)
        admin.purge(ACME)
        with stopped(server_pid(admin)):
            engine.put_nowait(keys(1), [b"new"], labels=ACME)
    engine.flush()
    assert admin.get(keys(2)) == [b"new", None]


def test_put_that_has_its_extents_is_not_published_after_a_deletion(admin, engine):
    link, deleted = engine._core.connector.link, []

    class Channel:
        def __getattr__(self, name, channel=link.channel):
            return getattr(channel, name)

        def write(self, *arguments, write=link.channel.write):
            deleted or deleted.append(admin.delete(keys(1)))
            return write(*arguments)

    link.channel = Channel()
    large = b"b" * 512 * KIB  # A small put would be staged by the server, and get no extents.
    engine.put_nowait(keys(2), [b"a", large])
    engine.flush()
    assert admin.get(keys(2)) == [None, large]
    assert admin.stats().write_errors == 0


@pytest.mark.parametrize("event", ["resize", signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("purge", ["before", "after", "never"])
def test_staged_blocks_outlast_their_server_unless_they_were_purged(
    path, admin, engine, event, purge
):
    link = engine._core.connector.link
    with held_back(engine._core):
        engine.put_nowait(keys(1), [SECRET], labels=ACME)
        if purge == "before":
            admin.purge(ACME, erase=True)
        if event == "resize":
            shared(path, "24MiB", resize=True).close()
        else:
            kill_server(admin, event)
        eventually(lambda: engine._core.connector.link is not link)
        if purge == "after":
            admin.purge(ACME, erase=True)
    if purge == "before" and event != "resize":  # The next server knows only when, and not what.
        with pytest.raises(kvflash.DriveError, match="lost"):
            engine.flush()
    engine.flush()
    assert (bool(admin.match(keys(1))), is_on_drive(path)) == (purge == "never",) * 2


def test_staged_blocks_do_not_outlast_a_purge_of_the_closed_store(path):
    with serving(path, "--capacity", "16MiB") as first, shared(path) as engine:
        engine._core.connector._may_start = False
        with held_back(engine._core):
            engine.put_nowait(keys(1), [SECRET], labels=ACME)
            first.terminate()
            first.wait()
            with kvflash.open_sync(path) as closed:
                closed.purge(ACME, erase=True)
            admin = shared(path)
            eventually(engine._core.connector.live)
        with admin, pytest.raises(kvflash.DriveError, match="lost"):
            engine.flush()
    assert not is_on_drive(path)


def test_erasure_names_a_drive_that_a_stopped_client_may_still_write_to(path):
    with shared(path, "16MiB", deadline_s=1) as admin:
        with stopped_in_mid_write(path) as client:
            assert admin.purge({"tenant": None}, erase=True).unreached == [str(path)]
            go_on(client)
        assert admin.purge({"tenant": None}, erase=True).unreached == []


def test_log_that_has_forgotten_a_removal_selects_all_older_blocks(monkeypatch):
    monkeypatch.setattr(removals, "_MAX_LOG_BYTES", 1000)
    log, before = RemovalLog(), removals.host_time_ns()
    for key in keys(100):
        recent = removals.host_time_ns()
        log.add(Kind.DELETE, key)
    assert len(log.after(before)) < 10
    assert log.after(before)[0].select(keys(200), b"") == set(keys(200))
    assert [each.select(keys(200), b"") for each in log.after(recent)] == [{key}]
