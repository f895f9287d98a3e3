"""What the pipeline asks of every source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from hushfleet.data.options import ReadOptions
from hushfleet_edge.sources.readings import Readings, SavedCursors

READ_TIMEOUT_S = 0.1  # the main loop has other work, so no read may wait longer
MAX_IN_FLIGHT = 4096  # messages that a broker may send again


@dataclass(frozen=True)
class ColumnSelection:
    """Which columns to read, and how."""

    channels: tuple[str, ...]
    options: ReadOptions
    label: str | None = None


class Receipt(NamedTuple):
    """For a message that its sender keeps until it is told that the message is safe."""

    mark: bytes  # by which it is known if it comes again
    acknowledge: Callable[[], None]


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

    def take_receipts(self) -> list[Receipt]:
        """Return the receipts of the messages that have been read since the last call."""
        return []

    def trim(self, saved: Callable[[], SavedCursors]) -> None:
        """Let go of any copy of the rows that every consumer has stored."""
        return

    def close(self, *, all_stored: bool) -> None:
        """Stop for good. `all_stored` says that no consumer needs a row that it was given."""
        return
