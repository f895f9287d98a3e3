"""Keeping worker processes busy. SEAL holds the GIL, so threads would not do."""

import asyncio
import contextlib
import logging
import secrets
from collections import deque
from dataclasses import dataclass

from hushfleet.access.bundles import CloudBundle
from hushfleet.support import logs, processes
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError
from hushfleet.support.processes import ChildDied
from hushfleet_cloud import metrics
from hushfleet_cloud.inference import worker
from hushfleet_cloud.store import OUTAGES, Store, tasks

IDLE_S = 1  # between looks for records that came through another replica

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _DirectCall:
    """A request whose caller is waiting for the reply, and which is never stored."""

    device: str
    release: int
    request: bytes
    reply: asyncio.Future[bytes]


class Pool:
    def __init__(self, bundle: CloudBundle, store: Store, clock: Clock = SYSTEM_CLOCK) -> None:
        self._bundle = bundle
        self._store = store
        self._clock = clock
        self._direct: deque[_DirectCall] = deque()
        self._work = asyncio.Event()

    def wake(self) -> None:
        """Tell idle workers that there is work."""
        self._work.set()

    async def infer(self, device: str, release: int, request: bytes) -> bytes:
        """Have the next free worker answer a direct call."""
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._direct.append(_DirectCall(device, release, request, reply))
        self.wake()
        return await reply

    async def run_worker(self) -> None:
        """Keep one worker process busy, and replace it whenever it dies."""
        while True:
            name = secrets.token_hex(8)
            with processes.Child() as child:
                try:
                    await self._start(child, name)
                    while True:
                        if not await self._next(child, name):
                            await self._rest()
                except ChildDied:
                    log.warning("a worker died, and is being replaced")
                    metrics.WORKER_DEATHS.inc()
            with contextlib.suppress(Exception):  # its lease will run out by itself
                await asyncio.to_thread(self._store.tasks.hold, name, 0)

    async def _start(self, child: processes.Child, name: str) -> None:
        bundle = self._bundle.to_bytes()
        started = child.submit(worker.start, name, bundle, *self._store.arguments)
        try:
            await asyncio.wrap_future(started)
        except ChildDied:
            raise
        except Exception as error:
            log.exception("a worker could not start")
            raise ChildDied("its process could not start") from error

    async def _next(self, child: processes.Child, name: str) -> bool:
        """Do one thing, if there is any. Direct calls go first, since their callers are waiting."""
        self._work.clear()
        if child.exit_code is not None:  # it died while idle, so no call is to blame
            raise ChildDied(f"its process {processes.ending(child.exit_code)}")
        if self._direct:
            await self._answer_call(child, self._direct.popleft())
            return True
        if self._store.room.is_short:
            return False
        began = self._clock.monotonic()
        try:
            running = asyncio.wrap_future(child.submit(worker.answer_next))
            while not (await asyncio.wait([running], timeout=tasks.LEASE_S / 3))[0]:
                await asyncio.to_thread(self._store.tasks.hold, name, tasks.LEASE_S)
            busy = running.result()
        except ChildDied:
            raise
        except OUTAGES as error:
            log.error("an evaluation must wait for the store: %s", logs.first_line(error))
            await asyncio.sleep(IDLE_S)
            return False
        except Exception:
            log.exception("an evaluation failed, and will be tried again")
            return False
        if busy:
            metrics.EVALUATION.observe(self._clock.monotonic() - began)
        return busy

    async def _answer_call(self, child: processes.Child, call: _DirectCall) -> None:
        reply = call.reply
        if reply.cancelled():  # its deadline passed while it waited
            return
        running = asyncio.wrap_future(
            child.submit(worker.infer, call.device, call.release, call.request)
        )
        await asyncio.wait([running])
        error = running.exception()
        died = isinstance(error, ChildDied)
        if not reply.cancelled():
            if error:
                reply.set_exception(InputError("the request stopped its worker") if died else error)
            else:
                reply.set_result(running.result())
        if died:
            running.result()  # raises ChildDied, so that the worker is replaced

    async def _rest(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._work.wait(), IDLE_S)
