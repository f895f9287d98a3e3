"""Putting one replica together, and running it until it is told to stop."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from hushfleet import link
from hushfleet.access.bundles import CloudBundle
from hushfleet.access.credentials import Address
from hushfleet.errors import InputError
from hushfleet_cloud import metrics, presence
from hushfleet_cloud.coordinator import LEASE_S, Coordinator
from hushfleet_cloud.limits import Limits
from hushfleet_cloud.pool import Pool
from hushfleet_cloud.rpc import Gate
from hushfleet_cloud.services.devices import Devices
from hushfleet_cloud.services.members import Members
from hushfleet_cloud.services.reading import Reading
from hushfleet_cloud.services.releases import Releases
from hushfleet_cloud.services.training import Training
from hushfleet_cloud.store import Store
from hushfleet_protos import (
    devices_pb2,
    inference_pb2,
    members_pb2,
    reading_pb2,
    releases_pb2,
    training_pb2,
)

GRACE_S = 5  # for calls under way at shutdown
SWEEP_S = 3600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    data: Path | str
    workers: int
    listen: Address | None = None
    metrics: Address | None = None
    keep_days: float | None = None


async def serve(bundle: CloudBundle, settings: Settings) -> None:
    credentials, store = bundle.credentials, Store(settings.data)
    store.migrate()
    news, pool = presence.Presence(bundle, store), Pool(bundle, store)
    gate, training = Gate(credentials.authority, store), Training(credentials, store, news)
    news.on_roster = gate.enforce
    await news.refresh()
    coordinator, devices = (
        Coordinator(store, training.coordinate),
        Devices(store, news, pool, Limits()),
    )

    server = grpc.aio.server(options=[*link.OPTIONS, ("grpc.so_reuseport", 0)])
    for module, methods in {
        devices_pb2: devices,
        inference_pb2: devices,
        members_pb2: Members(credentials, store, news),
        reading_pb2: Reading(credentials, store, news),
        releases_pb2: Releases(credentials, store, news, pool),
        training_pb2: training,
    }.items():
        [service] = module.DESCRIPTOR.services_by_name.values()
        active = coordinator.leads if methods is training else lambda: True
        server.add_generic_rpc_handlers([gate.handlers(service, methods, active)])
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address = _listen(server, news, settings.listen)

    stop, ready = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if settings.metrics:
        metrics.serve(settings.metrics, lambda: ready.is_set() and not stop.is_set())

    async def poll() -> None:
        """A replica that cannot reach the store is not ready."""
        states = health_pb2.HealthCheckResponse
        try:
            await news.poll()
        except Exception:
            ready.clear()
            raise
        else:
            ready.set()
        finally:
            await checks.set("", states.SERVING if ready.is_set() else states.NOT_SERVING)

    async def sweep() -> None:
        if warning := news.bundle.credentials.identity.warning:
            log.warning("%s: the owner must run `hushfleet renew`", warning)
        if coordinator.leads():
            before = settings.keep_days and time.time() - settings.keep_days * 86_400
            if count := await asyncio.to_thread(store.history.expire, before):
                log.info("%d records have expired", count)

    await coordinator.campaign()
    await server.start()
    log.info("listening on %s", address)
    async with asyncio.TaskGroup() as group:
        chores = [
            _every(presence.POLL_S, poll),
            _every(presence.HEARTBEAT_S, news.heartbeat),
            _every(LEASE_S / 8, coordinator.campaign),
            _every(SWEEP_S, sweep),
            *(pool.run_worker() for _ in range(settings.workers)),
        ]
        running = [group.create_task(chore) for chore in chores]
        await stop.wait()
        await checks.enter_graceful_shutdown()
        news.close()
        await server.stop(GRACE_S)
        for task in running:
            task.cancel()
    await coordinator.resign()


def _listen(server: grpc.aio.Server, news: presence.Presence, listen: Address | None) -> Address:
    served = set[bytes]()

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """Asked at each handshake. gRPC rebuilds its shared TLS state unless the answer is None."""
        if news.bundle.credentials.certificate in served:
            return None
        return certificate()

    def certificate() -> grpc.ServerCertificateConfiguration:
        mine = news.bundle.credentials
        served.add(mine.certificate)
        return grpc.ssl_server_certificate_configuration(
            [(mine.key, mine.certificate)], mine.authority
        )

    public = news.bundle.credentials.cloud
    address = listen or (public if public.is_loopback else Address("::", public.port))
    try:
        tls = grpc.dynamic_ssl_server_credentials(certificate(), renewed, True)  # type: ignore[arg-type]
        server.add_secure_port(str(address), tls)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}", "Stop what is using that port, or pass --listen."
        ) from None
    return address


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    """A chore that fails, as when the database restarts, is tried again at its next turn."""
    while True:
        try:
            await chore()
        except Exception as error:
            log.error("%s failed: %s", chore.__name__, str(error).partition("\n")[0])
        await asyncio.sleep(seconds)
