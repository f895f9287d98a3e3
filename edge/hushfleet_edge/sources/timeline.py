"""Giving every row a time, and cutting the signal at its gaps. No row is dropped, and no value is
looked at, so what follows from this tells of times alone."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hushfleet.data.timing import GAP
from hushfleet.support.arrays import Floats, Ints
from hushfleet_edge.sources import Cursor, Origin, Piece

QUIET_US = 5_000_000  # rows that bring no time come in bursts, so a shorter silence is no gap
_STEPS = 1024  # that the usual step is the median of
_LATEST_US = 2**35 * 10**6  # as far from 1970 as a record's label can say


@dataclass(frozen=True)
class Run:
    """Rows with no gap among them."""

    origin: Origin
    row: int  # the first one's number in its origin, from 0
    channels: tuple[str, ...]
    values: Floats  # [row, channel]
    times: Ints  # microseconds since 1970
    timed: bool  # whether those are the data's own, or times of arrival
    labels: list[str | None] | None
    continues: bool  # from the last run

    def __len__(self) -> int:
        return len(self.times)

    def after(self, cursors: Mapping[str, Cursor]) -> "Run | None":
        """The rows that a consumer with these cursors has not had, before a restart."""
        cursor = cursors.get(self.origin.name)
        if not cursor or (skip := cursor.row - self.row) <= 0 or cursor not in self.origin.resumed:
            return self
        values, times = self.values[skip:], self.times[skip:]
        return replace(self, row=cursor.row, values=values, times=times, continues=False) or None

    def columns(self, names: tuple[str, ...]) -> Floats:
        if names == self.channels:
            return self.values
        return self.values[:, [self.channels.index(name) for name in names]]


class Timeline:
    def __init__(self, counts: Counter[str], gap_s: float | None = None) -> None:
        self._counts, self._gap_us = counts, gap_s and gap_s * 1e6
        self._origin: Origin | None = None
        self._next_row = self._last = self._stamped = self._fresh_steps = 0
        self._steps = np.empty(0, np.int64)
        self._usual = np.inf

    def runs(self, piece: Piece) -> list[Run]:
        rows, origin = piece.rows, piece.origin
        follows = origin is self._origin and piece.row == self._next_row
        if origin is not self._origin:
            self._steps, self._usual = self._steps[:0], np.inf
        if rows.times is None:
            times, starts = self._by_arrival(piece, follows)
        else:
            times, starts = self._by_timestamps(rows.times, piece.arrived, follows)
        self._origin, self._next_row = origin, piece.row + len(rows)
        self._counts["rows"] += len(rows)
        return [
            Run(
                origin,
                piece.row + start,
                piece.channels,
                rows.values[start:end],
                times[start:end],
                rows.times is not None,
                rows.labels and rows.labels[start:end],
                follows and start not in starts,
            )
            for start, end in itertools.pairwise(sorted({0, *starts, len(rows)}))
        ]

    def _by_timestamps(self, times: Ints, arrived: int, follows: bool) -> tuple[Ints, set[int]]:
        """A row without a usable time takes that of the row before it."""
        known = (times > -_LATEST_US) & (times < _LATEST_US)
        before = self._last if follows else times[known][0] if known.any() else arrived
        filled = np.concatenate([[before], times])
        if not known.all():
            self._counts["rows_without_time"] += int((~known).sum())
            filled = filled[np.maximum.accumulate(np.r_[0, known] * np.arange(len(filled)))]
        steps, self._last = filled[1:] - filled[:-1], int(filled[-1])
        longest, starts = self._longest(steps), set[int]()
        if steps.min() <= 0 or steps.max() > longest:
            gaps, backward, repeated = steps > longest, steps < 0, (steps == 0) & known
            repeated[known.argmax()] &= follows
            self._counts["gaps"] += int(gaps.sum())
            self._counts["backward_times"] += int(backward.sum())
            self._counts["repeated_times"] += int(repeated.sum())
            starts = set(np.flatnonzero(np.abs(steps) > longest).tolist())
        return filled[1:], starts

    def _by_arrival(self, piece: Piece, follows: bool) -> tuple[Ints, set[int]]:
        """Rows that arrive together are a microsecond apart, which keeps them in order."""
        silence, self._last, starts = piece.arrived - self._last, piece.arrived, set[int]()
        if follows and (piece.origin.punctual or self._gap_us):
            longest = self._longest(np.array([silence]))
            if silence > (self._gap_us or max(longest, QUIET_US)):
                self._counts["gaps"] += 1
                starts = {0}
        first = self._stamped if 0 <= self._stamped - piece.arrived < QUIET_US else piece.arrived
        self._stamped = first + len(piece.rows)
        return np.arange(first, self._stamped), starts

    def _longest(self, steps: Ints) -> float:
        """The longest step that is no gap."""
        if self._gap_us:
            return self._gap_us
        forward = steps[steps > 0]
        self._steps = np.concatenate([self._steps[-_STEPS:], forward])
        self._fresh_steps += len(forward)
        if self._fresh_steps * 2 > min(len(self._steps), _STEPS) > 0:
            self._usual, self._fresh_steps = float(np.median(self._steps)), 0
        return GAP * self._usual
