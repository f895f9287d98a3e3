"""How fast rows without timestamps are measured, as far as their arrival shows it."""

from collections import deque

import numpy as np

from hushfleet_edge.sources.readings import Readings

# Times are in microseconds.
_WAIT = 1000  # rows that the agent waited this long for were not in a backlog
_SPAN = 1_000_000  # the least that a pace is measured over
_ARRIVALS = 8  # and the fewest steps
_UNSTEADY = 0.1  # the share of the rows by which a steady pace may be ahead or behind


class Pace:
    """Gives a rate only while rows come steadily, and the agent spends most of its time waiting.

    So a backlog, a replay and a bulk push have none: they come as fast as the agent takes them.
    """

    def __init__(self) -> None:
        self._arrivals = deque[tuple[int, int, int]]()  # the time, the row, and the wait for it
        self._rate: float | None = None
        self._due = 0

    def measure(self, readings: Readings, asked: int) -> float | None:
        """Return the rows a second. `asked` is when the agent was ready, by the monotonic clock."""
        now = readings.monotonic
        arrivals = self._arrivals
        if now - asked < _WAIT:
            return self._rate if arrivals and now - arrivals[-1][0] < _SPAN else None
        arrivals.append((now, readings.first_row, now - asked))
        while len(arrivals) > 2 * _ARRIVALS and now - arrivals[1][0] > 1.5 * _SPAN:
            arrivals.popleft()
        if now >= self._due:
            self._due = now + _SPAN // 10
            self._rate = self._steady_rate()
        return self._rate

    def _steady_rate(self) -> float | None:
        times, rows, waits = np.array(self._arrivals).T
        span = times[-1] - times[0]
        if len(times) <= _ARRIVALS or span < _SPAN or 2 * waits[1:].sum() < span:
            return None
        count = rows[-1] - rows[0]
        ahead = (rows - rows[0]) / count - (times - times[0]) / span
        return float(count / span * 1e6) if np.abs(ahead).max() <= _UNSTEADY else None
