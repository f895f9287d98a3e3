"""Rows of readings, in the one form that they have from a source to the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from hushfleet.data.stream import Rows
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.clock import Clock

CLOCK_SET_US = 946_684_800 * 10**6  # a device's clock that says a year before 2000 is not set


class Arrival(NamedTuple):
    """When something came, in seconds by both of the device's clocks."""

    now: float
    monotonic: float

    @classmethod
    def at(cls, clock: Clock) -> "Arrival":
        return cls(clock.now(), clock.monotonic())


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """A place in a file, from which to carry on after a restart.

    The file is known by a digest of its first bytes. So the cursor still fits after the file has
    grown, and does not fit another file that has taken its name.
    """

    length: int  # how many bytes the digest covers
    digest: bytes
    row: int
    offset: int = 0  # a byte where a line begins, at or before that row
    offset_row: int = 0  # the row that begins there
    header: str = ""  # the one in force there, if it is not the file's first


# For each consumer of readings (requests, archive and recorder), its cursor in each file.
SavedCursors = Sequence[Mapping[str, Cursor]]


@dataclass(eq=False)
class Origin:
    """One recording, or one unbroken connection to a sensor. No window spans two."""

    name: str
    real_time: bool = False  # whether rows are read as they are measured
    recovered: bool = False  # whether they are an earlier run's, read back from the journal

    @property
    def key(self) -> str:
        """The name under which its cursor is saved."""
        return self.name

    def cursor(self, row: int) -> Cursor | None:
        """Return how to come back to a row after a restart, or None if that is not possible."""
        return None

    def first_unread(self, cursor: Cursor) -> int:
        """Return the row at which a consumer with this saved cursor carries on."""
        return 0


def cursors_at(next_rows: Mapping[Origin, int]) -> dict[str, Cursor]:
    """Return, by name, a cursor for each origin that can be read again from the given row."""
    cursors = {origin.key: origin.cursor(row) for origin, row in next_rows.items()}
    return {name: cursor for name, cursor in cursors.items() if cursor}


class Readings(msgspec.Struct, frozen=True):
    """One or more consecutive rows of one origin.

    A source makes them. `Timeline.split` then completes their times, and cuts them at each gap.
    """

    origin: Origin
    first_row: int  # its number in the origin, from 0
    channels: tuple[str, ...]
    values: Floats  # [row, channel], NaN where missing
    times: Ints  # microseconds since 1970
    timestamped: bool  # whether those are the data's own times, and not times of arrival
    arrived: int  # microseconds since 1970
    monotonic: int  # the same moment, in microseconds by the clock that never jumps
    labels: list[str | None] | None = None
    elapsed: Ints | None = None  # microseconds on the data's own clock, if that has no date
    arrival_rate: float | None = None  # rows a second, if they are coming live at a steady pace
    continues: bool = False  # whether they follow the readings before them without a gap

    @classmethod
    def of(
        cls,
        rows: Rows,
        *,
        origin: Origin,
        first_row: int,
        channels: tuple[str, ...],
        arrival: Arrival,
    ) -> "Readings":
        arrived = round(arrival.now * 1e6)
        return cls(
            origin=origin,
            first_row=first_row,
            channels=channels,
            values=rows.values,
            times=np.full(len(rows), arrived) if rows.times is None else rows.times,
            timestamped=rows.times is not None,
            arrived=arrived,
            monotonic=round(arrival.monotonic * 1e6),
            labels=rows.labels,
            elapsed=rows.elapsed,
        )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def next_row(self) -> int:
        return self.first_row + len(self.values)

    @property
    def clock(self) -> Ints | None:
        """The data's own times, with a date or without, if it has any."""
        return self.times if self.timestamped else self.elapsed

    def columns(self, names: tuple[str, ...]) -> Floats:
        """Return [row, name] for some channels. One that was not yet being read is missing."""
        if names == self.channels:
            return self.values
        absent = np.full(len(self), np.nan)
        own = dict(zip(self.channels, self.values.T, strict=True))
        return np.stack([own.get(name, absent) for name in names], axis=1)

    def part(self, start: int, end: int) -> "Readings":
        """Return the rows from index `start` up to `end`, as the beginning of a new stretch."""
        return replace(
            self,
            first_row=self.first_row + start,
            values=self.values[start:end],
            times=self.times[start:end],
            labels=self.labels and self.labels[start:end],
            elapsed=None if self.elapsed is None else self.elapsed[start:end],
            continues=False,
        )

    def since(self, row: int) -> "Readings | None":
        """Return the rows from this number on, or None if there are none."""
        if row <= self.first_row:
            return self
        return self.part(row - self.first_row, len(self)) or None

    def after(self, cursors: Mapping[str, Cursor]) -> "Readings | None":
        """Return the rows that a consumer with these cursors did not have before a restart."""
        cursor = cursors.get(self.origin.key)
        return self.since(self.origin.first_unread(cursor)) if cursor else self

    @property
    def predates_clock(self) -> bool:
        """Whether their times are by this run's clock, from before it was set."""
        unset = self.arrived < CLOCK_SET_US and not self.origin.recovered
        return unset and abs(int(self.times[-1]) - self.arrived) < 86_400e6

    def clock_step(self, clock: Clock) -> int | None:
        """Return the microseconds by which the clock has been set since, or None if it has not."""
        now = Arrival.at(clock)
        step = round((now.now - now.monotonic) * 1e6) - (self.arrived - self.monotonic)
        return step if now.now * 1e6 >= CLOCK_SET_US else None
