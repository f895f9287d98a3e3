"""What a pipe, a serial port and a broker share: a thread puts their text into a bounded buffer."""

import contextlib
import queue
from collections import Counter
from collections.abc import Callable, Iterator

from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_edge.health import warn
from hushfleet_edge.sources.base import READ_TIMEOUT_S, ColumnSelection, Receipt, Source
from hushfleet_edge.sources.feed import Chunk, Feed
from hushfleet_edge.sources.readings import Arrival, Origin, Readings

BUFFER_BYTES = 8 * 2**20
CHUNK_BYTES = 2**14
_OVERHEAD_BYTES = 200  # of a chunk in memory
_BURST_S = 0.01  # chunks that came within this of each other may be read as one


class BoundedBuffer:
    """Bytes on their way from the one thread that receives them to the one that answers."""

    def __init__(self, clock: Clock, limit_bytes: int = BUFFER_BYTES) -> None:
        self._clock = clock
        self._limit_bytes = limit_bytes
        self._chunks = queue.SimpleQueue[Chunk]()
        self._next: Chunk | None = None  # out of the queue, and not yet read
        # Each of these two has one writer, so they need no lock.
        self._bytes_in = 0
        self._bytes_out = 0
        self._lost = False

    def __len__(self) -> int:
        return self._chunks.qsize() + bool(self._next)

    def put(
        self, data: bytes, timeout_s: float = 0, topic: str = "", receipt: Receipt | None = None
    ) -> bool:
        """Take whole lines, or return False if no room comes in time. After a loss, do not wait."""
        deadline = self._clock.monotonic() + timeout_s
        while self._bytes_in - self._bytes_out > self._limit_bytes:
            if self._lost or self._clock.monotonic() >= deadline:
                self.mark_loss()
                return False
            self._clock.sleep(0.01)
        self._bytes_in += len(data) + _OVERHEAD_BYTES
        arrival = Arrival.at(self._clock)
        self._chunks.put(Chunk(data, arrival, topic, receipt, after_loss=self._lost))
        self._lost = False
        return True

    def mark_loss(self) -> None:
        self._lost = True

    def mark_end(self) -> None:
        self._chunks.put(Chunk(b"", Arrival.at(self._clock), is_end=True))

    def get(self, timeout_s: float) -> list[Chunk]:
        """Return the next chunk and the rest of its burst, since each call costs a parse."""
        first = self._next or self._take(timeout_s)
        self._next = None
        if not first:
            return []
        burst = [first]
        size = len(first.data)
        while size < CHUNK_BYTES and self._chunks.qsize() and (chunk := self._take(0)):
            in_burst = chunk.arrival.monotonic - first.arrival.monotonic < _BURST_S
            if chunk.after_loss or chunk.is_end or not in_burst:
                self._next = chunk
                break
            burst.append(chunk)
            size += len(chunk.data)
        return burst

    def _take(self, timeout_s: float) -> Chunk | None:
        with contextlib.suppress(queue.Empty):
            chunk = self._chunks.get(timeout=timeout_s)
            self._bytes_out += len(chunk.data) + _OVERHEAD_BYTES
            return chunk
        return None


class LiveSource(Source):
    """Reads the text in a buffer. At a stop it calls `pause`, and last of all `disconnect`."""

    def __init__(
        self,
        origin: Origin,
        buffer: BoundedBuffer,
        counts: Counter[str],
        *,
        new_feed: Callable[[Origin, ColumnSelection, Counter[str]], Feed] = Feed,
        pause: Callable[[], None] = lambda: None,
        disconnect: Callable[[], None] = lambda: None,
    ) -> None:
        self.ended = False
        self._origin = origin
        self._buffer = buffer
        self._counts = counts
        self._new_feed = new_feed
        self._pause = pause
        self._disconnect = disconnect
        self._feed: Feed | None = None
        self._last_burst = list[Chunk]()
        self._receipts = list[Receipt]()

    def check(self, selection: ColumnSelection) -> None:
        if self._feed:
            self._feed.check(selection)

    def select(self, selection: ColumnSelection) -> None:
        self._selection = selection
        if self._feed:
            self._feed.select(selection)
        else:
            self._feed = self._new_feed(self._origin, selection, self._counts)

    def read(self, timeout_s: float = READ_TIMEOUT_S) -> Readings | None:
        assert self._feed
        if not (burst := self._buffer.get(timeout_s)):
            return None
        self._last_burst = burst
        self._receipts += [chunk.receipt for chunk in burst if chunk.receipt]
        try:
            return self._parse(self._feed, burst)
        except InputError as error:
            fault = InputError(f"cannot read {self._origin.name}: {error.fault}", error.hint)
        if not self._origin.real_time:
            raise fault
        warn(fault)  # it may be noise from a sensor that is starting
        next_row = self._feed.next_row
        self._feed = self._new_feed(self._origin, self._selection, self._counts)
        self._feed.resume(next_row and next_row + 1)
        return None

    def drain(self) -> Iterator[Readings]:
        self._pause()
        for _ in range(len(self._buffer)):  # a pipe or a port may go on without end
            if not self._buffer:
                break
            if readings := self.read(0):
                yield readings
        if self._feed and self._last_burst:
            yield from filter(None, [self._feed.flush(self._last_burst[-1].arrival)])

    def take_receipts(self) -> list[Receipt]:
        receipts = self._receipts
        self._receipts = []
        return receipts

    def close(self, *, all_stored: bool) -> None:
        self._disconnect()

    def _parse(self, feed: Feed, burst: list[Chunk]) -> Readings | None:
        first = burst[0]
        if first.after_loss and feed.next_row:
            self._counts["interruptions"] += 1
            feed.resume(feed.next_row + 1)  # a number is left out, so no window spans the loss
        self.ended = first.is_end
        return feed.finish(first.arrival) if self.ended else feed.take_burst(burst)
