"""The standard deviation that each CKKS operation adds to a slot, before dividing by the scale."""

import math

SIGMA = 3.24  # of SEAL's centred binomial errors
# The secret's value at a slot is about normal, and the largest over all slots is this many times
# the typical one. Noise that is multiplied by it is worst at that slot.
# The same goes for a key's errors.
PEAK = 3.0


def fresh(degree: int) -> float:
    """The noise of encoding and encrypting a vector."""
    return math.sqrt((SIGMA**2 + 1 / 12) * degree / 2)


def encoding(period_slots: int) -> float:
    """The noise of encoding a vector that repeats after this many slots.

    A vector that repeats has only two coefficients to round for each slot of its period.
    """
    return math.sqrt(period_slots / 12)


def rounding(degree: int, part: int, slots: int) -> float:
    """The noise of rounding the coefficients of one part, which is multiplied by secret^part.

    A reply with fewer slots than the ring holds means of many, which evens out the peaks.
    """
    return math.sqrt((_peak(degree / 2 / slots) ** 2 * 2 / 3 * degree) ** part * slots / 12)


def folding(blocks: int) -> float:
    """The factor by which adding up blocks of slots multiplies the noise of rounding them."""
    return math.sqrt(blocks) * _peak(blocks) / PEAK


def _peak(blocks: float) -> float:
    return 1.25 + (PEAK - 1.25) / math.sqrt(blocks)


def key_switch(degree: int, prime_bits: int, special_bits: int) -> float:
    """The noise of a rotation or a relinearization.

    Each digit is uniform about zero and multiplies a key's error, and the sum is then rounded.
    """
    digits = 2.0 ** (prime_bits - special_bits) * math.sqrt(degree / 12) * fresh(degree)
    return math.hypot(PEAK * digits, rounding(degree, 1, degree // 2))
