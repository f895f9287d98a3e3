"""How regular a file's timestamps are."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.arrays import Ints
from hushfleet.data.clock import NO_TIME

GAP = 2.5  # in usual steps: one lost row or a late one is no gap


@dataclass(frozen=True)
class Timing:
    step_seconds: float  # the median
    gaps: int
    repeated: int
    backward: int

    @classmethod
    def of(cls, times: Ints | None) -> Self | None:
        steps = np.empty(0) if times is None else np.diff(times[times != NO_TIME])
        if not (steps > 0).any():
            return None
        usual = float(np.median(steps[steps > 0]))
        counts = (int(found.sum()) for found in (steps > GAP * usual, steps == 0, steps < 0))
        return cls(usual / 1e6, *counts)

    def __str__(self) -> str:
        return (
            f"one every {self.step_seconds:.6g} s, with {self.gaps:,} gaps, "
            f"{self.repeated:,} repeated times and {self.backward:,} steps back"
        )
