"""One device's archived signal. A month of rows would fill the memory, so it stays compressed.

Beside each segment is an outline: the least and the most in every few rows. A long range is drawn
from the outlines, and a short one from the rows themselves.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hushfleet.codecs.segments import Segment
from hushfleet.support import libraries
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import Error
from hushfleet_cli.dashboard.series import Series
from hushfleet_reader import signal
from hushfleet_reader.download import Download
from hushfleet_reader.sequences import Sequences

_OUTLINE_ROWS = 128
_DECODED_VALUES = 500_000  # at most, for one view
_KEPT_CELLS = 1024  # for the segments whose last cells are still to come
_GAP_STEPS = 2.5
_SHORTEST_GAP_US = 500_000


@dataclass(frozen=True)
class _Rows:
    """Readings, or an outline of them. Times are in microseconds."""

    times: Ints
    reach: Ints  # a later row than this comes after a gap
    lows: Floats  # [row, channel]
    highs: Floats

    @classmethod
    def of(cls, segment: Segment) -> "_Rows":
        values, times = segment.rows()
        order = times.argsort(kind="stable")
        values, times = values[order], times[order]
        steps = np.diff(times)
        step = np.median(steps[steps > 0]) if steps.any() else 0
        return cls(times, times + max(int(_GAP_STEPS * step), _SHORTEST_GAP_US), values, values)

    def outline(self) -> "_Rows":
        begins = np.arange(len(self.times)) % _OUTLINE_ROWS == 0
        begins[1:] |= self.times[1:] > self.reach[:-1]
        firsts = np.flatnonzero(begins)
        return _Rows(
            times=self.times[firsts],
            reach=np.maximum.reduceat(self.reach, firsts),
            lows=np.fmin.reduceat(self.lows, firsts).astype(np.float32),
            highs=np.fmax.reduceat(self.highs, firsts).astype(np.float32),
        )


@dataclass(frozen=True)
class _Entry:
    segment: Segment
    outline: _Rows
    start: int
    end: int
    values: int


class Archive:
    """One thread adds to it, while others draw it."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._seen = set[int]()
        self._latest_cells: list[signal.Cell] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, download: Download) -> None:
        """Outline the segments that are new, the latest first. Note any that are damaged."""
        for device, cells in signal.opened_cells(download, Sequences()).items():
            cells = list({cell[1]: cell for cell in self._latest_cells + cells}.values())
            self._latest_cells = cells[-_KEPT_CELLS:]
            try:
                with libraries.naming_the_missing():  # a reader's own install has no numba
                    for blocks in signal.blocks_of(cells):
                        for segment in reversed(signal.segments_of(blocks, download, device)):
                            self._add_segment(segment)
            except Error as error:
                download.note(device, error)

    def channels(self, start: int, end: int) -> dict[str, Series]:
        """Return each channel that has readings in this range, as finely as there is time for."""
        entries = [entry for entry in self._entries if entry.start < end and entry.end >= start]
        entries.sort(key=lambda entry: entry.start)
        is_close = len(entries) <= 2 or sum(entry.values for entry in entries) <= _DECODED_VALUES
        layouts = defaultdict[tuple[str, ...], list[_Rows]](list)
        for entry in entries:
            rows = _Rows.of(entry.segment) if is_close else entry.outline
            layouts[entry.segment.channels].append(rows)
        by_channel = defaultdict[str, list[_Rows]](list)
        for names, parts in layouts.items():
            rows = _joined(parts)
            for index, name in enumerate(names):
                column = _Rows(rows.times, rows.reach, rows.lows[:, index], rows.highs[:, index])
                by_channel[name].append(column)
        return {name: _series(_joined(parts)) for name, parts in by_channel.items()}

    def _add_segment(self, segment: Segment) -> None:
        if hash(segment) not in self._seen:
            rows = _Rows.of(segment)
            self._seen.add(hash(segment))
            start, end = rows.times[[0, -1]].tolist()
            self._entries.append(_Entry(segment, rows.outline(), start, end, rows.lows.size))


def _joined(parts: Sequence[_Rows]) -> _Rows:
    """Join some rows, in order of time."""
    if len(parts) == 1:
        return parts[0]
    columns = [np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])]
    if (np.diff(columns[0]) < 0).any():
        order = columns[0].argsort(kind="stable")
        columns = [column[order] for column in columns]
    return _Rows(*columns)


def _series(rows: _Rows) -> Series:
    after_gap = np.append(True, rows.times[1:] > rows.reach[:-1])
    return Series(rows.times, rows.lows, rows.highs, after_gap)
