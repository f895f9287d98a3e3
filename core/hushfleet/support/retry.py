"""The one retry policy: exponential backoff with jitter."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import Unreachable

T = TypeVar("T")

OUTAGE_TIMEOUT_S = 600
_CONNECTED_S = 60  # longer than it takes to fail to connect
_QUIET_S = 5  # a shorter outage is not worth a warning

log = logging.getLogger(__name__)


@dataclass
class Backoff:
    """Pauses that grow after each failure. Jitter keeps a fleet from retrying all at once."""

    first_s: float
    longest_s: float
    growth: float = 2
    _limit_s: float = field(default=0, init=False)

    def next_pause(self) -> float:
        """Count a failure, and return the seconds to wait before the next try."""
        grown = max(self.first_s, self.growth * self._limit_s)
        self._limit_s = min(grown, self.longest_s)
        return random.uniform(self._limit_s / 2, self._limit_s)

    def reset(self) -> None:
        """Count a success, so that the next pause is short again."""
        self._limit_s = 0


def persistently(call: Callable[[], T], clock: Clock = SYSTEM_CLOCK) -> T:
    """Repeat a call that opens its own link, until the cloud has been away for OUTAGE_TIMEOUT_S.

    The pauses grow slowly, since a balancer may take several tries to find the right replica.
    """
    backoff = Backoff(first_s=0.3, longest_s=8, growth=1.02)
    lost_at = clock.monotonic()
    warned = False
    while True:
        began = clock.monotonic()
        try:
            return call()
        except Unreachable as error:
            now = clock.monotonic()
            if now - began > _CONNECTED_S:  # it had got through, so this is a new outage
                backoff.reset()
                lost_at = now
                warned = False
            if now - lost_at > OUTAGE_TIMEOUT_S:
                raise
            if not warned and now - lost_at > _QUIET_S:
                log.warning("%s; trying again", error.fault)
                warned = True
            clock.sleep(backoff.next_pause())
