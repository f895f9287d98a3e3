"""Prometheus metrics and probes. They count and time things, and hold no name or value."""

import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import Counter, Gauge, Histogram, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from hushfleet.access.pki.credentials import Address
from hushfleet.support.errors import InputError

CALLS = Counter("hushfleet_calls", "Finished calls.", ["method", "code"])
STORED_BYTES = Counter("hushfleet_stored_bytes", "Bytes of new records.")
EVALUATION = Histogram("hushfleet_evaluation_seconds", "A worker's time for one record.")
WORKER_DEATHS = Counter("hushfleet_worker_deaths", "Workers that died and were replaced.")
WAITING = Gauge("hushfleet_waiting_records", "New records with no answer, on all replicas.")
ATTACHED = Gauge("hushfleet_attached_devices", "Devices attached to this replica.")
COORDINATOR = Gauge("hushfleet_coordinator", "1 on the replica that runs training.")
READY = Gauge("hushfleet_ready", "1 while this replica can store records.")
DISK_FULL = Gauge("hushfleet_disk_full", "1 while the database lacks room for new records.")
OBJECT_STORE_UP = Gauge("hushfleet_object_store_up", "1 unless an object store fails to answer.")
CERTIFICATE_EXPIRY = Gauge(
    "hushfleet_certificate_expiry_timestamp_seconds", "When the cloud's newest certificate ends."
)


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


def serve(address: Address, ready: Callable[[], bool]) -> None:
    """Answer /metrics, /livez and /readyz in plain HTTP, which probes can speak."""
    exposition = make_wsgi_app()

    def app(environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        if (path := environ["PATH_INFO"]) == "/metrics":
            return exposition(environ, respond)  # type: ignore[no-any-return]
        probes = {"/livez": "200 OK", "/readyz": "200 OK" if ready() else "503 Service Unavailable"}
        respond(probes.get(path, "404 Not Found"), [])
        return []

    class Server(ThreadingWSGIServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

    try:
        server = make_server(address.host, address.port, app, Server, _Quiet)
    except OSError as error:
        raise InputError(f"cannot serve metrics on {address}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
