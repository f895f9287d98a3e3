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

from hushfleet.access.bundles import CloudBundle
from hushfleet.access.pki.credentials import Address
from hushfleet.support.clock import SYSTEM_CLOCK
from hushfleet_cloud import cluster_state, metrics
from hushfleet_cloud.coordinator import LEASE_S, Coordinator
from hushfleet_cloud.inference.pool import Pool
from hushfleet_cloud.limits import Limits
from hushfleet_cloud.listener import Listener, refuse_taken
from hushfleet_cloud.rpc import AuthInterceptor
from hushfleet_cloud.services.devices import DevicesService
from hushfleet_cloud.services.members import MembersService
from hushfleet_cloud.services.reading import ReadingService
from hushfleet_cloud.services.releases import ReleasesService
from hushfleet_cloud.services.training import TrainingService
from hushfleet_cloud.store import Store
from hushfleet_protos import (
    devices_pb2,
    inference_pb2,
    members_pb2,
    reading_pb2,
    releases_pb2,
    training_pb2,
)

SWEEP_S = 3600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerSettings:
    data: Path | str
    workers: int
    listen: Address | None = None
    metrics: Address | None = None
    keep_days: float | None = None


async def serve(bundle: CloudBundle, settings: ServerSettings) -> None:
    credentials, store = bundle.credentials, Store(settings.data)
    store.migrate()
    store.belong_to(credentials.authority)
    news, pool = cluster_state.ClusterState(bundle, store), Pool(bundle, store)
    gate, training = (
        AuthInterceptor(credentials.authority, store),
        TrainingService(credentials, store, news),
    )
    news.on_revocation_list = gate.enforce
    await news.refresh()
    coordinator = Coordinator(store, training.coordinate)
    devices, checks = DevicesService(store, news, pool, Limits()), health.aio.HealthServicer()
    handlers = [
        gate.handlers(devices_pb2, devices),
        gate.handlers(inference_pb2, devices),
        gate.handlers(members_pb2, MembersService(credentials, store, news, pool)),
        gate.handlers(reading_pb2, ReadingService(credentials, store, news)),
        gate.handlers(releases_pb2, ReleasesService(credentials, store, news, pool)),
        gate.handlers(training_pb2, training, active=coordinator.leads),
    ]

    def add_services(server: grpc.aio.Server) -> None:
        server.add_generic_rpc_handlers(handlers)
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)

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
        if warning := news.bundle.credentials.identity.expiry_warning(SYSTEM_CLOCK.now()):
            log.warning("%s: the owner must run `hushfleet renew`", warning)
        if coordinator.leads():
            before = settings.keep_days and time.time() - settings.keep_days * 86_400
            if count := await asyncio.to_thread(store.history.expire, before):
                log.info("%d records have expired", count)

    async def renew() -> None:
        await listener.renew(news.bundle.credentials)

    public = news.bundle.credentials.cloud
    address = settings.listen or (public if public.is_loopback else Address("::", public.port))
    await refuse_taken(address, news.bundle.credentials)
    await coordinator.campaign()
    listener = await Listener.open(address, add_services, news.bundle.credentials)
    async with asyncio.TaskGroup() as group:
        chores = [
            _every(cluster_state.POLL_S, poll),
            _every(cluster_state.POLL_S, renew),
            _every(cluster_state.HEARTBEAT_S, news.heartbeat),
            _every(LEASE_S / 8, coordinator.campaign),
            _every(SWEEP_S, sweep),
            *(pool.run_worker() for _ in range(settings.workers)),
        ]
        running = [group.create_task(chore) for chore in chores]
        await stop.wait()
        await checks.enter_graceful_shutdown()
        news.close()
        await listener.close()
        for task in running:
            task.cancel()
    await coordinator.resign()


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    """A chore that fails, as when the database restarts, is tried again at its next turn."""
    while True:
        try:
            await chore()
        except Exception as error:
            log.error("%s failed: %s", chore.__name__, str(error).partition("\n")[0])
        await asyncio.sleep(seconds)
