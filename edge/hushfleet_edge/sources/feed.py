"""Parsing one stream of text, whose columns can be chosen again when a release needs others."""

from collections import Counter

import numpy as np

from hushfleet.data import layout
from hushfleet.data.stream import LineParser, Rows
from hushfleet_edge.sources.base import ColumnSelection
from hushfleet_edge.sources.readings import Origin, Readings

_MAX_HEAD_LINES = 20_000  # more than any title has, so the rest is blank or noise


class Feed:
    """Turns bytes into readings.

    It keeps the lines up to the first row. A parser for other columns reads those again, and so
    learns the header and the separator in the middle of a stream.
    """

    def __init__(self, origin: Origin, selection: ColumnSelection, counts: Counter[str]) -> None:
        self.next_row = 0
        self.table_found = False  # whether the lines so far have given a row
        self._origin = origin
        self._counts = counts
        self._head = list[bytes]()
        self._unfinished_line = b""
        self.select(selection)

    @property
    def unread_bytes(self) -> int:
        """The length of the last line, if it has not ended yet."""
        return len(self._unfinished_line)

    def check(self, selection: ColumnSelection) -> None:
        """Raise InputError if the stream is known to lack these columns."""
        if self.table_found:
            self._new_parser(selection).finish()

    def select(self, selection: ColumnSelection) -> None:
        self._parser = self._new_parser(selection)
        self._channels = selection.channels

    def take(self, data: bytes, arrived: float) -> Readings | None:
        """Return the rows of the lines that these bytes complete."""
        data = self._unfinished_line + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines = data[:end]
        self._unfinished_line = data[end : end + layout.MAX_LINE + 1]
        parts = [self._parser.feed(lines)] if self.table_found else self._find_table(lines)
        return self._readings(parts, arrived)

    def finish(self, arrived: float) -> Readings | None:
        """Return the last rows, when the stream has ended."""
        parts = [self._parser.feed(self._unfinished_line), self._parser.finish()]
        self._unfinished_line = b""
        return self._readings(parts, arrived)

    def resume(self, row: int) -> None:
        """Expect the next bytes to start a line, and give its row this number."""
        self._unfinished_line = b""
        self.next_row = row

    def _find_table(self, lines: bytes) -> list[Rows]:
        """Parse line by line, keeping each, until one gives a row. Then parse the rest at once."""
        taken = 0
        for line in lines.splitlines(keepends=True):
            taken += len(line)
            self._head.append(line)
            if rows := self._parser.feed(line):
                self.table_found = True
                return [rows, self._parser.feed(lines[taken:])]
        del self._head[_MAX_HEAD_LINES:]
        return []

    def _new_parser(self, selection: ColumnSelection) -> LineParser:
        parser = LineParser(selection.channels, selection.options, selection.label)
        for line in self._head:
            parser.feed(line)
        parser.counts.clear()
        return parser

    def _readings(self, parts: list[Rows], arrived: float) -> Readings | None:
        if faults := self._parser.counts:
            self._counts.update(faults)
            faults.clear()
        parts = [part for part in parts if part]
        if not parts:
            return None
        readings = Readings.of(
            parts[0] if len(parts) == 1 else _joined(parts),
            origin=self._origin,
            first_row=self.next_row,
            channels=self._channels,
            now=arrived,
        )
        self.next_row = readings.next_row
        return readings


def _joined(parts: list[Rows]) -> Rows:
    times = [part.times for part in parts if part.times is not None]
    labels = [label for part in parts for label in part.labels or ()]
    values = np.concatenate([part.values for part in parts])
    return Rows(values, np.concatenate(times) if times else None, labels or None)
