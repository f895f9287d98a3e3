"""A live source whose rows outlast a power cut."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from hushfleet.support.clock import Clock
from hushfleet_edge.sources.base import ColumnSelection, Receipt, Source
from hushfleet_edge.sources.journal import Journal
from hushfleet_edge.sources.pace import Pace
from hushfleet_edge.sources.readings import Readings, SavedCursors

SYNC_S = 4  # that a row may be in memory only
_BUSY_S = 0.25  # after which the main thread counts as busy with something else
_TRIM_S = 1
_AHEAD_BYTES = 4 * 2**20
_OVERHEAD_BYTES = 700  # of some readings in memory
_FEWEST_IN_FLIGHT = 8


class Journalled(Source):
    """Gives what earlier runs left in the journal, and then the sensor's rows, once written there.

    A thread syncs the journal, and then acknowledges the messages in it. A broker stops sending at
    `in_flight` unacknowledged ones, so that many are synced at once. With `reads_ahead`, the thread
    also reads the sensor while the main one is busy, as it is when it makes a key.
    """

    def __init__(
        self,
        sensor: Source,
        journal: Journal,
        *,
        reads_ahead: bool,
        in_flight: float = math.inf,
        clock: Clock,
    ) -> None:
        self.ended = False
        self._sensor = sensor
        self._journal = journal
        self._clock = clock
        self._recovered = journal.recovered()
        self._next_recovered = next(self._recovered, None)
        self._trim_due = 0.0

        # Either thread reads the sensor, under this lock.
        self._reading = threading.Lock()
        self._reads_ahead = reads_ahead
        self._main_read_at = math.inf  # nothing is read before columns are selected
        self._ahead = deque[Readings]()
        self._ahead_bytes = [0, 0]  # ever added and ever taken, so that each has one writer
        self._failure: Exception | None = None  # of the thread's reading, for the main one to raise
        self._pace = Pace()
        self._ready_at: float | None = None  # for the next rows

        # What has been written and not synced
        self._receipts = deque[Receipt]()
        self._in_flight = in_flight
        self._sync_due = math.inf
        self._written_at = 0.0

        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._keep, name="hushfleet-journal", daemon=True)
        self._thread.start()

    def check(self, selection: ColumnSelection) -> None:
        with self._turn():
            self._sensor.check(selection)

    def select(self, selection: ColumnSelection) -> None:
        with self._turn():
            self._sensor.select(selection)
            self._main_read_at = self._clock.monotonic()

    def read(self) -> Readings | None:
        if readings := self._backlog():
            return readings
        with self._turn():
            if self._failure:
                raise self._failure
            readings = self._backlog() or self._read_sensor()
            self.ended = self._sensor.ended and not self._ahead
            return readings

    def drain(self) -> Iterator[Readings]:
        self._stop_thread()
        yield from iter(self._backlog, None)
        for readings in self._sensor.drain():
            if written := self._write(readings):
                yield written
        self._write(None)

    def trim(self, saved: Callable[[], SavedCursors]) -> None:
        if self._clock.monotonic() >= self._trim_due and not self._next_recovered:
            self._trim_due = self._clock.monotonic() + _TRIM_S
            self._journal.trim(saved())

    def close(self, *, all_stored: bool) -> None:
        self._stop_thread()
        self._journal.close(keep_rows=bool(self._next_recovered or self._ahead) or not all_stored)
        self._sync()
        self._sensor.close(all_stored=all_stored)

    def _turn(self) -> threading.Lock:
        """Have the thread stop reading ahead, and return the lock for the main one to take."""
        if self._main_read_at < math.inf:
            self._main_read_at = self._clock.monotonic()
        return self._reading

    def _backlog(self) -> Readings | None:
        if readings := self._next_recovered:
            self._next_recovered = next(self._recovered, None)
        elif self._ahead:
            readings = self._ahead.popleft()
            self._ahead_bytes[1] += readings.values.nbytes + _OVERHEAD_BYTES
        return readings

    def _read_sensor(self) -> Readings | None:
        if self._sensor.ended:
            return None
        if self._ready_at is None:
            self._ready_at = self._clock.monotonic()
        if readings := self._sensor.read():
            if readings.clock is None:
                rate = self._pace.measure(readings, asked=round(self._ready_at * 1e6))
                readings = replace(readings, arrival_rate=rate)
            self._ready_at = None
        return self._write(readings)

    def _write(self, readings: Readings | None) -> Readings | None:
        receipts = self._sensor.take_receipts()
        if not (readings or receipts):
            return None
        readings = self._journal.append(readings, [receipt.mark for receipt in receipts])
        self._receipts.extend(receipts)
        self._written_at = self._clock.monotonic()
        self._sync_due = min(self._sync_due, self._written_at + SYNC_S)
        if len(self._receipts) >= self._in_flight:
            self._wake.set()
        return readings

    def _keep(self) -> None:
        while not self._stopping:
            if self._must_read_ahead():
                self._read_ahead()
            else:
                self._wake.wait(_BUSY_S)
            self._wake.clear()
            now = self._clock.monotonic()
            waiting = len(self._receipts)
            if waiting >= self._in_flight:
                self._sync()
            elif now >= self._sync_due:
                if waiting >= _FEWEST_IN_FLIGHT and now - self._written_at > SYNC_S / 2:
                    self._in_flight = waiting  # the broker seems to stop at this many
                self._sync()

    def _must_read_ahead(self) -> bool:
        added, taken = self._ahead_bytes
        busy = self._clock.monotonic() - self._main_read_at > _BUSY_S
        over = self._sensor.ended or self._failure
        return self._reads_ahead and busy and not over and added - taken < _AHEAD_BYTES

    def _read_ahead(self) -> None:
        with self._reading:
            try:
                if readings := self._read_sensor():
                    self._ahead_bytes[0] += readings.values.nbytes + _OVERHEAD_BYTES
                    self._ahead.append(readings)
            except Exception as error:
                self._failure = error

    def _sync(self) -> None:
        self._sync_due = math.inf
        receipts = [self._receipts.popleft() for _ in range(len(self._receipts))]
        self._journal.sync()
        for receipt in receipts:
            receipt.acknowledge()

    def _stop_thread(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join()
