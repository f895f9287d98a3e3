"""How regularly rows come: their usual step, their bursts and gaps, and their wild timestamps.

Times and steps are in microseconds. Files and live sensors share these rules.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.data.timestamps import NO_TIME
from hushfleet.support.arrays import Ints

GAP = 2.5  # in usual steps: one lost row or a late one is no gap
YEAR = 365 * 86_400 * 10**6
BURST_ROWS = 256  # the most in a burst, unless their stamps are exactly equal
BURST_SPAN = 100_000  # the longest that a burst lasts
_BURST_STEP = 5000  # the longest usual step inside a burst
_BURST_PAUSE = 60 * 10**6  # the longest pause between bursts


@dataclass(frozen=True)
class Cadence:
    """The habit of some rows, which come one by one or in bursts with near-equal stamps."""

    pause: float  # the median step from one row, or one burst, to the next
    step: float | None  # the mean time for each row, or None until a whole burst has been seen
    bursts: bool = False

    @classmethod
    def of(cls, steps: Ints, rate: float | None = None) -> Self | None:
        """Learn from the steps between rows. Return None if time never advances.

        Rows that follow each other at about `rate`, in rows a second, are no burst. They are a
        sensor that rests between stretches.
        """
        steps = steps[steps >= 0]
        forward = steps[steps > 0]
        if not len(forward):
            return None
        ends = _burst_ends(steps, rate)
        pause = _quantile(steps[ends] if len(ends) else forward, 0.5)
        if len(ends):
            steps = steps[ends[0] + 1 : ends[-1] + 1]
        elif len(steps) <= BURST_ROWS:  # they may be the first burst, whose steps are only noise
            pause = max(pause, _BURST_STEP / GAP) if _may_be_burst(steps, rate) else pause
        unbroken = steps[steps <= GAP * pause]
        return cls(pause, float(unbroken.mean()) if unbroken.any() else None, bool(len(ends)))

    @property
    def longest_step(self) -> float:
        """The longest step that is no gap."""
        return GAP * self.pause


def _may_be_burst(steps: Ints, rate: float | None) -> bool:
    inner = _quantile(steps, 0.4)  # even in bursts of two, half of the steps are inner ones
    return inner <= _BURST_STEP and not (rate and inner >= 0.5e6 / rate)


def _burst_ends(steps: Ints, rate: float | None) -> Ints:
    """Return the indices of the steps between bursts, or none if the rows come one by one."""
    none = np.empty(0, np.int64)
    if not _may_be_burst(steps, rate):
        return none
    between = steps > max(4 * _quantile(steps, 0.4), _BURST_STEP)
    if not (count := int(between.sum())):
        return none
    pause = _quantile(steps[between], 0.5)
    span = steps[~between].sum() / count
    small = len(steps) / count <= BURST_ROWS and pause <= _BURST_PAUSE
    brief = span <= min(pause / 4, BURST_SPAN)
    return np.flatnonzero(between) if (small and brief) or not span else none


def _quantile(steps: Ints, share: float) -> float:
    """Return a step that occurs, and the lower of two, so that one wild step is never usual."""
    index = int((len(steps) - 1) * share)
    return float(np.partition(steps, index)[index])


def mend_wild(times: Ints, longest_step: float, *, first: bool, last: bool) -> int:
    """Give each wild timestamp, in place, the time that its neighbours imply. Return how many.

    A wild one leaves its neighbours by more than a gap, while they agree with each other. `first`
    and `last` say whether the ends are those of a recording. With one neighbour only, an end must
    be over a year out.
    """
    limit = min(longest_step, YEAR)
    steps = np.diff(times)
    jumps = np.abs(steps) > limit
    mended = 0
    for row in np.flatnonzero(jumps[:-1] & jumps[1:]) + 1:
        before, own, after = times[row - 1 : row + 2].tolist()
        if abs(after - before) <= 2 * limit and min(abs(own - before), abs(own - after)) > limit:
            times[row] = (before + after) // 2
            mended += 1
    for is_end, inwards in ((first, times), (last, times[::-1])):
        if is_end and len(times) >= 3:
            own, neighbour, beyond = inwards[:3].tolist()
            if abs(neighbour - own) > max(YEAR, 1000 * min(abs(beyond - neighbour), longest_step)):
                inwards[0] = 2 * neighbour - beyond if abs(beyond - neighbour) <= limit else own
                mended += int(inwards[0] != own)
    return mended


def is_clock(times: Ints) -> bool:
    """Whether these may be a clock's, and not durations in a column that is named like one."""
    steps = np.diff(times[times != NO_TIME])
    back = (steps < 0).sum()
    stands_still = len(steps) > BURST_ROWS and not steps.any()
    return bool(back < 2 or (steps > 0).sum() > 8 * back) and not stands_still


def fill_unknown(times: Ints, known: np.ndarray) -> Ints:
    """Give each row whose time is not known that of the row before, or else of the first known."""
    sources = np.where(known, np.arange(len(times)), known.argmax())
    return times[np.maximum.accumulate(sources)]


@dataclass(frozen=True)
class Timing:
    """What `inspect` says of a file's timestamps."""

    step_seconds: float  # the median, or for bursts the mean
    gaps: int
    repeated: int
    backward: int

    @classmethod
    def of(cls, pieces: Iterable[Ints]) -> Self | None:
        """From the times of each piece of a file. None if they never advance."""
        last = np.empty(0, np.int64)
        tallies = [(last, last)]
        first_cadence = None
        for times in pieces:
            known = np.concatenate([last, times[times != NO_TIME]])
            tallies.append(np.unique(np.diff(known), return_counts=True))
            first_cadence = first_cadence or Cadence.of(np.diff(known))
            last = known[-1:]
        if not first_cadence:
            return None
        steps, counts = map(np.concatenate, zip(*tallies, strict=True))
        forward = steps > 0
        usual = pause = float(
            np.quantile(steps[forward], 0.5, weights=counts[forward], method="inverted_cdf")
        )
        if first_cadence.bursts:
            pause = first_cadence.pause
            usual = first_cadence.step or pause
        return cls(
            step_seconds=usual / 1e6,
            gaps=int(counts[steps > GAP * pause].sum()),
            repeated=int(counts[steps == 0].sum()),
            backward=int(counts[steps < 0].sum()),
        )

    def __str__(self) -> str:
        return (
            f"one every {self.step_seconds:.6g} s, with {self.gaps:,} gaps, "
            f"{self.repeated:,} repeated times and {self.backward:,} steps back"
        )
