"""The standard deviation that each CKKS operation adds to a slot, before dividing by the scale."""

import math

SIGMA = 3.24  # of SEAL's centred binomial errors
# The secret's value at a slot is about normal, and the largest over all slots is this many times
# the typical one. Noise that is multiplied by it is worst at that slot.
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
    peak = 1.25 + (PEAK - 1.25) * math.sqrt(2 * slots / degree)
    return math.sqrt((peak**2 * 2 / 3 * degree) ** part * slots / 12)


def key_switch(degree: int, prime_bits: int, special_bits: int) -> float:
    """The noise of a rotation or a relinearization.

    SEAL's digits are not centred. Their mean, q / 2, piles up as q N / pi in the first slot.
    """
    digits = 2.0 ** (prime_bits - special_bits) * degree / math.pi * fresh(degree)
    return math.hypot(digits, rounding(degree, 1, degree // 2))
