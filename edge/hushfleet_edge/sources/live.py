"""What a pipe, a serial port and a broker share: a thread puts their text into a bounded buffer."""

import contextlib
import queue
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.sources.base import READ_TIMEOUT_S, ColumnSelection, Source
from hushfleet_edge.sources.feed import Feed
from hushfleet_edge.sources.readings import Arrival, Origin, Readings

BUFFER_BYTES = 8 * 2**20
CHUNK_BYTES = 2**14
_OVERHEAD_BYTES = 200  # of a chunk in memory
_BURST_S = 0.01  # chunks that came within this of each other may be read as one


@dataclass(frozen=True, slots=True)
class _Chunk:
    data: bytes
    arrival: Arrival
    after_loss: bool = False  # whether bytes were lost just before it
    is_end: bool = False  # whether it marks the end of the stream


class BoundedBuffer:
    """Bytes on their way from the one thread that receives them to the one that answers."""

    def __init__(self, clock: Clock, limit_bytes: int = BUFFER_BYTES) -> None:
        self._clock = clock
        self._limit_bytes = limit_bytes
        self._chunks = queue.SimpleQueue[_Chunk]()
        self._next: _Chunk | None = None  # out of the queue, and not yet read
        # Each of these two has one writer, so they need no lock.
        self._bytes_in = 0
        self._bytes_out = 0
        self._lost = False

    def __len__(self) -> int:
        return self._chunks.qsize() + bool(self._next)

    def put(self, data: bytes, timeout_s: float = 0) -> None:
        """Take whole lines, or lose them if no room comes in time. After a loss, do not wait."""
        deadline = self._clock.monotonic() + timeout_s
        while self._bytes_in - self._bytes_out > self._limit_bytes:
            if self._lost or self._clock.monotonic() >= deadline:
                self.mark_loss()
                return
            self._clock.sleep(0.01)
        self._bytes_in += len(data) + _OVERHEAD_BYTES
        self._chunks.put(_Chunk(data, Arrival.at(self._clock), after_loss=self._lost))
        self._lost = False

    def mark_loss(self) -> None:
        self._lost = True

    def mark_end(self) -> None:
        self._chunks.put(_Chunk(b"", Arrival.at(self._clock), is_end=True))

    def get(self, timeout_s: float) -> _Chunk | None:
        """Return the next chunk, joined with the rest of its burst, since each costs a parse."""
        first = self._next or self._take(timeout_s)
        self._next = None
        if not first or not self._chunks.qsize():
            return first
        data = bytearray(first.data)
        while len(data) < CHUNK_BYTES and (chunk := self._take(0)):
            in_burst = chunk.arrival.monotonic - first.arrival.monotonic < _BURST_S
            if chunk.after_loss or chunk.is_end or not in_burst:
                self._next = chunk
                break
            data += chunk.data
        return _Chunk(bytes(data), first.arrival, first.after_loss, first.is_end)

    def _take(self, timeout_s: float) -> _Chunk | None:
        with contextlib.suppress(queue.Empty):
            chunk = self._chunks.get(timeout=timeout_s)
            self._bytes_out += len(chunk.data) + _OVERHEAD_BYTES
            return chunk
        return None


class LiveSource(Source):
    """Reads the text in a buffer. `disconnect` is called at a stop, so that no more comes."""

    def __init__(
        self,
        origin: Origin,
        buffer: BoundedBuffer,
        counts: Counter[str],
        disconnect: Callable[[], None] = lambda: None,
    ) -> None:
        self.ended = False
        self._origin = origin
        self._buffer = buffer
        self._counts = counts
        self._disconnect = disconnect
        self._feed: Feed | None = None

    def check(self, selection: ColumnSelection) -> None:
        if self._feed:
            self._feed.check(selection)

    def select(self, selection: ColumnSelection) -> None:
        self._selection = selection
        if self._feed:
            self._feed.select(selection)

    def read(self, timeout_s: float = READ_TIMEOUT_S) -> Readings | None:
        chunk = self._buffer.get(timeout_s)
        if not chunk:
            return None
        try:
            return self._parse(chunk)
        except InputError as error:
            fault = InputError(f"cannot read {self._origin.name}: {error.fault}", error.hint)
        if not self._origin.real_time:
            raise fault
        warn(fault)  # it may be noise from a sensor that is starting
        self._feed = None
        return None

    def drain(self) -> Iterator[Readings]:
        self._disconnect()
        for _ in range(len(self._buffer)):  # a pipe or a port may go on without end
            if not self._buffer:
                break
            if readings := self.read(0):
                yield readings

    def _parse(self, chunk: _Chunk) -> Readings | None:
        feed = self._feed = self._feed or Feed(self._origin, self._selection, self._counts)
        if chunk.after_loss and feed.table_found:
            self._counts["interruptions"] += 1
            feed.resume(feed.next_row + 1)  # a number is left out, so no window spans the loss
        self.ended = chunk.is_end
        return feed.finish(chunk.arrival) if self.ended else feed.take(chunk.data, chunk.arrival)
