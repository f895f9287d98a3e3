"""Serving the page on loopback, to whoever has its token."""

import hmac
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from hushfleet.support.errors import InputError
from hushfleet_cli.dashboard import page
from hushfleet_reader.reader import Reader


class Dashboard(ThreadingHTTPServer):
    def __init__(self, reader: Reader, port: int) -> None:
        reader.fleet()  # a cloud that is away, or a revoked key, fails now and not in the browser
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
        # In the path and not a cookie, which a browser would show to every port of this machine.
        self.path = f"/{secrets.token_urlsafe(24)}/"
        self.url = f"http://127.0.0.1:{self.server_port}{self.path}"
        self.reader = reader
        self.drawing = threading.Lock()


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if not hmac.compare_digest(url.path.encode(), self.server.path.encode()):
            self.send_error(HTTPStatus.FORBIDDEN, "Use the whole address that was printed")
            return
        query = dict(parse_qsl(url.query))
        with self.server.drawing:
            body = page.render(self.server.reader, query.get("device"), query.get("span")).encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("X-Frame-Options", "DENY")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Each line would hold the token."""
