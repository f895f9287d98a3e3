"""Staying with a job while the cloud restarts, or while a balancer finds the right replica."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from hushfleet.support.errors import Unreachable

T = TypeVar("T")

PATIENCE_S, RETRY_S = 600, 0.25
_CONNECTED_S = 60  # longer than it takes to fail to connect
_QUIET_S = 5

log = logging.getLogger(__name__)


def persistently(call: Callable[[], T]) -> T:
    """Repeat a call that opens its own link, until the cloud has been away for PATIENCE_S."""
    lost, told = time.monotonic(), False
    while True:
        began = time.monotonic()
        try:
            return call()
        except Unreachable as error:
            if (now := time.monotonic()) - began > _CONNECTED_S:
                lost, told = now, False
            if now - lost > PATIENCE_S:
                raise
            if not told and now - lost > _QUIET_S:
                log.warning("%s; trying again", error.fault)
                told = True
            time.sleep(RETRY_S + (now - lost) / 100)
