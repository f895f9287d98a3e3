"""One replica at a time runs training and retention. It holds a lease in the store."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet_cloud import metrics
from hushfleet_cloud.store import Store

LEASE_S = 8

log = logging.getLogger(__name__)


class Coordinator:
    """Runs `duty` for as long as this replica holds the lease."""

    def __init__(
        self,
        store: Store,
        duty: Callable[[], Coroutine[Any, Any, None]],
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._take_lease = store.coordination.take_lease
        self._duty = duty
        self._clock = clock
        self._name = secrets.token_hex(8)
        self._until = 0.0  # when the lease ends, by the monotonic clock
        self._task: asyncio.Task[None] | None = None

    def leads(self) -> bool:
        return self._clock.monotonic() < self._until

    async def campaign(self) -> None:
        """Take or extend the lease, and start or stop the duty to match."""
        asked = self._clock.monotonic()
        try:
            won = await asyncio.to_thread(self._take_lease, self._name, LEASE_S)
            self._until = asked + LEASE_S if won else 0
        finally:
            if self._task and self._task.done():  # as when the database restarts
                log.error("coordinating failed, and starts again: %r", self._task.exception())
                self._task = None
            if self.leads() and not self._task:
                log.info("this replica coordinates")
                self._task = asyncio.create_task(self._duty())
            elif not self.leads():
                await self._stand_down()
            metrics.COORDINATOR.set(self.leads())

    async def resign(self) -> None:
        self._until = 0
        await self._stand_down()
        await asyncio.to_thread(self._take_lease, self._name, 0)

    async def _stand_down(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._task = None
