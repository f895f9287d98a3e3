"""Running the owner's job, and carrying its messages to and from devices."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

from flwr.app import Context, RecordDict

from hushfleet.access.bundles import Credentials
from hushfleet.access.certificates import Role
from hushfleet.errors import InputError
from hushfleet.federation import flower
from hushfleet.federation.job import Job, Model, RoundReport
from hushfleet_cloud.grid import StreamGrid
from hushfleet_cloud.presence import Presence
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.server_app import server_app
from hushfleet_cloud.store import Store
from hushfleet_protos.training_pb2 import FlowerMessage, Progress, TrainRequest

# How long a job waits for enough devices to attach, and then for them all to load torch.
ATTACH_TIMEOUT_S, JOIN_TIMEOUT_S = 20, 120

log = logging.getLogger(__name__)


@dataclass
class Training:
    credentials: Credentials
    store: Store
    presence: Presence
    grid: StreamGrid | None = None

    async def coordinate(self) -> None:
        """Runs for as long as this process is the one that coordinates training."""
        await asyncio.Event().wait()

    @allow(Role.OWNER)
    async def train(self, request: TrainRequest, call: Call) -> None:
        job = self.credentials.from_owner(Job, request.job)
        if self.grid:
            raise InputError("another job is running", "Wait for it, or stop its command.")
        loop = asyncio.get_running_loop()

        async def send(news: RoundReport | Model) -> None:
            field = "model" if isinstance(news, Model) else "round"
            await call.send(Progress(**{field: news.to_bytes()}))

        def report(news: RoundReport | Model) -> None:
            asyncio.run_coroutine_threadsafe(send(news), loop).result()

        grid = self.grid = StreamGrid(job.version)
        self.presence.announce(job=job.version)
        try:
            await self._gather(grid, job.recipe.training.min_devices)
            app = server_app(job, request.job, request.weights, report)
            context = Context(job.version, flower.SERVER_NODE, {}, RecordDict(), {})
            await asyncio.to_thread(app, grid, context)
            log.info("job %d is finished", job.version)
        finally:
            self.presence.announce(job=0)
            self.grid = None
            grid.close()

    @allow(Role.DEVICE)
    async def federate(self, replies: AsyncIterator[FlowerMessage], call: Call) -> None:
        if not (grid := self.grid):
            raise InputError("no job is running")
        loop, tasks = asyncio.get_running_loop(), asyncio.Queue[bytes | None]()

        async def receive(node: int) -> None:
            try:
                async for reply in replies:
                    grid.receive(node, reply.message)
            finally:
                tasks.put_nowait(None)

        with grid.joined(
            call.caller.name, lambda task: loop.call_soon_threadsafe(tasks.put_nowait, task)
        ) as node:
            receiving = asyncio.create_task(receive(node))
            try:
                while task := await tasks.get():
                    await call.send(FlowerMessage(message=task))
            finally:
                receiving.cancel()

    async def _gather(self, grid: StreamGrid, minimum: int) -> None:
        for tick in range(10 * JOIN_TIMEOUT_S):
            able = self.presence.devices(training=True)
            if len(able) >= minimum and able <= grid.devices():
                break
            if len(able) < minimum and tick >= 10 * ATTACH_TIMEOUT_S:
                raise InputError(
                    f"the job needs {minimum} devices with training data, and has {len(able)}",
                    "Start `hushfleet edge run` on more of them, or lower min_devices.",
                )
            await asyncio.sleep(0.1)
        grid.take_roll()
