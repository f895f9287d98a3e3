"""A job's vote and statistics from its buckets' sums, such that one liar cannot choose them.

A sum that no honest devices could have made is left out. So is a bucket that drags the fleet's
scaling far from the median bucket's. Otherwise the result is that of the plain total.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from hushfleet.data.schema import Scaling
from hushfleet.federation.buckets import BUCKETS, Bucket, total
from hushfleet.federation.dataset_statistics import MAX_DEVICE_WEIGHT
from hushfleet.support.arrays import Floats

# The fleet's deviation may differ from the median bucket's by this factor, and its mean by this
# many deviations.
DEVIATION_RATIO = 3
MEAN_SHIFT = 1.5
# The arrays that count a site's windows.
_COUNTS = "classes", "examples"


def sound_votes(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Return the buckets that cast no more votes than they have devices. One is then a minority."""
    return [
        bucket
        for bucket in buckets
        if (votes := bucket.arrays["votes"]).min() >= 0
        and votes.sum(1).max() <= len(bucket.devices)
    ]


def sound_statistics(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Return the buckets whose statistics are possible, without one that skews the scaling."""
    possible = [bucket for bucket in buckets if _is_possible(bucket)]
    if len(possible) < BUCKETS:
        return possible
    median = _median_scaling(possible)
    if _departure(possible, median) <= 1:
        return possible
    pairs = ([bucket for bucket in possible if bucket is not out] for out in possible)
    return min(pairs, key=lambda pair: _departure(pair, median))


def with_counts_capped(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Scale down the counts of a bucket whose devices claim far more than the median bucket's."""
    capped = [Bucket(bucket.devices, dict(bucket.arrays)) for bucket in buckets]
    for name in _COUNTS:
        each = [bucket.arrays[name].sum() / len(bucket.devices) for bucket in buckets]
        most = MAX_DEVICE_WEIGHT * sorted(each)[(len(each) - 1) // 2]
        for bucket, claimed in zip(capped, each, strict=True):
            if 0 < most < claimed:
                bucket.arrays[name] = bucket.arrays[name] * (most / claimed)
    return capped


def _is_possible(bucket: Bucket) -> bool:
    """Whether no count is negative, and no more devices are far or vote on the rate than it has."""
    arrays = bucket.arrays
    counted = all((arrays[name] >= 0).all() for name in (*_COUNTS, "far", "rates"))
    rate_votes, _ = arrays["rates"]
    return counted and max(arrays["far"].max(), rate_votes.round().sum()) <= len(bucket.devices)


def _median_scaling(buckets: Sequence[Bucket]) -> Floats:
    """Return the median of the buckets' [mean and deviation, column], or NaN where none varies."""
    each = np.array([_scaling([bucket]) for bucket in buckets])
    constant = each[:, 1:] == 1  # the deviation that `Scaling` gives a column with none
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # if all are NaN
        return np.asarray(np.nanmedian(np.where(constant, np.nan, each), axis=0))


def _departure(buckets: Sequence[Bucket], median: Floats) -> float:
    """Return how far these buckets' scaling is from the median's, where 1 is the most allowed."""
    mean, deviation = _scaling(buckets)
    shift = np.abs(mean - median[0]) / (MEAN_SHIFT * median[1])
    stretch = np.abs(np.log(deviation / median[1])) / np.log(DEVIATION_RATIO)
    return float(np.nan_to_num([shift, stretch]).max())


def _scaling(buckets: Sequence[Bucket]) -> Floats:
    return np.array(Scaling.from_moments(total(buckets)["moments"]).columns(regression=False))
