"""Noticing a live sensor that has fallen silent, or whose rows make no windows."""

import statistics
from collections import deque

from hushfleet.report import EventKind
from hushfleet.support.clock import Clock

SHORTEST_SILENCE_S = 30  # with the usual beat of reports, a reader then knows within a minute
_USUAL_PAUSES = 4  # a silence is also longer than this many of the sensor's usual pauses
_BURST_S = 1  # a shorter pause is within one burst of rows
_BARREN_WINDOWS = 3  # rows enough for this many windows must give one


class OutageWatch:
    """`silence_s` is the user's own limit, where 0 means none. `rate` is in rows a second."""

    def __init__(
        self, clock: Clock, *, window: int, rate: float | None, silence_s: float | None
    ) -> None:
        self._clock = clock
        self._window = window
        # A table's rows come when they come, unless they are known to have a rate.
        self._given_limit_s = 0 if silence_s is None and window == 1 and not rate else silence_s
        self._step_s = 1 / rate if rate else 0
        self._pauses = deque[float](maxlen=15)
        self._heard_at = self._sampled_at = clock.monotonic()
        self._last_time = clock.now()  # of the last row, by the data's own clock if it has one
        self._barren_rows = 0  # since the last window
        self._barren_since = self._heard_at

    def heard(self, rows: int, last_time: float, *, made_window: bool) -> None:
        now = self._clock.monotonic()
        pause_s = now - self._heard_at
        # A sensor that seldom pauses has its short steps counted too, now and then.
        if pause_s > _BURST_S or now - self._sampled_at > SHORTEST_SILENCE_S:
            self._pauses.append(pause_s)
            self._sampled_at = now
        if made_window or not self._barren_rows:
            self._barren_since = now
        self._barren_rows = 0 if made_window else self._barren_rows + rows
        self._heard_at = now
        self._last_time = last_time

    def outage(self) -> tuple[EventKind, float] | None:
        """Return what is wrong now, if anything, and the time by the data's clock."""
        now = self._clock.monotonic()
        silent_s = now - self._heard_at
        if self._is_silence(silent_s):
            return EventKind.SILENT, self._last_time + silent_s
        barren = self._barren_rows >= _BARREN_WINDOWS * self._window
        if barren and now - self._barren_since > SHORTEST_SILENCE_S:
            return EventKind.NO_WINDOWS, self._last_time
        return None

    def _is_silence(self, seconds: float) -> bool:
        if self._given_limit_s is not None:
            return 0 < self._given_limit_s < seconds
        if seconds <= SHORTEST_SILENCE_S:
            return False
        usual_s = statistics.median_low(self._pauses) if len(self._pauses) > 1 else 0
        return seconds > _USUAL_PAUSES * max(usual_s, self._step_s)
