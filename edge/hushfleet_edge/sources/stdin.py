"""Readings from standard input. A pipe can wait for room, so nothing is lost."""

import contextlib
import math
import os
import threading
from collections import Counter

from hushfleet.support.clock import Clock
from hushfleet_edge.sources.live import CHUNK_BYTES, BoundedBuffer, LiveSource
from hushfleet_edge.sources.readings import Origin

_READ_AHEAD_BYTES = 2**18


def open_stdin(counts: Counter[str], clock: Clock) -> LiveSource:
    buffer = BoundedBuffer(clock, _READ_AHEAD_BYTES)
    threading.Thread(target=_receive, args=[buffer], daemon=True).start()
    return LiveSource(Origin("stdin"), buffer, counts)


def _receive(buffer: BoundedBuffer) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, CHUNK_BYTES):
            buffer.put(data, timeout_s=math.inf)
    buffer.mark_end()
