"""A real `kvflash serve --metrics`, on loopback."""

import contextlib
import http.client
import socket
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.server.rig import running
from tests.support import PATIENCE_S, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(port, path, method="GET"):
    """The status is None if nothing listens."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    with contextlib.closing(connection):
        try:
            connection.request(method, path)
        except ConnectionRefusedError:
            return None, ""
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def values_in(text, name, **labels):
    return [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"kvflash_{name}" and labels.items() <= sample.labels.items()
    ]


def scrape(port, name, **labels):
    return values_in(fetch(port, "/metrics")[1], name, **labels)


def serve_command(port, *arguments):
    address = f"127.0.0.1:{port}"
    return [sys.executable, "-m", "kvflash", "serve", *map(str, arguments), "--metrics", address]


@contextlib.contextmanager
def serving_metrics(*arguments, until="/readyz"):
    with running(serve_command(port := free_port(), *arguments)) as server:
        eventually(lambda: fetch(port, until)[0] == 200 or server.poll() is not None)
        assert server.poll() is None
        yield port, server
