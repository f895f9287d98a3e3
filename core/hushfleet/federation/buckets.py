"""Buckets: parts of a fleet that are summed apart, so that the others outvote one with a liar.

Secure aggregation hides each device, so a lie can only be traced to its bucket. See Karimireddy, He
and Jaggi, "Byzantine-robust learning on heterogeneous datasets via bucketing" (ICLR 2022).
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hushfleet.support.arrays import Arrays

# The fewest that outvote one. Each device downloads every bucket's sum, so there are no more.
BUCKETS = 3


@dataclass(frozen=True, eq=False)
class Bucket:
    """One bucket's sum, opened."""

    devices: tuple[str, ...]
    arrays: Arrays


def total(buckets: Sequence[Bucket]) -> Arrays:
    return {name: np.sum([b.arrays[name] for b in buckets], 0) for name in buckets[0].arrays}


def count_devices(buckets: Iterable[Bucket]) -> int:
    return sum(len(bucket.devices) for bucket in buckets)


def assign(names: Collection[str], before: Mapping[str, int], min_devices: int) -> dict[str, int]:
    """Return each of these devices' bucket, or nothing if they are too few to fill them all.

    A device stays where it was unless another bucket is short. Each sees every sum, and sums over
    ever different buckets would let it solve for the others' counts.
    """
    if len(names) < BUCKETS * min_devices:
        return {}
    members = [[name for name in sorted(names) if before.get(name) == b] for b in range(BUCKETS)]
    for name in sorted(set(names) - before.keys()):
        min(members, key=len).append(name)
    while len(smallest := min(members, key=len)) < min_devices:
        smallest.append(max(members, key=len).pop())
    return {name: bucket for bucket, each in enumerate(members) for name in each}
