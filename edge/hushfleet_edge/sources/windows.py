"""Cutting readings into the windows that a release's model reads."""

from dataclasses import dataclass

import numpy as np

from hushfleet.data.schema import Schema
from hushfleet.support.arrays import Floats, Ints
from hushfleet_edge.sources.readings import Origin, Readings


@dataclass(frozen=True)
class Windows:
    """One or more consecutive windows. Window i is `rows[i * hop : i * hop + window]`."""

    origin: Origin
    rows: Floats  # [row, channel]: unscaled, at the release's rate, and NaN where missing
    times: Floats  # of each window's last row, in seconds since 1970
    first_rows: Ints  # for each window, the row of the origin at which it starts
    next_rows: Ints  # and the row at which the next one does, from which a restart carries on
    timestamped: bool  # whether the times are the data's own, and not times of arrival
    continues: bool  # whether the first window follows the last one given, one hop later
    wrong_rate: bool = False  # whether the rows could not be brought to the release's rate

    def __len__(self) -> int:
        return len(self.times)


class Windower:
    """Gives each window as soon as its last row is here. `rate` is in rows a second, if known."""

    def __init__(self, schema: Schema, rate: float | None) -> None:
        self._schema = schema
        self._rate = rate
        self._tail: Floats = np.empty((0, len(schema.channels)))  # rows that a window still needs
        self._unbroken = False  # whether there has been no gap since the last window

    def take_over_from(self, earlier: "Windower") -> None:
        """Carry on with the rows that the last release had not used."""
        if earlier._schema.channels == self._schema.channels:
            self._tail = earlier._tail[max(0, len(earlier._tail) - self._schema.window + 1) :]

    def cut(self, readings: Readings) -> Windows | None:
        """Return the windows that these readings complete, if there are any."""
        window, hop = self._schema.window, self._schema.hop
        held = len(self._tail) if readings.continues else 0
        self._unbroken &= readings.continues
        rows = readings.columns(self._schema.channels)
        if held:
            rows = np.concatenate([self._tail, rows])
        count = max(0, (len(rows) - window) // hop + 1)
        self._tail = rows[count * hop :]
        if not count:
            return None

        starts = readings.first_row - held + hop * np.arange(count + 1)
        continues = self._unbroken
        self._unbroken = True
        return Windows(
            origin=readings.origin,
            rows=rows[: (count - 1) * hop + window],
            times=readings.times[window - 1 - held :: hop] / 1e6,
            first_rows=starts[:-1],
            next_rows=starts[1:],
            timestamped=readings.timestamped,
            continues=continues,
        )
