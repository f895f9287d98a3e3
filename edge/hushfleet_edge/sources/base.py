"""What the pipeline asks of every source."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from hushfleet.data.options import ReadOptions
from hushfleet_edge.sources.readings import Readings

READ_TIMEOUT_S = 0.1  # the main loop has other work, so no read may wait longer


@dataclass(frozen=True)
class ColumnSelection:
    """Which columns to read, and how."""

    channels: tuple[str, ...]
    options: ReadOptions
    label: str | None = None


class Source(Protocol):
    ended: bool

    def check(self, selection: ColumnSelection) -> None:
        """Raise InputError if the source is known to lack these columns."""

    def select(self, selection: ColumnSelection) -> None:
        """Read these columns from now on. Nothing is read before the first call."""

    def read(self) -> Readings | None:
        """Return the next rows, or None if none came within READ_TIMEOUT_S."""

    def drain(self) -> Iterator[Readings]:
        """At a stop, yield the rows that have come already and that a restart would lose."""
        return iter(())
