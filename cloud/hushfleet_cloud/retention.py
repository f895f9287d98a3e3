"""Deleting what is too old to keep, and the objects that nothing names."""

import logging
import math

from hushfleet.support.clock import Clock
from hushfleet_cloud.store import Store

SWEEP_S = 10  # for objects, which an erasure leaves while a backup runs
EXPIRY_S = 3600

log = logging.getLogger(__name__)


class Retention:
    def __init__(self, store: Store, keep_days: float | None, clock: Clock) -> None:
        self._store = store
        self._keep_days = keep_days
        self._clock = clock
        self._expired_at = -math.inf

    def sweep(self) -> None:
        if self._clock.monotonic() - self._expired_at > EXPIRY_S:
            before = self._keep_days and self._clock.now() - self._keep_days * 86_400
            if count := self._store.history.expire(before):
                log.info("%d records have expired", count)
            self._expired_at = self._clock.monotonic()
        self._store.objects.sweep()
