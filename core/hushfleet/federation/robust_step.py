"""A round's step from its buckets' updates, such that one lying device cannot choose it.

Each weight and limit is a continuous function of the sums, or is decided on integers. So machines
whose arithmetic differs in the last bit still take the same step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hushfleet.federation import updates
from hushfleet.federation.buckets import BUCKETS, Bucket
from hushfleet.support.arrays import Floats

# A bucket counts fully up to this many times the median bucket's distance from the centre.
RADIUS = 1.5
# With too few buckets for a median, a step may be this many times the median device's. That limit
# may also grow by this factor from one round to the next.
LENGTH_SLACK = 2
# The owner is told of a bucket that keeps less than this share of its weight or length.
SUSPECT_SHARE = 0.25


@dataclass(frozen=True)
class Step:
    change: Floats | None  # to the weights; None if no bucket had a usable update
    limit: float  # on the length, for the next round to start from
    usable: list[Bucket]
    suspects: list[Bucket]


@dataclass(frozen=True)
class _Update:
    bucket: Bucket
    mean: Floats
    weight: int
    median_length: float


def combine(buckets: Sequence[Bucket], *, max_norm: float, last_limit: float) -> Step:
    """Return the weighted mean of the buckets' updates, with any outlier cut down."""
    found = []
    suspects = []
    for bucket in buckets:
        mean = updates.mean_change(bucket.arrays, max_norm)
        length = updates.median_length(bucket.arrays, len(bucket.devices), max_norm)
        if mean is None or length is None:
            suspects.append(bucket)
        else:
            found.append(_Update(bucket, mean, int(bucket.arrays["weight"][0]), length))
    if not found:
        return Step(change=None, limit=last_limit, usable=[], suspects=suspects)

    means = np.array([update.mean for update in found])
    weights = np.array([update.weight for update in found], np.float64)
    lengths = sorted(update.median_length for update in found)
    limit = LENGTH_SLACK * min(lengths[len(lengths) // 2], last_limit)
    if len(found) >= BUCKETS:
        shares = _shares_by_distance(means, weights)
        change = (weights * shares) @ means / (weights @ shares)
    else:
        shares = limit / np.maximum(np.linalg.norm(means, axis=1), limit)
        change = (weights * shares) @ means / weights.sum()
    usable = [update.bucket for update in found]
    suspects += [b for b, share in zip(usable, shares, strict=True) if share < SUSPECT_SHARE]
    return Step(change=change, limit=limit, usable=usable, suspects=suspects)


def _shares_by_distance(means: Floats, weights: Floats) -> Floats:
    """Return the share of its weight that each bucket keeps, by its distance from the median.

    A mean of more examples strays less, so a distance counts by the root of the weight. Claiming a
    large weight then gains a liar nothing. Beyond the radius the share falls as the square, so a
    gross lie moves the step less than a subtle one.
    """
    first, second, third = means
    centre = np.clip(third, np.minimum(first, second), np.maximum(first, second))
    distances = np.linalg.norm(means - centre, axis=1) * np.sqrt(weights)
    radius = max(RADIUS * np.median(distances), np.finfo(np.float32).tiny)
    return np.asarray((radius / np.maximum(distances, radius)) ** 2)
