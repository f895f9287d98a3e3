"""The fleet's vote on each column's order of magnitude, which no minority of devices can sway.

A magnitude is the logarithm, to BASE, of the size of a column's readings. A device votes only for
the nearest whole one, and the cloud sees only the sum of the votes.
"""

from typing import Annotated

import msgspec
import numpy as np

from hushfleet.support.arrays import Floats, Ints

BASE = 4
LIMIT = 48
_CHOICES = np.arange(-LIMIT, LIMIT + 1)

# The fleet's magnitude for each scaled column, or None where no device has anything but zeros.
Typical = tuple[Annotated[int, msgspec.Meta(ge=-LIMIT, le=LIMIT)] | None, ...]


def of(sizes: Floats) -> Floats:
    """Return the magnitude of each size, and NaN for a size of zero."""
    return np.asarray(
        (np.log(np.where(sizes > 0, sizes, np.nan)) / np.log(BASE)).clip(-LIMIT, LIMIT)
    )


def votes(magnitudes: Floats) -> Ints:
    """Return [column, choice], with a one at each column's magnitude. A NaN abstains."""
    return np.asarray(magnitudes.round()[:, None] == _CHOICES, np.int64)


def typical(summed_votes: Ints) -> Typical:
    """Return each column's median vote. A tie goes to the lower, since wild values are large."""
    return tuple(
        int(_CHOICES[np.argmax(2 * counts.cumsum() >= counts.sum())]) if counts.any() else None
        for counts in summed_votes
    )
