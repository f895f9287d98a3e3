"""Compressed sensing and lightweight temporal compression, along each sensor's own readings."""

import math
import warnings

import numpy as np
from scipy.fft import idct
from sklearn.linear_model import orthogonal_mp

from hushfleet.support.arrays import Floats

BLOCK = 256  # frames
VALUE_BYTES = 4

Coded = tuple[Floats, int]  # what comes back, and the bytes that were sent


def blocks(readings: Floats) -> list[Floats]:
    return np.array_split(readings, math.ceil(len(readings) / BLOCK))


def sense(readings: Floats, ratio: float) -> Coded:
    """Compressed sensing: send each block's mean, and random sums of its readings.

    Matching pursuit then finds the few cosines behind the sums.
    """
    rng = np.random.default_rng(0)
    again = []
    values = 0
    for block in blocks(readings):
        count = max(2, round(len(block) / ratio) - 1)
        mean = block.mean(0)
        sums = rng.normal(size=(count, len(block)))
        cosines = idct(np.eye(len(block)), axis=0, norm="ortho")
        # Slow signals need only low frequencies, and leaving out the rest makes recovery surer.
        cosines = cosines[:, 1 : count + 1]
        seen = sums @ cosines
        lengths = np.linalg.norm(seen, axis=0)
        with warnings.catch_warnings(action="ignore"):  # that an exact fit needed fewer cosines
            found = orthogonal_mp(
                seen / lengths, sums @ (block - mean), n_nonzero_coefs=max(1, count // 2)
            )
        again.append(mean + cosines / lengths @ found)
        values += (count + 1) * block.shape[1]
    return np.concatenate(again), VALUE_BYTES * values


def ltc(readings: Floats, bound: float) -> Coded:
    """Straight lines within the bound of every reading. A knot is a value and a byte of time."""
    again = []
    count = 0
    for block in blocks(readings):
        knots = [np.transpose(_knots(sensor, bound)) for sensor in block.T.tolist()]
        again.append(np.transpose([np.interp(range(len(block)), *each) for each in knots]))
        count += sum(each.shape[1] for each in knots)
    return np.concatenate(again), (VALUE_BYTES + 1) * count


def _knots(values: list[float], bound: float) -> list[tuple[int, float]]:
    """Narrow the fan of slopes from the last knot, and place a new knot when it closes."""
    knots = [(0, values[0])]
    low = -math.inf
    high = math.inf

    def slopes(time: int) -> tuple[float, float]:
        rise, run = values[time] - knots[-1][1], time - knots[-1][0]
        return (rise - bound) / run, (rise + bound) / run

    def close(time: int) -> None:
        knots.append((time, knots[-1][1] + (low + high) / 2 * (time - knots[-1][0])))

    for time in range(1, len(values)):
        least, most = slopes(time)
        if least > high or most < low:
            close(time - 1)
            low, high = slopes(time)
        else:
            low = max(low, least)
            high = min(high, most)
    if len(values) > 1:
        close(len(values) - 1)
    return knots
