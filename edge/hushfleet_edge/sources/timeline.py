"""Giving every row a sane time, and cutting the signal at its gaps.

No row is dropped and no value is looked at, so what the cloud sees of the cuts tells only of times.
"""

import itertools
from collections import Counter

import numpy as np
from msgspec.structs import replace

from hushfleet.data.stream import Rows
from hushfleet.data.timing import YEAR, Cadence, fill_unknown, mend_wild
from hushfleet.support.arrays import Ints
from hushfleet_edge.sources.readings import Readings

LATEST_US = 2**35 * 10**6  # as far from 1970 as a record's metadata can say
_QUIET_US = 5_000_000  # rows that bring no time come in bursts, so a shorter silence is no gap
_DAY_US = 86_400 * 10**6
_RECENT_STEPS = 1024  # that the usual step is learned from
_FIRST_ROWS = 4  # that are enough to show which of them is wild


class Timeline:
    """A gap is a step longer than `gap_s` or, without that, much longer than the usual step.

    Only the next row shows whether a jump in time is a gap or one wild timestamp. So the row that
    jumps waits for it, which delays no window of several rows. `finish` gives what still waits.
    """

    def __init__(self, counts: Counter[str], gap_s: float | None = None) -> None:
        self._counts = counts
        self._gap_us = gap_s and gap_s * 1e6
        self._window = _FIRST_ROWS
        self._rate: float | None = None
        self._last: Readings | None = None  # that were given out
        self._waiting: Readings | None = None
        self._next_stamp = 0  # the earliest time that a row without one can be given
        self._steps = np.empty(0, np.int64)
        self._longest_step = self._gap_us or np.inf
        self._unlearned_steps = 0

    def expect(self, window: int, rate: float | None) -> None:
        """Take a release's rows in a window, and its rows a second."""
        self._window = window
        self._rate = rate

    def split(self, readings: Readings) -> list[Readings]:
        """Return the rows, each with a time, in parts that have no gap inside."""
        self._counts["rows"] += len(readings)
        waiting = self._waiting
        if waiting and _follows(waiting, readings) and waiting.channels == readings.channels:
            self._waiting = None
            return self._split(_joined(waiting, readings), final=False)
        return self.finish() + self._split(readings, final=False)

    def finish(self) -> list[Readings]:
        """Return the rows that wait for the next one, when none will come."""
        waiting = self._waiting
        self._waiting = None
        return self._split(waiting, final=True) if waiting else []

    def _split(self, readings: Readings, *, final: bool) -> list[Readings]:
        last = self._last
        if last and not _alike(last, readings):
            self._steps = self._steps[:0]
            self._longest_step = self._gap_us or np.inf
        last = last if last and _follows(last, readings) else None
        if readings.clock is not None:
            times, gaps = self._by_timestamps(readings, last, final)
        else:
            times, gaps = readings.times, self._by_arrival(readings, last)
        if len(times) < len(readings):
            self._waiting = readings.part(len(times), len(readings))
            readings = readings.part(0, len(times))
        if not len(times):
            return []
        if readings.elapsed is not None:
            readings = replace(readings, elapsed=times)
        times = times if readings.timestamped else self._times_of_arrival(readings)
        readings = self._last = replace(readings, times=times, continues=bool(last))
        if not gaps:
            return [readings]
        edges = sorted({0, *gaps, len(readings)})
        parts = [readings.part(start, end) for start, end in itertools.pairwise(edges)]
        parts[0] = replace(parts[0], continues=bool(last) and 0 not in gaps)
        return parts

    def _by_timestamps(
        self, readings: Readings, last: Readings | None, final: bool
    ) -> tuple[Ints, list[int]]:
        """Return the times of the rows that need not wait, and the indices of those after a gap.

        A row without a usable time takes that of the row before it.
        """
        if not (last or final) and len(readings) < min(_FIRST_ROWS, self._window):
            return readings.times[:0], []
        times = readings.clock
        assert times is not None
        earlier = last.clock if last else None
        times = times.copy() if earlier is None else np.concatenate([earlier[-1:], times])
        before = len(times) - len(readings)
        known = (times > -LATEST_US) & (times < LATEST_US)
        if not known.all():
            times = fill_unknown(np.where(known, times, readings.arrived), known)
        steps = times[1:] - times[:-1]
        if last and steps.min() > 0 and steps.max() <= self._longest_step < np.inf:
            self._learn(steps)
            return times[1:], []

        longest = self._longest_with(steps)
        times = self._without_wild(times, longest, readings, last, final)
        steps = np.diff(times)
        self._learn(steps)
        known = known[: len(times)]
        repeated = (steps == 0) & known[1:] & np.logical_or.accumulate(known)[:-1]
        self._counts["rows_without_time"] += int((~known).sum())
        self._counts["gaps"] += int((steps > longest).sum())
        self._counts["backward_times"] += int((steps < 0).sum())
        self._counts["repeated_times"] += int(repeated.sum())
        return times[before:], (np.flatnonzero(np.abs(steps) > longest) + 1 - before).tolist()

    def _without_wild(
        self, times: Ints, longest: float, readings: Readings, last: Readings | None, final: bool
    ) -> Ints:
        """Mend the wild times, and leave out the last if it must wait for the next row."""
        may_wait = self._window > 1
        wild = mend_wild(times, longest, first=may_wait and not last, last=False)
        jump = abs(int(times[-1] - times[-2])) if len(times) > 1 else 0
        if jump > min(longest, YEAR) and may_wait and not final:
            times = times[:-1]
        elif jump > YEAR and last:
            # No next row can tell. But a sensor that keeps the device's time is not a year out.
            if abs(times[-2] - last.arrived) < _DAY_US and abs(times[-1] - last.arrived) > YEAR:
                times[-1] = times[-2] + readings.monotonic - last.monotonic
                wild += 1
            elif may_wait and jump > 1000 * longest:
                times[-1] = times[-2] + np.median(self._steps[-16:])
                wild += 1
        if wild:
            self._counts["wild_times"] += wild
        return times

    def _by_arrival(self, readings: Readings, last: Readings | None) -> list[int]:
        """Return [0] if a silence came before these rows. A step of the device's clock is none."""
        gaps = []
        if last and (readings.origin.real_time or self._gap_us):
            silence = np.array([readings.monotonic - last.monotonic])
            if silence[0] > (self._gap_us or _QUIET_US) and silence > self._longest_with(silence):
                self._counts["gaps"] += 1
                gaps = [0]
            self._learn(silence)
        return gaps

    def _times_of_arrival(self, readings: Readings) -> Ints:
        """Put rows that arrived together a microsecond apart, which keeps them in order."""
        arrived = readings.arrived
        first = self._next_stamp if 0 <= self._next_stamp - arrived < _QUIET_US else arrived
        self._next_stamp = first + len(readings)
        return np.arange(first, self._next_stamp)

    def _learn(self, steps: Ints) -> None:
        self._steps = np.concatenate([self._steps[-_RECENT_STEPS:], steps])
        self._unlearned_steps += len(steps)
        # A median is slow, so it is taken again only when half of the steps are new.
        if self._unlearned_steps * 2 > min(len(self._steps), _RECENT_STEPS):
            self._longest_step = self._longest_with(steps[:0])
            self._unlearned_steps = 0

    def _longest_with(self, new_steps: Ints) -> float:
        """Return the longest step that is no gap, by the recent steps and these."""
        if self._gap_us:
            return self._gap_us
        cadence = Cadence.of(np.concatenate([self._steps, new_steps]), self._rate)
        return cadence.longest_step if cadence else np.inf


def _alike(earlier: Readings, later: Readings) -> bool:
    """Whether they have one origin, and one kind of clock."""
    kinds = {(each.timestamped, each.elapsed is None) for each in (earlier, later)}
    return earlier.origin is later.origin and len(kinds) == 1


def _follows(earlier: Readings, later: Readings) -> bool:
    return earlier.next_row == later.first_row and _alike(earlier, later)


def _joined(earlier: Readings, later: Readings) -> Readings:
    rows = Rows.joined([Rows(r.values, r.times, r.labels, r.elapsed) for r in (earlier, later)])
    return replace(
        later,
        first_row=earlier.first_row,
        values=rows.values,
        times=rows.times,
        labels=rows.labels,
        elapsed=rows.elapsed,
    )
