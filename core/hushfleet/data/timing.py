"""How regular a file's timestamps are."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.data.timestamps import NO_TIME
from hushfleet.support.arrays import Ints

GAP = 2.5  # in usual steps: one lost row or a late one is no gap


@dataclass(frozen=True)
class Timing:
    step_seconds: float  # the median
    gaps: int
    repeated: int
    backward: int

    @classmethod
    def of(cls, pieces: Iterable[Ints]) -> Self | None:
        """From the times of each piece of a file. None if they never advance."""
        last = np.empty(0, np.int64)
        tallies = [(last, last)]
        for times in pieces:
            known = np.concatenate([last, times[times != NO_TIME]])
            tallies.append(np.unique(np.diff(known), return_counts=True))
            last = known[-1:]
        steps, counts = map(np.concatenate, zip(*tallies, strict=True))
        forward = steps > 0
        if not forward.any():
            return None
        usual = float(
            np.quantile(steps[forward], 0.5, weights=counts[forward], method="inverted_cdf")
        )
        return cls(
            step_seconds=usual / 1e6,
            gaps=int(counts[steps > GAP * usual].sum()),
            repeated=int(counts[steps == 0].sum()),
            backward=int(counts[steps < 0].sum()),
        )

    def __str__(self) -> str:
        return (
            f"one every {self.step_seconds:.6g} s, with {self.gaps:,} gaps, "
            f"{self.repeated:,} repeated times and {self.backward:,} steps back"
        )
