"""Sample and hold: the sensor's latest row, on the device's own beat.

A sensor that speaks only when its reading changes would otherwise show that to the cloud, in the
count of its windows.
"""

import numpy as np

from hushfleet.data.stream import Rows
from hushfleet.support.clock import Clock
from hushfleet_edge.sources.base import READ_TIMEOUT_S, ColumnSelection, Receipt, Source
from hushfleet_edge.sources.live import LiveSource
from hushfleet_edge.sources.readings import Arrival, Origin, Readings


class SampleAndHold(Source):
    def __init__(self, sensor: LiveSource, period_s: float, clock: Clock) -> None:
        self.ended = False
        self._sensor = sensor
        self._period_s = period_s
        self._clock = clock
        self._origin = Origin("held")
        self._channels: tuple[str, ...] = ()
        self._latest = list[float]()  # a value for each channel
        self._label: str | None = None
        self._next_row = 0
        self._due = 0.0  # when the next row is, by the monotonic clock

    def check(self, selection: ColumnSelection) -> None:
        self._sensor.check(selection)

    def select(self, selection: ColumnSelection) -> None:
        self._sensor.select(selection)
        known = dict(zip(self._channels, self._latest, strict=True))
        self._channels = selection.channels
        self._latest = [known.get(name, np.nan) for name in selection.channels]
        self._label = None
        self._due = self._due or self._clock.monotonic() + self._period_s

    def read(self) -> Readings | None:
        self._listen()
        count = int((self._clock.monotonic() - self._due) // self._period_s) + 1
        if count <= 0:
            return None
        readings = Readings.of(
            Rows(np.tile(self._latest, (count, 1)), times=None, labels=[self._label] * count),
            origin=self._origin,
            first_row=self._next_row,
            channels=self._channels,
            arrival=Arrival.at(self._clock),
        )
        self._next_row += count
        self._due += count * self._period_s
        return readings

    def take_receipts(self) -> list[Receipt]:
        return self._sensor.take_receipts()

    def close(self, *, all_stored: bool) -> None:
        self._sensor.close(all_stored=all_stored)

    def _listen(self) -> None:
        """Take in what the sensor says before the next row is due."""
        until_due_s = max(self._due - self._clock.monotonic(), 0)
        if readings := self._sensor.read(min(until_due_s, READ_TIMEOUT_S)):
            for row in readings.values:  # a message may bring only the values that changed
                self._latest = np.where(np.isnan(row), self._latest, row).tolist()
            self._label = readings.labels[-1] if readings.labels else None
        self.ended = self._sensor.ended
