"""Buckets: parts of a fleet that are summed apart, so that the others outvote one with a liar.

Secure aggregation hides each device, so a lie can only be traced to its bucket. See Karimireddy, He
and Jaggi, "Byzantine-robust learning on heterogeneous datasets via bucketing" (ICLR 2022).

Each device has a fixed cell in a square. The buckets are its rows in one sum and its columns in the
next. With rows alone, a liar would take its row's honest data out of the whole job. With buckets
drawn afresh, a device could solve the sums for each other device's counts. A square's row and
column sums give no one cell.
"""

from collections import Counter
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


def place(names: Collection[str], before: Mapping[str, int]) -> dict[str, int]:
    """Return these devices' cells. Each keeps its own, and a new device takes the emptiest."""
    cells = {name: before[name] for name in names if name in before}
    occupants = Counter(cells.values())
    for name in sorted(set(names) - cells.keys()):
        cells[name] = min(range(BUCKETS**2), key=occupants.__getitem__)
        occupants[cells[name]] += 1
    return cells


def split(cells: Mapping[str, int], number: int, min_devices: int) -> list[list[str]]:
    """Return the buckets of the sum with this number: just one, if there are too few devices."""
    if len(cells) < BUCKETS * min_devices:
        return [sorted(cells)]
    members: list[list[str]] = [[] for _ in range(BUCKETS)]
    for name, cell in sorted(cells.items()):
        # Cells are numbered along diagonals, so that rows and columns both fill evenly.
        diagonal, row = divmod(cell, BUCKETS)
        members[(row + diagonal) % BUCKETS if number % 2 else row].append(name)
    while len(smallest := min(members, key=len)) < min_devices:
        smallest.append(max(members, key=len).pop())
    return members
