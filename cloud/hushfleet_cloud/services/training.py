"""Running the owner's job, and carrying its messages to and from devices."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hushfleet.access.bundles import Credentials
from hushfleet.access.pki.certificates import Role
from hushfleet.job import Checkpoint, Job
from hushfleet.support.clock import Clock
from hushfleet.support.errors import Error, InputError, Unreachable
from hushfleet_cloud import server_app
from hushfleet_cloud.cluster_state import ClusterState
from hushfleet_cloud.rpc import Call, allow
from hushfleet_cloud.store import Store
from hushfleet_cloud.training.grid import Closed, StreamGrid
from hushfleet_protos.training_pb2 import (
    FlowerMessage,
    Progress,
    StopRequest,
    TrainRequest,
)

# How long a job waits for enough devices to attach, and then for them all to start a trainer.
ATTACH_TIMEOUT_S = 20
JOIN_TIMEOUT_S = 120
_POLLS_A_SECOND = 10

log = logging.getLogger(__name__)


@dataclass
class _Run:
    """A job as this replica runs it."""

    job: Job
    checkpoint: Checkpoint
    grid: StreamGrid
    resumed: bool  # from the store, and not newly submitted
    followers: int = 0  # the owner's open Train calls
    joined: int = 0  # how many devices it started with
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


@dataclass(frozen=True)
class _StoredJournal:
    """A run's journal, for the ServerApp's thread."""

    save_with: Callable[[Checkpoint, Sequence[bytes]], None]
    store: Store
    version: int

    def save(self, checkpoint: Checkpoint, entries: Sequence[bytes] = ()) -> None:
        self.save_with(checkpoint, entries)

    def entry(self, position: int) -> bytes:
        return self.store.coordination.history_entry(self.version, position)


class TrainingService:
    def __init__(
        self, credentials: Credentials, store: Store, cluster: ClusterState, clock: Clock
    ) -> None:
        self._credentials = credentials
        self._store = store
        self._cluster = cluster
        self._clock = clock
        self._run: _Run | None = None
        self._coordinating = False
        self._submitted = asyncio.Event()
        self._saving = asyncio.Lock()

    async def coordinate(self) -> None:
        """Resume the stored job, and then run each new one, until this is cancelled."""
        try:
            self._run = None
            if saved := await asyncio.to_thread(self._store.coordination.checkpoint):
                try:
                    self._run = self._open(Checkpoint.from_bytes(saved), resumed=True)
                except Error as error:
                    log.warning("the last job cannot be resumed: %s", error)
            self._coordinating = True
            while True:
                self._submitted.clear()
                if self._run and not self._run.checkpoint.ended:
                    await self._run_job(self._run)
                else:
                    await self._cluster.announce_job(0)
                    await self._submitted.wait()
        finally:
            self._coordinating = False
            if self._run:
                self._run.grid.close()
                self._run.changed.set()

    @allow(Role.OWNER)
    async def train(self, request: TrainRequest, call: Call) -> None:
        """Submit a job, and stream its history until it ends."""
        run = await self._submit(Checkpoint.from_bytes(request.checkpoint))
        sent = run.checkpoint.position_after(request.head)
        told_joined = sent > 1
        read_entry = self._store.coordination.history_entry
        run.followers += 1
        try:
            while True:
                changed = run.changed
                checkpoint = run.checkpoint
                if run.joined and not told_joined:
                    await call.send(Progress(joined=run.joined))
                    told_joined = True
                for position in range(sent, len(checkpoint.heads)):
                    entry = await asyncio.to_thread(read_entry, run.job.version, position)
                    await call.send(Progress(entry=entry))
                sent = len(checkpoint.heads)
                if checkpoint.complete:
                    return
                if checkpoint.failure:
                    raise InputError(checkpoint.failure)
                await changed.wait()
                self._current()  # raises if another replica has taken over
        finally:
            run.followers -= 1

    @allow(Role.OWNER)
    async def stop(self, request: StopRequest, call: Call) -> Progress:
        if (run := self._current()) and run.job.version == request.job:
            await self._fail(run, "the job was stopped")
        return Progress()

    @allow(Role.DEVICE)
    async def federate(self, replies: AsyncIterator[FlowerMessage], call: Call) -> None:
        """Carry one device's Flower messages. An empty one tells it that the job has ended."""
        run = self._current()
        if not run or run.checkpoint.ended:
            return await call.send(FlowerMessage())
        loop = asyncio.get_running_loop()
        outgoing = asyncio.Queue[bytes | None]()

        async def receive(node: int) -> None:
            try:
                async for reply in replies:
                    run.grid.receive(node, reply.message)
            except Error as error:
                log.warning("%s leaves the job: %s", call.caller.name, error)
            finally:
                outgoing.put_nowait(None)

        with run.grid.joined(
            call.caller.name, lambda data: loop.call_soon_threadsafe(outgoing.put_nowait, data)
        ) as node:
            receiving = asyncio.create_task(receive(node))
            try:
                while message := await outgoing.get():
                    await call.send(FlowerMessage(message=message))
            finally:
                receiving.cancel()
        if run.checkpoint.ended:
            await call.send(FlowerMessage())
        return None

    def _current(self) -> _Run | None:
        if not self._coordinating:
            raise Unreachable("this process does not coordinate training")
        return self._run

    def _open(self, checkpoint: Checkpoint, *, resumed: bool) -> _Run:
        job = self._credentials.from_owner(Job, checkpoint.signed_job)
        grid = StreamGrid(job.version, self._clock)
        return _Run(job, replace(checkpoint, history=()), grid, resumed=resumed)

    async def _submit(self, checkpoint: Checkpoint) -> _Run:
        """Return the job's run, and start it if it is new.

        It takes the place of an older job only if that one has ended or nobody follows it.
        """
        old = self._current()
        if old and old.checkpoint.signed_job == checkpoint.signed_job:
            return old
        run = self._open(checkpoint, resumed=False)
        server_app.refuse_expired(run.job, self._clock)
        if old and run.job.version <= old.job.version:
            raise InputError(f"job {run.job.version} is not newer than job {old.job.version}")
        if old and old.followers and not old.checkpoint.ended:
            raise InputError("another job is running", "Wait for it, or stop its command.")
        self._run = run
        # The new job is stored first. Ending the old one lets the coordinator start it.
        try:
            await self._save(run, run.checkpoint, checkpoint.history)
        finally:
            if old:
                await self._fail(old, f"job {run.job.version} took its place")
        self._submitted.set()
        return run

    async def _run_job(self, run: _Run) -> None:
        """Announce the job, wait for its devices, and run the ServerApp in a thread."""
        loop = asyncio.get_running_loop()

        def save(checkpoint: Checkpoint, entries: Sequence[bytes]) -> None:
            run.grid.check_open()
            asyncio.run_coroutine_threadsafe(self._save(run, checkpoint, entries), loop).result()

        try:
            server_app.refuse_expired(run.job, self._clock)
            number = run.job.first_sum + len(run.checkpoint.contributors)
            log.info("job %d starts at round %d", run.job.version, max(number, 1))
            await self._cluster.announce_job(run.job.version)
            with contextlib.suppress(Closed):
                await self._await_devices(run)
                run.joined = len(run.grid.devices())
                run.wake()
                journal = _StoredJournal(save, self._store, run.job.version)
                await asyncio.to_thread(
                    server_app.carry_on, run.grid, run.checkpoint, journal, self._clock
                )
        except Error as error:
            await self._fail(run, str(error))
        except Exception:
            log.exception("job %d failed", run.job.version)
            await self._fail(run, "the job failed; see the cloud's log")
        run.grid.close()
        log.info("job %d has ended", run.job.version)

    async def _fail(self, run: _Run, reason: str) -> None:
        await self._save(run, replace(run.checkpoint, failure=reason))
        run.grid.close()

    async def _save(self, run: _Run, checkpoint: Checkpoint, entries: Sequence[bytes] = ()) -> None:
        async with self._saving:
            if run.checkpoint.ended:
                return
            if run is self._run and self._coordinating:
                await asyncio.to_thread(
                    self._store.coordination.save_checkpoint,
                    run.job.version,
                    checkpoint.to_bytes(),
                    dict(enumerate(entries, len(checkpoint.heads) - len(entries))),
                )
            run.checkpoint = checkpoint
            run.wake()

    async def _await_devices(self, run: _Run) -> None:
        """Wait for the devices that are attached. Any others join at a later round."""
        settings = run.job.job_config.training
        expected = max((settings.min_devices, *run.checkpoint.contributors[-1:]))
        for poll in range(_POLLS_A_SECOND * JOIN_TIMEOUT_S):
            run.grid.check_open()
            waited_s = poll / _POLLS_A_SECOND
            late = waited_s >= ATTACH_TIMEOUT_S
            able = await asyncio.to_thread(self._store.activity.able_to_train)
            joined = run.grid.devices()
            enough = len(joined) >= (settings.min_devices if late else expected)
            if enough and (joined.issuperset(able) or waited_s >= settings.round_timeout_s):
                return
            if late and len(able) < settings.min_devices and not run.resumed:
                raise InputError(
                    f"the job needs {settings.min_devices} devices with training data, "
                    f"and has {len(able)}",
                    "Start `hushfleet edge run` on more of them.",
                )
            await asyncio.sleep(1 / _POLLS_A_SECOND)
