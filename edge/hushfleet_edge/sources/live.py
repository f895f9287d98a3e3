"""Sensors that do not wait: a pipe, a serial port or a broker. A thread takes their bytes."""

import contextlib
import logging
import math
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hushfleet.data.stream import Rows
from hushfleet.support.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.settings import Broker, Serial
from hushfleet_edge.sources import PATIENCE_S, ColumnSelection, Origin, Piece, Source, now_us
from hushfleet_edge.sources.feed import Feed

BUFFER_BYTES = 8 * 2**20
_AHEAD_BYTES = 2**18  # of a source that can wait
_OVERHEAD_BYTES = 200  # of a chunk in memory
_CHUNK_BYTES = 2**14
_BURST_US = 10_000  # chunks that came within this of each other may be read as one

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Chunk:
    data: bytes
    arrived: int
    after: Literal["", "loss", "end"] = ""


class BoundedBuffer:
    """A bounded buffer between the thread that receives and the one that answers."""

    def __init__(self, limit_bytes: int = BUFFER_BYTES) -> None:
        self._chunks, self._limit = queue.SimpleQueue[Chunk](), limit_bytes
        self._next: Chunk | None = None  # out of the queue, and not yet read
        self._put = self._taken = 0  # bytes; each has one writer
        self._lost = False

    def __len__(self) -> int:
        return self._chunks.qsize() + bool(self._next)

    def put(self, data: bytes, patience_s: float = 0) -> None:
        """Take whole lines, or lose them if no room comes in time. After a loss, none wait."""
        deadline = time.monotonic() + patience_s
        while self._put - self._taken > self._limit:
            if self._lost or time.monotonic() >= deadline:
                return self.lose()
            time.sleep(0.01)
        self._put += len(data) + _OVERHEAD_BYTES
        self._chunks.put(Chunk(data, now_us(), "loss" if self._lost else ""))
        self._lost = False
        return None

    def lose(self) -> None:
        self._lost = True

    def end(self) -> None:
        self._chunks.put(Chunk(b"", now_us(), "end"))

    def get(self, timeout: float) -> Chunk | None:
        """A burst comes as one chunk, since reading costs more for each chunk than for each row."""
        first, self._next = self._next or self._take(timeout), None
        if not first or not self._chunks.qsize():
            return first
        data = bytearray(first.data)
        while len(data) < _CHUNK_BYTES and (chunk := self._take(0)):
            if chunk.after or not 0 <= chunk.arrived - first.arrived < _BURST_US:
                self._next = chunk
                break
            data += chunk.data
        return Chunk(bytes(data), first.arrived, first.after)

    def _take(self, timeout: float) -> Chunk | None:
        with contextlib.suppress(queue.Empty):
            chunk = self._chunks.get(timeout=timeout)
            self._taken += len(chunk.data) + _OVERHEAD_BYTES
            return chunk
        return None


