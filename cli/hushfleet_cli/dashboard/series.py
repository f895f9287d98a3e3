"""Fitting millions of values to a chart's width, without hiding any.

Nothing is thinned. Each pixel gets the least and the most of its values, and a span that is
narrower than a pixel is still sent.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hushfleet.support.arrays import Bools, Floats, Ints

Points = list[list[float]]  # seconds since 1970, lows and highs. NaN breaks the line.


@dataclass(frozen=True)
class Series:
    """Values in order of time, each of which may already stand for several."""

    times: Ints  # microseconds since 1970
    lows: Floats
    highs: Floats
    after_gap: Bools

    def points(self, start: int, end: int, pixels: int) -> Points:
        """Return a point for each pixel that has values, and a break before each gap."""
        edges = np.unique(self.times.searchsorted(np.linspace(start, end, pixels + 1).astype(int)))
        firsts, stop = edges[:-1], edges[-1]
        if not len(firsts):
            return [[], [], []]
        seconds = (self.times[firsts] + self.times[edges[1:] - 1]) / 2e6
        lows = np.fmin.reduceat(self.lows[:stop], firsts)
        highs = np.fmax.reduceat(self.highs[:stop], firsts)
        breaks = 1 + np.flatnonzero(self.after_gap[firsts[1:]])
        return [
            np.insert(seconds, breaks, (seconds[breaks - 1] + seconds[breaks]) / 2).tolist(),
            np.insert(lows.astype(float), breaks, np.nan).tolist(),
            np.insert(highs.astype(float), breaks, np.nan).tolist(),
        ]


def spans(frame: pl.DataFrame, pixel_s: float) -> list[list[float]]:
    """Return [start, end] in seconds for rows in order. Those that would touch become one."""
    if frame.is_empty():
        return []
    starts, ends = (frame[name].to_physical().to_numpy() / 1e6 for name in ("start", "end"))
    ends = np.maximum.accumulate(ends)
    firsts = np.flatnonzero(np.append(True, starts[1:] - ends[:-1] > pixel_s))
    lasts = np.append(firsts[1:], len(ends)) - 1
    return [
        [start, end]
        for start, end in zip(starts[firsts].tolist(), ends[lasts].tolist(), strict=True)
    ]
