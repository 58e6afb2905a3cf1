"""`kvflash serve --metrics`."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest

from kvflash.cli.main import main
from tests.metrics.rig import fetch, scrape, serve_command, serving_metrics
from tests.server.rig import is_served_by, server_pid, serving, shared, stopped
from tests.support import eventually, key, keys, python_command


def tcp_sockets(pid):
    tables = filter(Path.exists, (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")))
    inodes = {line.split()[9] for table in tables for line in table.read_text().splitlines()}
    links = {os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    return links & {f"socket:[{inode}]" for inode in inodes}


def test_nothing_listens_unless_asked(path):
    with serving(path, "--capacity", "4MiB") as server:
        assert not tcp_sockets(server.pid)


def test_it_is_healthy_at_once_and_ready_only_after_a_takeover(path):
    with shared(path, "4MiB") as store, contextlib.ExitStack() as stack:
        store.put([key(0)], [b"bytes"], labels={"tenant": 'a"\n'})
        with stopped(server_pid(store)):  # So the new server cannot open the store yet.
            port, server = stack.enter_context(serving_metrics(path, until="/healthz"))
            assert fetch(port, "/readyz")[0] == fetch(port, "/readyz", "HEAD")[0] == 503
            assert fetch(port, "/healthz", "HEAD")[0] == 200
            assert (scrape(port, "ready"), scrape(port, "blocks")) == ([0], [])
        eventually(lambda: fetch(port, "/readyz")[0] == 200 and server_pid(store) == server.pid)
        assert tcp_sockets(server.pid)
        assert store.match(keys(4)) == 1
        eventually(lambda: scrape(port, "label_blocks", value='a"\n') == [1])
        eventually(lambda: scrape(port, "looked_up_blocks_total", store=str(path)) == [4])
        assert (scrape(port, "ready"), scrape(port, "found_blocks_total")) == ([1], [1])
        assert fetch(port, "/other")[0] == 404
        assert fetch(port, "/metrics", "POST")[0] == 405


def test_stuck_scrapers_hold_up_neither_the_store_nor_others_nor_the_end(path):
    with serving_metrics(path, "--capacity", "4MiB") as (port, server), contextlib.ExitStack() as s:
        for request in [b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n\r\n" * 10] * 10:
            stuck = s.enter_context(socket.socket())
            stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stuck.connect(("127.0.0.1", port))
            stuck.sendall(request)
        with shared(path) as store:
            store.put([key(0)], [b"bytes"])
            assert store.get([key(0)]) == [b"bytes"]
        eventually(lambda: scrape(port, "flash_hits_total") == [1])
        server.terminate()
        assert server.wait() == 0


def test_a_busy_port_is_named_and_leaves_the_running_server_alone(path):
    with shared(path, "4MiB") as store, socket.create_server(("127.0.0.1", 0)) as busy:
        pid, port = server_pid(store), busy.getsockname()[1]
        result = subprocess.run(serve_command(port, path), capture_output=True, text=True)
        assert result.returncode == 1
        assert f"cannot listen on port {port} of 127.0.0.1: Address already in use" in result.stderr
        assert is_served_by(path, pid)


@pytest.mark.parametrize("module", ["waitress", "prometheus_client"])
def test_a_missing_extra_is_named(path, module):
    source = """
        import sys
        sys.modules[sys.argv[1]] = None
        from kvflash.cli.main import main
        sys.exit(main(["serve", sys.argv[2], "--metrics", "127.0.0.1:0"]))
    """
    result = subprocess.run(python_command(source, module, path), capture_output=True, text=True)
    assert (result.returncode, "[prometheus]" in result.stderr) == (1, True)
    assert not path.exists()


@pytest.mark.parametrize("address", ["9477", ":9477", "127.0.0.1", "127.0.0.1:65536", "::1:9477"])
def test_an_address_needs_a_host_and_a_port(path, address, capsys):
    with pytest.raises(SystemExit):
        main(["serve", str(path), "--metrics", address])
    assert "is not HOST:PORT" in capsys.readouterr().err
