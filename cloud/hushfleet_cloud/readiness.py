"""Whether this replica can store a record now."""

import asyncio
import math

from hushfleet.support.clock import Clock
from hushfleet_cloud import metrics
from hushfleet_cloud.store import OUTAGES, Store

PROBE_S = 1
STALE_S = 10  # a database that has frozen fails nothing: it only stops answering
OBJECTS_PROBE_S = 15


class Readiness:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._written_at = -math.inf
        self._objects_checked_at = -math.inf
        self.stopping = False
        metrics.READY.set_function(self.is_ready)
        metrics.DISK_FULL.set_function(lambda: store.room.is_short)
        metrics.OBJECT_STORE_UP.set_function(self._objects_answer)

    def is_ready(self) -> bool:
        """The object store does not count, since reports and their alerts need none."""
        can_write = self._clock.monotonic() - self._written_at < STALE_S
        return can_write and not self._store.room.is_short and not self.stopping

    async def probe_database(self) -> None:
        try:
            await asyncio.to_thread(self._store.room.review)
            await asyncio.to_thread(self._store.coordination.try_writing)
        except (*OUTAGES, OSError):
            self._written_at = -math.inf
            raise
        self._written_at = self._clock.monotonic()

    async def probe_objects(self) -> None:
        await self._store.in_bulk(self._store.objects.check)
        self._objects_checked_at = self._clock.monotonic()

    def _objects_answer(self) -> bool:
        return self._clock.monotonic() - self._objects_checked_at < 3 * OBJECTS_PROBE_S
