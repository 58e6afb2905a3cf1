"""The HTTP endpoint of `kvflash serve --metrics`."""

import contextlib
import functools
import logging
import os
import socket
import threading
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from kvflash.cli.failures import CommandError
from kvflash.core.errors import StoreClosedError, naming_extra
from kvflash.server.monitor import Monitor

with naming_extra("prometheus", "prometheus_client", "waitress", "waitress.server"):
    from prometheus_client import (
        CollectorRegistry,
        Gauge,
        ProcessCollector,
        disable_created_metrics,
        make_wsgi_app,
    )
    from waitress.server import create_server

    from kvflash.adapters.prometheus import Exporter, utf8

_IDLE_TIMEOUT_S = 10
_MAX_CONNECTIONS = 500


def start_endpoint(host: str, port: int, monitor: Monitor, store_name: str) -> None:
    """It serves until the process ends, on threads that never wait for the server's event loop."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = (
            error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        )
        raise CommandError(
            f"cannot listen on port {port} of {host}: {reason}; give --metrics another address"
        ) from error
    logging.getLogger("waitress").setLevel(logging.ERROR)  # It warns of each request that queues.
    server = create_server(
        _Application(monitor, store_name),
        sockets=[listener],
        threads=2,
        connection_limit=_MAX_CONNECTIONS,
        channel_timeout=_IDLE_TIMEOUT_S,
        cleanup_interval=1,
        max_request_header_size=16 << 10,
        max_request_body_size=16 << 10,
        asyncore_use_poll=True,  # With many clients, descriptors pass what `select` takes.
    )
    threading.Thread(target=server.run, name="kvflash-http", daemon=True).start()
    logging.getLogger("kvflash").info(
        "kvflash: metrics on port %d of %s", listener.getsockname()[1], host
    )


class _Application:
    def __init__(self, monitor: Monitor, store_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        ready = Gauge("kvflash_ready", "1 while the store is served", ["store"], registry=registry)
        ready.labels(utf8(store_name)).set_function(monitor.is_ready)
        self._metrics = make_wsgi_app(registry)
        self._checks = {"/healthz": monitor.is_alive, "/readyz": monitor.is_ready}
        self._exporter = functools.cache(lambda: Exporter(monitor, store_name, registry))
        self._starting = threading.Lock()

    def __call__(self, request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        path, headers = request["PATH_INFO"], [("Content-Type", "text/plain")]
        method, allowed = request["REQUEST_METHOD"], ["GET"]
        if path in self._checks:
            allowed.append("HEAD")  # As `wget --spider` asks.
        if method not in allowed:
            status = "405 Method Not Allowed"
            headers.append(("Allow", ", ".join(allowed)))
        elif path == "/metrics":
            # The exporter needs an open store, so the first scrape that finds one starts it.
            with self._starting, contextlib.suppress(StoreClosedError):
                self._exporter()
            body: Iterable[bytes] = self._metrics(request, respond)
            return body
        elif check := self._checks.get(path):
            status = "200 OK" if check() else "503 Service Unavailable"
        else:
            status = "404 Not Found"
        respond(status, headers)
        return [] if method == "HEAD" else [f"{status}\n".encode()]
