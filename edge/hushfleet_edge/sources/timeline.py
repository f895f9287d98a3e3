"""Giving every row a time, and cutting the signal at its gaps.

No row is dropped and no value is looked at, so what the cloud sees of the cuts tells only of times.
"""

import itertools
from collections import Counter

import numpy as np
from msgspec.structs import replace

from hushfleet.data.timing import GAP
from hushfleet.support.arrays import Ints
from hushfleet_edge.sources.readings import Origin, Readings

LATEST_US = 2**35 * 10**6  # as far from 1970 as a record's metadata can say
_QUIET_US = 5_000_000  # rows that bring no time come in bursts, so a shorter silence is no gap
_RECENT_STEPS = 1024  # that the usual step is the median of


class Timeline:
    """A gap is a step longer than `gap_s` or, without that, much longer than the usual step."""

    def __init__(self, counts: Counter[str], gap_s: float | None = None) -> None:
        self._counts = counts
        self._gap_us = gap_s and gap_s * 1e6
        self._origin: Origin | None = None
        self._next_row = 0
        self._last_time = 0
        self._next_stamp = 0  # the earliest time that a row without one can be given
        self._steps = np.empty(0, np.int64)
        self._usual_step = np.inf
        self._steps_since_median = 0

    def split(self, readings: Readings) -> list[Readings]:
        """Return the same rows, each with a time, in parts that have no gap inside."""
        follows = readings.origin is self._origin and readings.first_row == self._next_row
        if readings.origin is not self._origin:
            self._steps = self._steps[:0]
            self._usual_step = np.inf
        self._origin = readings.origin
        self._next_row = readings.next_row
        self._counts["rows"] += len(readings)

        find_gaps = self._by_timestamps if readings.timestamped else self._by_arrival
        times, gaps = find_gaps(readings, follows)
        readings = replace(readings, times=times, continues=follows)
        if not gaps:
            return [readings]
        edges = sorted({0, *gaps, len(readings)})
        parts = [readings.part(start, end) for start, end in itertools.pairwise(edges)]
        parts[0] = replace(parts[0], continues=follows and 0 not in gaps)
        return parts

    def _by_timestamps(self, readings: Readings, follows: bool) -> tuple[Ints, list[int]]:
        """Return each row's time, and the indices of the rows that come after a gap.

        A row without a usable time takes that of the row before it.
        """
        times = readings.times
        known = (times > -LATEST_US) & (times < LATEST_US)
        if follows:
            before = self._last_time
        else:
            before = times[known][0] if known.any() else readings.arrived
        filled = np.concatenate([[before], times])
        if not known.all():
            self._counts["rows_without_time"] += int((~known).sum())
            last_known = np.maximum.accumulate(np.r_[0, known] * np.arange(len(filled)))
            filled = filled[last_known]
        self._last_time = int(filled[-1])

        steps = filled[1:] - filled[:-1]
        longest = self._longest_step(steps)
        if steps.min() > 0 and steps.max() <= longest:
            return filled[1:], []
        repeated = (steps == 0) & known
        repeated[known.argmax()] &= follows  # otherwise the first time was compared with itself
        self._counts["gaps"] += int((steps > longest).sum())
        self._counts["backward_times"] += int((steps < 0).sum())
        self._counts["repeated_times"] += int(repeated.sum())
        return filled[1:], np.flatnonzero(np.abs(steps) > longest).tolist()

    def _by_arrival(self, readings: Readings, follows: bool) -> tuple[Ints, list[int]]:
        """Do the same for rows that bring no time.

        Rows that arrive together are put a microsecond apart, which keeps them in order.
        """
        arrived = readings.arrived
        silence = arrived - self._last_time
        self._last_time = arrived
        gaps = []
        if follows and (readings.origin.real_time or self._gap_us):
            longest = self._longest_step(np.array([silence]))
            if silence > (self._gap_us or max(longest, _QUIET_US)):
                self._counts["gaps"] += 1
                gaps = [0]
        first = self._next_stamp if 0 <= self._next_stamp - arrived < _QUIET_US else arrived
        self._next_stamp = first + len(readings)
        return np.arange(first, self._next_stamp), gaps

    def _longest_step(self, new_steps: Ints) -> float:
        """Learn from these steps, and return the longest step that is no gap."""
        if self._gap_us:
            return self._gap_us
        forward = new_steps[new_steps > 0]
        self._steps = np.concatenate([self._steps[-_RECENT_STEPS:], forward])
        self._steps_since_median += len(forward)
        # A median is slow, so it is taken again only when half of the steps are new.
        if self._steps_since_median * 2 > min(len(self._steps), _RECENT_STEPS) > 0:
            self._usual_step = float(np.median(self._steps))
            self._steps_since_median = 0
        return GAP * self._usual_step
