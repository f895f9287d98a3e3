"""Where rows come from. Each source reads by the rules of `hushfleet.data`."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from hushfleet.data.options import ReadOptions
from hushfleet.data.stream import Rows

PATIENCE_S = 0.1  # that a read may wait, since the main loop has other things to look to


class Cursor(msgspec.Struct, frozen=True, array_like=True):
    """A place in a file. One that has grown is the same file, and one that starts otherwise not."""

    length: int  # of the file's start
    digest: bytes  # of that start
    row: int
    offset: int = 0  # a byte where a line begins, at or before that row
    offset_row: int = 0


@dataclass(eq=False)
class Origin:
    """One recording, or one unbroken connection to a sensor. No window spans two."""

    name: str
    punctual: bool = False  # whether rows are read as they are measured
    resumed: list[Cursor] = field(default_factory=list)  # saved cursors that fit it

    def cursor(self, row: int) -> Cursor | None:
        """How to come back to a row after a restart, if that is possible."""
        return None


@dataclass(frozen=True)
class ColumnSelection:
    channels: tuple[str, ...]
    options: ReadOptions
    label: str | None = None


@dataclass(frozen=True)
class Piece:
    origin: Origin
    row: int  # the first one's number in its origin, from 0
    channels: tuple[str, ...]
    rows: Rows  # at least one
    arrived: int  # microseconds since 1970

    def since(self, row: int) -> "Piece | None":
        if (skip := row - self.row) <= 0:
            return self
        values, times, labels = self.rows.values, self.rows.times, self.rows.labels
        rest = Rows(
            values[skip:], None if times is None else times[skip:], labels and labels[skip:]
        )
        return Piece(self.origin, row, self.channels, rest, self.arrived) if len(rest) else None


class Source(Protocol):
    ended: bool

    def check(self, selection: ColumnSelection) -> None:
        """Raise InputError if the source is known to lack these columns."""

    def select(self, selection: ColumnSelection) -> None:
        """Read these columns from now on. Nothing is read before the first call."""

    def read(self) -> Piece | None:
        """The next rows, or None if none came within PATIENCE_S."""

    def rest(self) -> Iterator[Piece]:
        """At a stop: the rows that have come already, and that a restart would not bring back."""
        return iter(())


def now_us() -> int:
    return time.time_ns() // 1000
