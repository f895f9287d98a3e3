"""A device's change to the weights, as integers that cannot overflow a sum."""

import secrets

import numpy as np

from hushfleet.federation.dataset_statistics import MAX_DEVICE_WEIGHT
from hushfleet.support.arrays import Arrays, Floats, Ints

# A device votes on its update's length: one of these shares of the longest that the job allows.
_LENGTHS = 2.0 ** (np.arange(-23, 1) / 2)
# A vote is a random number, in a random one of its length's slots. So a liar can add votes of its
# own to the sum, but cannot take away another's.
_SLOTS = 64
# A device with under half of the average weight may take far shorter steps than those that carry
# the job. So it votes for the longest length, and does not hold them back.
_LEAST_VOTING_WEIGHT = 0.5 / MAX_DEVICE_WEIGHT


def quantise(change: Floats, weight: float, max_norm: float, devices: int) -> Arrays:
    """Return a change times its weight, which is at most 1, as integers to be summed.

    The change is clipped by norm, which keeps its direction and bounds every value.
    """
    change = np.nan_to_num(change.astype(np.float64), nan=0, posinf=0, neginf=0)
    norm = np.linalg.norm(change)
    unit = round(weight * _full_weight(devices))
    scaled: Ints = np.rint(change * (unit / max(float(norm), max_norm))).astype(np.int64)
    vote = np.zeros((len(_LENGTHS), _SLOTS), np.int64)
    length = np.searchsorted(
        _LENGTHS[:-1], norm / max_norm if weight >= _LEAST_VOTING_WEIGHT else 1
    )
    vote[length, secrets.randbelow(_SLOTS)] = 1 + secrets.randbelow(_full_weight(devices))
    return {"update": scaled, "weight": np.array([unit]), "length": vote}


def mean_change(total: Arrays, max_norm: float) -> Floats | None:
    """Return the weighted mean of summed updates.

    Return None if nothing had weight, or if the mean is longer than clipped updates could make it.
    """
    weight = int(total["weight"][0])
    if weight <= 0:
        return None
    change: Floats = total["update"] * (max_norm / weight)
    return change if np.linalg.norm(change) <= 1.01 * max_norm else None


def median_length(total: Arrays, voters: int, max_norm: float) -> float | None:
    """Return the median length of the summed updates, rounded up. None if votes were forged."""
    lengths, _ = np.nonzero(total["length"])
    if not 1 <= len(lengths) <= voters:
        return None
    return float(max_norm * _LENGTHS[lengths[min(voters // 2, len(lengths) - 1)]])


def _full_weight(devices: int) -> int:
    return int(2**31 // devices - 1)
