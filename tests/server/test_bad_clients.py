"""A client that breaks the protocol is dropped, in bounded memory, while others are served."""

import contextlib
import os
import random
import re
import resource
import select
from pathlib import Path

import pytest

import kvflash
from kvflash._native import Chain
from kvflash.server import greeting, sockets
from kvflash.server.protocol import HEADER, Op, message, pack, pack_int, pack_ints
from tests.server.rig import descriptors, quarantined, server_pid, shared, status
from tests.support import KIB, MIB, PATIENCE_S, eventually, fill, keys, readable

KEYS = Chain(keys(4)).pack()


def peak_bytes(pid):
    return KIB * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server drops a silent client after a second. The good client has patience with it, since
    one of these messages can keep a server on a busy machine at work for longer than that.
    """
    path = tmp_path_factory.mktemp("kv")
    with shared(path, "16MiB", deadline_s=1):
        store = shared(path, deadline_s=PATIENCE_S)
    with store:
        fill(store, range(1000, 1004))
        yield path, store


@pytest.fixture
def path(served):
    """Afterwards the same server still serves, and holds nothing more than before."""
    path, store = served
    pid = server_pid(store)
    before = descriptors(pid), peak_bytes(pid)
    with store.pin(keys(1000, 1004)):
        yield path
    assert (readable(store, range(1000, 1004)), server_pid(store)) == (list(range(1000, 1004)), pid)
    eventually(lambda: descriptors(pid) <= before[0] and not quarantined(path))
    assert len(status(path)["clients"]) == 1
    assert peak_bytes(pid) - before[1] < 400 * MIB


@contextlib.contextmanager
def connected(path, greet=True):
    with sockets.connect([path]) as peer:
        fds = []
        if greet:
            greeting.greet(peer, {}, PATIENCE_S, fds)
        for fd in fds:
            os.close(fd)
        peer.settimeout(PATIENCE_S)
        yield peer


def assert_dropped(peer, *parts):
    with contextlib.suppress(ConnectionError):
        for part in parts:
            peer.sendall(part)
    poller = select.poll()
    poller.register(peer, select.POLLRDHUP)
    assert poller.poll(20_000)


@pytest.mark.parametrize("greet", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        random.Random(0).randbytes(4096),
        b"GET /metrics HTTP/1.1\r\n\r\n",
        HEADER.pack(2**32 - 1, Op.MATCH, 1),
        message(99, 1),
        message(Op.HELLO, 0, pack(b"[]")),
        message(Op.MATCH, 1, b"\xff" * 8),
    ],
    ids=["random", "http", "oversized", "unknown code", "bad hello", "bad framing"],
)
def test_garbage_gets_a_client_dropped(path, data, greet):
    with connected(path, greet) as peer:
        assert_dropped(peer, data)


def test_half_a_message_gets_a_client_dropped_with_a_line_in_the_log(path):
    with connected(path) as peer:
        assert_dropped(peer, message(Op.MATCH, 1, pack(KEYS))[:-1])
    assert "has not answered for 1 s" in Path(status(path)["log"]).read_text()


def test_client_that_never_reads_is_dropped_while_others_are_served(path, served):
    request = message(Op.STATUS, 1) * 1000
    with connected(path) as peer:
        peer.sendall(request)
        fill(served[1], range(2000, 2004))
        assert_dropped(peer, *[request] * 100_000)


def test_puts_that_are_never_written_take_bounded_memory(path):
    filler = b"x" * 8 * MIB
    sizes = pack_ints([4 * KIB])
    with connected(path) as peer, contextlib.suppress(ConnectionError):
        for number in range(100):
            chain = Chain(keys(5000 + number, 5001 + number)).pack()
            body = pack(pack_int(number) + filler, chain, pack_int(0), sizes, b"", b"", b"")
            peer.sendall(message(Op.RESERVE, 1 + number, body))


def test_requests_with_bad_fields_harm_nobody(path):
    rng = random.Random(0)
    numbers = [pack_int(n) for n in (0, 1, 4, 5, 2**31, 2**32, 2**63, 2**64 - 1)]
    sizes = [pack_ints(each) for each in ([1] * 4, [0] * 4, [2**32 - 1] * 4, [9], [1] * 9)]
    texts = [b"", b"1", b"nan", b"-1", b"1e400", b"{}", b"null", b"\xff" * 33, KEYS[:-1], KEYS]
    good = {
        Op.LOCATE: [KEYS, b""],
        Op.RECHECK: [KEYS, pack_ints([1])],
        Op.PIN: [numbers[0], KEYS],
        Op.PREVIEW: [KEYS, numbers[0], sizes[0], b""],
        Op.RESERVE: [numbers[0], KEYS, numbers[0], sizes[0], b"", b"", b"", b"a", b"b", b"c", b"d"],
        Op.PUBLISH: [numbers[0], bytes(32)],
        Op.KEEP: [KEYS, b"0"],
        Op.SET_QUOTA: [b"", numbers[0]],
        Op.SCRUB: [numbers[0], numbers[0]],
    }
    for op in set(Op) - {Op.BYE, Op.CHANGE, Op.PING}:
        fields = good.get(op, [KEYS])
        cases = [fields[:-1], [*fields, b""]]
        for at in range(min(len(fields), 7)):
            cases += [[*fields[:at], bad, *fields[at + 1 :]] for bad in numbers + sizes + texts]
        for case in cases:
            with connected(path) as peer, contextlib.suppress(ConnectionError):
                peer.sendall(message(op, 1, pack(*case)))
                if rng.random() < 0.9:  # The others leave before the reply.
                    peer.recv(1)


def test_client_is_told_when_it_would_pin_too_many_keys(served):
    store, many = served[1], [bytes(32)] * 450_000
    with contextlib.ExitStack() as pins:
        link = store._core.connector.link
        for _ in range(4):
            pins.enter_context(store.pin(many))
        with pytest.raises(ValueError, match="may pin"), store.pin(many):
            pass
    with store.pin(many):
        assert (store.match(keys(1000, 1004)), store._core.connector.link) == (4, link)


def test_open_fails_if_the_server_has_no_descriptor_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr("kvflash.client.shared.connector._MIN_GREETING_TIMEOUT_S", 1)
    with shared(tmp_path, "8MiB", deadline_s=20) as store:
        pid = server_pid(store)
        used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
        second_free = sorted(set(range(len(used) + 2)) - used)[1]
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (second_free, limits[1]))
        with pytest.raises(kvflash.Error, match="drops this client"):
            shared(tmp_path, deadline_s=1)
        fill(store, range(4))
