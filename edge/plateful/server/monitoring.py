"""Serves the metrics over HTTP."""

import logging
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any, cast

from prometheus_client import REGISTRY, MetricsHandler
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from plateful.errors import CannotListen, Revoked
from plateful.server.access import AccessPolicy
from plateful.server.identity import DeviceIdentity
from plateful.v1.operator_pb2 import Status

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 32
"""Each connection has a thread. This and the timeout are heuristics."""
CONNECTION_TIMEOUT_SECONDS = 10
"""For the handshake, the request and the response together."""
_GAUGE_FIELDS = (
    "release",
    "on_trial",
    "classes",
    "samples",
    "storage_bytes",
    "storage_budget_bytes",
    "data_directory_bytes",
    "free_disk_bytes",
    "review_queue_entries",
    "review_queue_bytes",
    "catalog_modified",
    "catalog_version",
)
_INFO_FIELDS = ("version", "model", "backend", "precision", "device")


class _StatusCollector(Collector):
    """Exports fields of the `Status` message as metrics."""

    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        labels = {field: getattr(status, field) for field in _INFO_FIELDS}
        yield InfoMetricFamily("plateful_engine", "The model and its backend", labels)
        yield GaugeMetricFamily("plateful_warnings", "Warnings in the status", len(status.warnings))
        yield InfoMetricFamily(
            "plateful_catalog", "The catalog of the last sync", {"digest": status.catalog_digest}
        )
        # process_start_time_seconds misses a restart by exec, which follows an engine failure.
        yield GaugeMetricFamily(
            "plateful_start_time_seconds", "Status.started", status.started.seconds
        )
        for field in _GAUGE_FIELDS:
            yield GaugeMetricFamily(f"plateful_{field}", f"Status.{field}", getattr(status, field))


class _RequestHandler(MetricsHandler):
    """Serves the metrics, except to a revoked certificate."""

    server: "_MetricsServer"

    def do_GET(self) -> None:
        try:
            if isinstance(self.connection, ssl.SSLSocket):
                certificate = ssl.DER_cert_to_PEM_cert(self.connection.getpeercert(True) or b"")
                self.server.access.check_certificate(certificate.encode())
        except Revoked as error:
            log.warning("rejected a metrics request: %s", error, extra={"reason": error.reason()})
            self.send_error(HTTPStatus.FORBIDDEN, explain=str(error))
        else:
            super().do_GET()


class _MetricsServer(ThreadingTCPServer):
    """An HTTP server with one thread for each connection, and limits on their count and age."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: str, identity: DeviceIdentity | None, access: AccessPolicy) -> None:
        self._identity, self.access = identity, access
        self._deadlines: dict[socket.socket, float] = {}
        """The open connections, oldest first."""
        self._lock = threading.Lock()
        host, _, port = address.rpartition(":")
        resolved = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
        self.address_family = resolved[0][0]
        super().__init__(cast(tuple[str, int], resolved[0][4]), _RequestHandler)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = self.socket.accept()
        if self._identity:
            # The handshake runs in the connection's thread, on its first read.
            connection = self._identity.get_ssl_context().wrap_socket(
                connection, server_side=True, do_handshake_on_connect=False
            )
        with self._lock:
            self._deadlines[connection] = time.monotonic() + CONNECTION_TIMEOUT_SECONDS
        return connection, peer

    def service_actions(self) -> None:
        """Disconnect the expired connections, and the oldest ones above the limit.

        Rejecting the newest instead would let idle connections block every scrape.
        """
        with self._lock:
            for connection, deadline in list(self._deadlines.items()):
                if len(self._deadlines) > MAX_CONNECTIONS or deadline < time.monotonic():
                    del self._deadlines[connection]
                    with suppress(OSError):
                        # SSLSocket.shutdown would discard TLS state that another thread uses.
                        socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._deadlines.pop(request, None)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # A failed handshake or a disconnect.
            log.exception("cannot serve metrics")


def start_metrics_server(
    address: str,
    get_status: Callable[[], Status],
    identity: DeviceIdentity | None,
    access: AccessPolicy,
) -> None:
    """Serve the metrics on `address` from a background thread, with mutual TLS if `identity`."""
    REGISTRY.register(_StatusCollector(get_status))
    try:
        server = _MetricsServer(address, identity, access)
    except OSError as error:
        raise CannotListen(f"cannot serve metrics on {address}: {error}") from None
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
