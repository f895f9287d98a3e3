"""Putting the service together, and running it until it is told to stop."""

import asyncio
import logging
import signal
from pathlib import Path

import grpc

from hushfleet import link
from hushfleet.access.bundles import Address, CloudBundle
from hushfleet.errors import InputError
from hushfleet_cloud import rpc
from hushfleet_cloud.pool import Pool
from hushfleet_cloud.presence import Presence
from hushfleet_cloud.services.devices import Devices
from hushfleet_cloud.services.reading import Reading
from hushfleet_cloud.services.releases import Releases
from hushfleet_cloud.services.training import Training
from hushfleet_cloud.store import Store
from hushfleet_protos import devices_pb2, reading_pb2, releases_pb2, training_pb2

GRACE_S = 1

log = logging.getLogger(__name__)


async def serve(bundle: CloudBundle, folder: Path, listen: Address | None, workers: int) -> None:
    credentials, store = bundle.credentials, Store(folder)
    store.migrate()
    presence, pool = Presence(store.newest_release()), Pool(bundle, store)
    training = Training(credentials, store, presence)
    services = {
        devices_pb2: Devices(store, presence, pool),
        reading_pb2: Reading(store, presence),
        releases_pb2: Releases(credentials, store, presence),
        training_pb2: training,
    }
    server = grpc.aio.server(
        handlers=[
            rpc.handlers(service, methods, credentials.authority)
            for module, methods in services.items()
            for service in module.DESCRIPTOR.services_by_name.values()
        ],
        options=[*link.OPTIONS, ("grpc.so_reuseport", 0)],
    )
    public = credentials.cloud
    address = listen or (public if public.is_loopback else Address("::", public.port))
    tls = grpc.ssl_server_credentials(
        [(credentials.key, credentials.certificate)], credentials.authority, True
    )
    try:
        server.add_secure_port(str(address), tls)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}", "Stop what is using that port, or pass --listen."
        ) from None

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await server.start()
    log.info("listening on %s", address)
    async with asyncio.TaskGroup() as group:
        working = [group.create_task(pool.work()) for _ in range(workers)]
        working.append(group.create_task(training.coordinate()))
        await stop.wait()
        await server.stop(GRACE_S)
        for task in working:
            task.cancel()
