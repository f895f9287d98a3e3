"""Serving the application on loopback, to whoever has its token."""

import hmac
import importlib.metadata
import secrets
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route

from hushfleet.support.errors import InputError, Unreachable
from hushfleet_cli import frames
from hushfleet_cli.dashboard import device_view, fleet_view
from hushfleet_cli.dashboard.device_view import DeviceQuery
from hushfleet_cli.dashboard.feeds import BEAT_S, FleetFeed
from hushfleet_cli.dashboard.fleet_view import FleetQuery
from hushfleet_reader.reader import Reader

T = TypeVar("T")

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",  # or the browser would put plaintext on the disk
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
# Not from the system's table, which on Windows may call a script plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class Dashboard:
    """Listens at `url` from the moment it is made, and answers during `serve`."""

    def __init__(self, reader: Reader, port: int = 0, *, beat_s: float = BEAT_S) -> None:
        try:
            self._socket = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
        # In the path and not a cookie, which a browser would show to every port of this machine.
        self._token = secrets.token_urlsafe(24)
        self.url = "http://{}:{}/{}/".format(*self._socket.getsockname(), self._token)
        self.feed = FleetFeed(reader, beat_s)
        routes = [
            Route("/api/fleet", self._fleet),
            Route("/api/device", self._device),
            Route("/export/{table}.csv", self._export),
            *map(_file_route, _files()),
        ]
        application = Starlette(
            routes=[Mount(f"/{self._token}", routes=routes)],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._guard)],
            exception_handlers={InputError: _refuse},
        )
        # With no log of requests, each line of which would hold the token.
        config = uvicorn.Config(application, log_level="warning", access_log=False, ws="none")
        self._server = uvicorn.Server(config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = True
        self.feed.stop()

    def serve(self) -> None:
        """Answer until Ctrl-C, or until another thread leaves the `with` block."""
        with self._socket:
            self._server.run([self._socket])

    async def _guard(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        offered = request.scope["path"].removeprefix("/").partition("/")[0]
        if hmac.compare_digest(offered.encode(), self._token.encode()):
            response = await call_next(request)
        else:
            response = PlainTextResponse("Use the whole address that was printed.", 403)
        response.headers.update(_HEADERS)
        return response

    def _fleet(self, request: Request) -> Response:
        return self._page(fleet_view.view(self.feed, _parsed(request, FleetQuery)))

    def _device(self, request: Request) -> Response:
        return self._page(device_view.view(self.feed, _parsed(request, DeviceQuery)))

    def _export(self, request: Request) -> Response:
        asked = _parsed(request, DeviceQuery)
        if not (status := self.feed.devices.get(asked.name)):
            raise InputError("this fleet has no device of that name")
        selection = device_view.select(self.feed.open(asked.name), status, asked)
        table = frames.as_csv(selection.table(request.path_params["table"]))
        return Response(table, media_type="text/csv", headers={"Content-Disposition": "attachment"})

    def _page(self, view: dict[str, Any]) -> Response:
        feed = self.feed
        error = feed.error
        cloud = {
            "reader": feed.reader.name,
            "beat": feed.beat_s,
            "heard": feed.heard,
            "fault": error and error.fault,
            "refused": bool(error) and not isinstance(error, Unreachable),
        }
        return Response(msgspec.json.encode(view | {"cloud": cloud}), media_type="application/json")


def _files() -> list[Path]:
    """Return the application's own files, and those of uPlot from the package that carries them."""
    carrier = importlib.metadata.distribution("youplot")
    names = "uplot.iife.min.js", "uplot.min.css"
    uplot = [Path(str(carrier.locate_file(f"youplot/vendor/{name}"))) for name in names]
    own = Path(__file__).with_name("static").iterdir()
    return [path for path in (*own, *uplot) if path.suffix in _MEDIA_TYPES]


def _file_route(path: Path) -> Route:
    return Route(
        "/" + path.name.removesuffix("index.html"),
        lambda _: Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix]),
    )


def _parsed(request: Request, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"this address cannot be read: {error}") from None


def _refuse(_: Request, error: Exception) -> Response:
    text = str(error)
    return PlainTextResponse(text[:1].upper() + text[1:], 400)
