"""Finding the few readings that lie wildly beyond all the others, such as a stray 65535."""

import numpy as np
from numpy.typing import NDArray

from hushfleet.support.arrays import Floats

# A handful of readings are glitches if they lie this many times further out than the rest do.
FEW_RATIO = 30
FEW_SHARE = 0.005
FEW_COUNT = 3
# More than a handful may be real, such as a valve that is seldom open, so they must lie further.
MANY_RATIO = 300
MANY_SHARE = 0.1
# With fewer readings than this for each suspect, there is no "rest" to compare it with.
_READINGS_PER_GLITCH = 5


def find(column: Floats) -> NDArray[np.bool_]:
    """Mark a column's glitches.

    Readings are ranked by their distance from the median. The furthest are glitches if even the
    nearest of them dwarfs the root mean square distance of the rest. Readings at the median itself
    do not count toward that, so the ones of a mostly zero column are measured against each other.
    """
    values = column[np.isfinite(column)]
    if len(values) < _READINGS_PER_GLITCH:
        return np.asarray(np.isinf(column))
    few = min(max(FEW_COUNT, FEW_SHARE * len(values)), len(values) // _READINGS_PER_GLITCH)
    median = np.median(values)
    with np.errstate(over="ignore"):
        distances = np.sort(np.abs(values[values != median] - median))
        nearer = np.arange(len(distances))  # how many come before each
        spread = np.sqrt(np.cumsum(np.r_[0, distances[:-1] ** 2])[nearer] / np.maximum(nearer, 1))
        # Where the rest are all the same, only their size is left to compare with.
        spread[:1] = abs(median) or np.inf
        suspects = len(distances) - nearer
        wild = (suspects <= few) & (distances > FEW_RATIO * spread)
        wild |= (suspects <= MANY_SHARE * len(values)) & (distances > MANY_RATIO * spread)
        return np.asarray(np.abs(column - median) >= distances[wild].min(initial=np.inf))
