"""The port that the cloud serves on, and the certificate that it shows there."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import grpc

from hushfleet import transport
from hushfleet.access.pki.credentials import Address, Credentials
from hushfleet.support.errors import InputError

GRACE_S = 5  # for calls under way when a server stops

log = logging.getLogger(__name__)


@dataclass
class Listener:
    """The gRPC server, which is replaced when its certificate is renewed."""

    address: Address
    add_services: Callable[[grpc.aio.Server], None]
    _shown: Credentials
    _server: grpc.aio.Server

    @classmethod
    async def open(
        cls, address: Address, add_services: Callable[[grpc.aio.Server], None], shown: Credentials
    ) -> Self:
        server = await _start(address, add_services, shown)
        log.info("listening on %s", address)
        return cls(address, add_services, shown, server)

    async def renew(self, newest: Credentials, now: float) -> None:
        """Move to a newer certificate, once the one on show is near its end.

        It takes a new server. gRPC can swap a certificate in place, but then frees the old one
        under handshakes that are still using it, and the process aborts.
        """
        near_its_end = self._shown.identity.expiry_warning(now)
        if near_its_end and newest.certificate != self._shown.certificate:
            old = self._server
            self._server = await _start(self.address, self.add_services, newest)
            self._shown = newest
            await old.stop(GRACE_S)
            log.info("showing the renewed certificate")

    async def close(self) -> None:
        await self._server.stop(GRACE_S)


async def refuse_taken(address: Address, shown: Credentials) -> None:
    """Raise if the port is in use. A Listener shares its port, and so would not notice."""
    await (await _start(address, lambda _: None, shown, shared=False)).stop(0)


async def _start(
    address: Address,
    add_services: Callable[[grpc.aio.Server], None],
    shown: Credentials,
    *,
    shared: bool = True,
) -> grpc.aio.Server:
    server = grpc.aio.server(
        options=[*transport.OPTIONS, transport.NARROW, ("grpc.so_reuseport", int(shared))]
    )
    add_services(server)
    tls = grpc.ssl_server_credentials(
        [(shown.key, shown.certificate)],
        root_certificates=shown.authority,
        require_client_auth=True,
    )
    try:
        server.add_secure_port(str(address), tls)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}", "Stop what is using that port, or pass --listen."
        ) from None
    await server.start()
    return server
