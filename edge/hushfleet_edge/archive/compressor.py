"""Compression, in a child process that lives for one batch.

So the agent never holds numba, and how long a signal takes to compress delays none of its work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hushfleet.codecs.segments import Segment
from hushfleet.support.arrays import Floats, Ints
from hushfleet_edge.supervisor import step_back

# Compiled code takes 100 MB more. It is for replays, since a sensor brings fewer values at a time.
_JIT_VALUES = 200_000


@dataclass(frozen=True)
class Stretch:
    values: Floats
    times: Ints
    bounds: dict[str, float]  # by channel, in the order of the values
    seconds: float  # that the sensor took to make it, or 0 if that is not known


def compress(stretches: Sequence[Stretch]) -> list[bytes]:
    step_back()
    jit = sum(stretch.values.size for stretch in stretches) > _JIT_VALUES
    return [
        Segment.of(s.values, s.times, [*s.bounds], [*s.bounds.values()], jit=jit).to_bytes()
        for s in stretches
    ]
