"""Bringing timestamped rows to a model's rate. Training and the agent both do it here."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hushfleet.data.timing import BURST_ROWS, BURST_SPAN, Cadence
from hushfleet.support.arrays import Floats, Ints

SLOWEST = 3.5  # rows that are more of the model's steps apart have lost too much of the signal
_TOLERANCE = 0.1  # rows within this share of the rate are at the rate
_LOBES = 3  # of the Lanczos filter, so also the rows of the result by which it lags
_BLOCK_ROWS = 256  # that are judged together
_RECENT_STEPS = 1024  # in which bursts are looked for


class Resampled(NamedTuple):
    values: Floats  # [row, channel]
    times: Ints  # microseconds since 1970
    sources: Ints  # for each row, the number of the given row at or before it
    wrong_rate: bool = False  # whether any are as they were given, since they are far too slow


def at_rate(rate: float, wanted: float) -> bool:
    return abs(rate / wanted - 1) <= _TOLERANCE


class Resampler:
    """Takes one stretch without a gap, in any pieces, and gives it at `rate` rows a second.

    Rows that are at the rate already, with any jitter, pass unchanged. Slower ones are
    interpolated. Faster ones are filtered first, or their high frequencies would pass for low ones.
    The first rows wait until they show their rate, which takes about a `window` of rows.
    """

    def __init__(self, rate: float, window: int, first_row: int = 0) -> None:
        self.rate = rate
        self._window = window
        self._steps = np.empty(0, np.int64)
        self._begun = False  # whether any row has been given out
        # The rows that are still needed, and the number of the first
        self._values: Floats | None = None
        self._times = np.empty(0, np.int64)
        self._first_row = first_row
        # The next row to give out lies `_ahead` microseconds after the held row `_anchor`.
        self._anchor = 0
        self._ahead = 0.0

    def add(self, values: Floats, times: Ints) -> Resampled:
        """Return the rows at the rate that these complete, which may be none."""
        blocks = (slice(row, row + _BLOCK_ROWS) for row in range(0, len(times), _BLOCK_ROWS))
        parts = [self._add_block(values[block], times[block]) for block in blocks]
        if len(parts) == 1:
            return parts[0]
        return Resampled(
            values=np.concatenate([part.values for part in parts]),
            times=np.concatenate([part.times for part in parts]),
            sources=np.concatenate([part.sources for part in parts]),
            wrong_rate=any(part.wrong_rate for part in parts),
        )

    @property
    def _period(self) -> float:
        return 1e6 / self.rate

    def _add_block(self, new_values: Floats, new_times: Ints) -> Resampled:
        values = new_values if self._values is None else np.concatenate([self._values, new_values])
        times = np.concatenate([self._times, new_times])
        new_steps = np.diff(times[max(len(self._times) - 1, 0) :])
        self._steps = np.concatenate([self._steps[-_RECENT_STEPS:], new_steps])
        self._values = values
        self._times = times
        spans_window = times[-1] - times[0] >= (self._window - 1) * self._period
        if not (self._begun or spans_window or len(times) >= min(self._window, _RECENT_STEPS)):
            return self._nothing(values)

        recent = self._steps[-max(self._window, len(new_steps), 32) :]
        if at_rate(int(recent.sum()) / len(recent), self._period):
            return self._unchanged(values)
        cadence = Cadence.of(self._steps, self.rate)
        if not (cadence and cadence.bursts):
            cadence = Cadence.of(recent, self.rate)
        in_first_burst = len(self._steps) < BURST_ROWS and self._steps.sum() < BURST_SPAN
        if not cadence or not cadence.step or (in_first_burst and not spans_window):
            may_show = len(self._steps) < _RECENT_STEPS and not self._begun
            return self._nothing(values) if may_show else self._unchanged(values)
        step = cadence.step
        if at_rate(step if cadence.bursts else cadence.pause, self._period):
            return self._unchanged(values)
        if step > SLOWEST * self._period:
            return self._unchanged(values)._replace(wrong_rate=True)
        # The stamps inside a burst say when it was read out, and not when it was measured.
        steps = np.full(len(times) - 1, step) if cadence.bursts else np.diff(times)
        places = np.concatenate([[0], np.cumsum(steps.clip(0, cadence.longest_step))])
        return self._interpolated(values, places, step)

    def _nothing(self, values: Floats) -> Resampled:
        return Resampled(values[:0], self._times[:0], self._times[:0])

    def _unchanged(self, values: Floats) -> Resampled:
        times = self._times
        start = self._anchor + 1 if self._begun else 0
        if self._ahead < 0:  # the filter had not reached the anchor
            start = int(np.argmax(times >= times[self._anchor] + self._ahead))
        sources = self._first_row + np.arange(start, len(times))
        self._keep(values, start=len(times) - 1, ahead=self._period)
        return Resampled(values[start:], times[start:], sources)

    def _interpolated(self, values: Floats, places: Floats, step: float) -> Resampled:
        """Interpolate at a whole multiple of the rate that misses no row, and then decimate."""
        period = self._period
        factor = max(1, math.ceil(period / step - _TOLERANCE))
        reach = _LOBES * factor if factor > 1 else 0
        start = places[self._anchor] + self._ahead
        count = int((places[-1] - start - reach * period / factor + 0.5) // period) + 1
        if count <= 0:
            return self._nothing(values)
        fine = start + np.arange(-reach, (count - 1) * factor + reach + 1) * period / factor
        rows = np.arange(len(places))
        indices = np.interp(fine, places, rows)
        centres = indices[reach::factor][:count]
        with np.errstate(over="ignore", invalid="ignore"):
            result = _between(values, indices)
            if reach:
                result = _decimated(result, factor)
        elapsed = np.interp(centres, rows, self._times - self._times[0])
        resampled = Resampled(
            values=result,
            times=self._times[0] + elapsed.round().astype(np.int64),
            sources=self._first_row + centres.astype(np.int64),
        )
        following = start + count * period
        needed = int(np.interp(following - (_LOBES + 1) * period, places, rows))
        self._keep(values, start=needed, ahead=following - places[-1])
        return resampled

    def _keep(self, values: Floats, *, start: int, ahead: float) -> None:
        """Forget the rows before `start`. The next to give out is this far ahead of the last."""
        self._begun = True
        self._values = values[start:]
        self._times = self._times[start:]
        self._first_row += start
        self._anchor = len(self._times) - 1
        self._ahead = ahead


def _between(values: Floats, indices: Floats) -> Floats:
    """Interpolate at fractional rows. Beside a missing reading, take the nearer row as it is."""
    before = values[indices.astype(np.int64)]
    after = values[np.ceil(indices).astype(np.int64)]
    share = (indices % 1)[:, None]
    line = before + share * (after - before)
    return np.where(np.isfinite(line), line, np.where(share < 0.5, before, after))


def _decimated(values: Floats, factor: int) -> Floats:
    """Keep one row in `factor`, after a Lanczos low-pass filter that needs a margin at each end.

    It filters the differences from the middle row. So a constant stays exactly constant, and a
    missing reading spoils no other. The result stays within its neighbours' range, so that a
    switch does not ring.
    """
    reach = _LOBES * factor
    offsets = np.arange(-reach, reach + 1) / factor
    weights = np.sinc(offsets) * np.sinc(offsets / _LOBES)
    near = sliding_window_view(values, len(weights), axis=0)[::factor]  # [row, channel, offset]
    middle = near[..., reach]
    differences = np.nan_to_num(near - middle[..., None])
    change = differences @ (weights / weights.sum())
    return np.asarray(middle + change.clip(differences.min(-1), differences.max(-1)))