class Live(Source):
    def __init__(
        self,
        origin: Origin,
        buffer: BoundedBuffer,
        counts: Counter[str],
        hang_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._origin, self._buffer, self._counts, self._hang_up = origin, buffer, counts, hang_up
        self._feed: Feed | None = None
        self.ended = False

    def check(self, selection: ColumnSelection) -> None:
        if self._feed:
            self._feed.check(selection)

    def select(self, selection: ColumnSelection) -> None:
        self._selection = selection
        if self._feed:
            self._feed.select(selection)

    def read(self, timeout: float = PATIENCE_S) -> Piece | None:
        if not (chunk := self._buffer.get(timeout)):
            return None
        feed = self._feed = self._feed or Feed(self._origin, self._selection, self._counts)
        if chunk.after == "loss" and feed.found:
            self._counts["interruptions"] += 1
            feed.resume(feed.row + 1)  # a number is left out, so that no window spans the loss
        self.ended = chunk.after == "end"
        try:
            return (
                feed.finish(chunk.arrived) if self.ended else feed.take(chunk.data, chunk.arrived)
            )
        except InputError as error:
            fault = InputError(f"cannot read {self._origin.name}: {error.fault}", error.hint)
        if not self._origin.punctual:
            raise fault
        warn(fault)  # it may be noise from a sensor that is starting
        self._feed = None
        return None

    def rest(self) -> Iterator[Piece]:
        self._hang_up()
        for _ in range(len(self._buffer)):  # a pipe or a port may go on without end
            if not self._buffer:
                break
            if piece := self.read(0):
                yield piece


class SampleAndHold(Source):
    """The sensor's latest row, on the device's own beat.

    A sensor that speaks only when its reading changes would otherwise show that to the cloud, in
    the count of its windows.
    """

    def __init__(self, live: Live, period_s: float) -> None:
        self._live, self._period, self._origin = live, period_s, Origin("held")
        self._row, self._due = 0, 0.0
        self.ended = False

    def check(self, selection: ColumnSelection) -> None:
        self._live.check(selection)

    def select(self, selection: ColumnSelection) -> None:
        self._live.select(selection)
        before = dict(zip(self._channels, self._latest, strict=True)) if self._due else {}
        self._channels: tuple[str, ...] = selection.channels
        self._latest: list[float] = [before.get(name, np.nan) for name in selection.channels]
        self._label: str | None = None
        self._due = self._due or time.monotonic() + self._period

    def read(self) -> Piece | None:
        if piece := self._live.read(min(max(self._due - time.monotonic(), 0), PATIENCE_S)):
            for row in piece.rows.values:  # a message may bring only the values that changed
                self._latest = np.where(np.isnan(row), self._latest, row).tolist()
            self._label = piece.rows.labels[-1] if piece.rows.labels else None
        self.ended = self._live.ended
        if (count := int((time.monotonic() - self._due) // self._period) + 1) <= 0:
            return None
        self._row, self._due = self._row + count, self._due + count * self._period
        rows = Rows(np.tile(self._latest, (count, 1)), None, [self._label] * count)
        return Piece(self._origin, self._row - count, self._channels, rows, now_us())


def from_stdin(counts: Counter[str]) -> Live:
    """A pipe can wait, so nothing is lost."""
    buffer = BoundedBuffer(_AHEAD_BYTES)
    threading.Thread(target=_read_stdin, args=[buffer], daemon=True).start()
    return Live(Origin("stdin"), buffer, counts)


def from_serial(settings: Serial, counts: Counter[str]) -> Live:
    buffer = BoundedBuffer()
    threading.Thread(target=_read_serial, args=[settings, buffer], daemon=True).start()
    return Live(Origin(str(settings.port), punctual=True), buffer, counts)


def from_broker(broker: Broker, device: str, counts: Counter[str]) -> Live:
    from hushfleet_edge.mqtt import Subscriber

    buffer = BoundedBuffer()
    hang_up = Subscriber(broker, device, buffer).close
    return Live(Origin(broker.topic, punctual=True), buffer, counts, hang_up)


def _read_stdin(buffer: BoundedBuffer) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, _CHUNK_BYTES):
            buffer.put(data, math.inf)
    buffer.end()


def _read_serial(settings: Serial, buffer: BoundedBuffer) -> None:
    import serial

    while True:
        try:
            with serial.Serial(str(settings.port), settings.baud, timeout=0.05) as port:
                # A sensor that is already talking is in the middle of a line.
                torn, rest, port.timeout = port.read(1) not in (b"", b"\n", b"\r"), b"", None
                log.info("listening to %s", settings.port)
                while True:
                    data = (rest + port.read(port.in_waiting or 1)).replace(b"\r", b"\n")
                    lines, ended, rest = data.rpartition(b"\n")
                    rest = rest[:_CHUNK_BYTES]
                    if ended:
                        buffer.put((lines + ended).partition(b"\n")[2] if torn else lines + ended)
                        torn = False
        except (OSError, ValueError) as error:
            hint = "Check the cable, and that the agent's user is in the group dialout."
            warn(InputError(f"cannot read {settings.port}: {error}", hint))
            buffer.lose()
            time.sleep(1)
