"""One stream of text, whose columns can be chosen again when a release needs others."""

from collections import Counter

import numpy as np

from hushfleet.data import layout
from hushfleet.data.stream import LineParser, Rows
from hushfleet_edge.sources import ColumnSelection, Origin, Piece


class Feed:
    def __init__(self, origin: Origin, selection: ColumnSelection, counts: Counter[str]) -> None:
        self.origin, self.row, self._counts = origin, 0, counts
        self.found = False  # whether the lines so far have shown the table
        self._head = list[bytes]()  # those lines: all that a new parser needs to catch up
        self._rest = b""
        self.select(selection)

    @property
    def unread(self) -> int:
        """The length of a line that has not ended."""
        return len(self._rest)

    def check(self, selection: ColumnSelection) -> None:
        if self.found:
            self._primed(selection).finish()

    def select(self, selection: ColumnSelection) -> None:
        self._channels, self._parser = selection.channels, self._primed(selection)

    def take(self, data: bytes, arrived: int) -> Piece | None:
        data = self._rest + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        lines, self._rest = data[:end], data[end : end + layout.MAX_LINE + 1]
        if self.found:
            return self._piece([self._parser.feed(lines)], arrived)
        parts, taken = list[Rows](), 0
        for line in lines.splitlines(keepends=True):
            taken += len(line)
            self._head.append(line)
            if len(rows := self._parser.feed(line)):
                self.found, parts = True, [rows, self._parser.feed(lines[taken:])]
                break
        del self._head[20_000:]  # more than any title, so the rest is blank or noise
        return self._piece(parts, arrived)

    def finish(self, arrived: int) -> Piece | None:
        rest, self._rest = self._rest, b""
        return self._piece([self._parser.feed(rest), self._parser.finish()], arrived)

    def resume(self, row: int) -> None:
        """The next bytes start a line, which has this number."""
        self._rest, self.row = b"", row

    def _primed(self, selection: ColumnSelection) -> LineParser:
        parser = LineParser(selection.channels, selection.options, selection.label)
        for line in self._head:
            parser.feed(line)
        parser.counts.clear()
        return parser

    def _piece(self, parts: list[Rows], arrived: int) -> Piece | None:
        if counts := self._parser.counts:
            self._counts.update(counts)
            counts.clear()
        if not (parts := [part for part in parts if len(part)]):
            return None
        rows = parts[0] if len(parts) == 1 else _joined(parts)
        self.row += len(rows)
        return Piece(self.origin, self.row - len(rows), self._channels, rows, arrived)


def _joined(parts: list[Rows]) -> Rows:
    times = [part.times for part in parts if part.times is not None]
    labels = [label for part in parts for label in part.labels or ()]
    values = np.concatenate([part.values for part in parts])
    return Rows(values, np.concatenate(times) if times else None, labels or None)
