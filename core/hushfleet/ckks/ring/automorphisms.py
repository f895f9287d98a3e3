"""The ring's automorphisms X -> X^element, on polynomials in NTT form.

Entry i of SEAL's NTT is the polynomial's value at the root with exponent 2 reverse(i) + 1, where
`reverse` reverses the bits. An automorphism multiplies those exponents, so it only moves entries.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hushfleet.support.arrays import Words


def rotation(degree: int, step: int) -> int:
    """Return the element that rotates the slots left by `step`."""
    return pow(3, step, 2 * degree)


def conjugation(degree: int) -> int:
    """Return the element that takes each slot to its complex conjugate."""
    return 2 * degree - 1


def slot_roots(degree: int) -> NDArray[np.int64]:
    """For each slot, the k such that it holds the polynomial's value at exp(i pi k / degree)."""
    powers = np.ones(1, np.int64)
    while len(powers) < degree // 2:
        powers = np.concatenate([powers, powers * rotation(degree, len(powers)) % (2 * degree)])
    return powers


@functools.lru_cache(maxsize=256)
def permutation(degree: int, element: int) -> NDArray[np.uint32]:
    """Return, for each entry of a polynomial's image, the entry of the polynomial that it takes."""
    reverse = np.zeros(1, np.int64)
    while len(reverse) < degree:
        reverse = np.concatenate([2 * reverse, 2 * reverse + 1])
    exponents = (2 * reverse + 1) * element % (2 * degree)
    return reverse[exponents // 2].astype(np.uint32)


def subring_steps(slots: int, period: int) -> list[int]:
    """Return the rotations that generate all those by a multiple of `period`."""
    return [period << k for k in range((slots // period).bit_length() - 1)]


def to_subring(residues: Words, primes: Sequence[int], period: int) -> Words:
    """[prime, degree] -> [prime, period]: the distinct entries of the mean of its images.

    The images are those under conjugation and every rotation by a multiple of `period`. Their mean
    lies in the subring of polynomials whose slots are real, and repeat with that period.
    Conjugation reverses the entries, and those rotations move them within runs of equal length.
    """
    moduli = np.array(primes, np.uint64)[:, None]

    def mean(left: Words, right: Words) -> Words:
        total = left + right
        half = (total + (total & 1) * moduli) >> 1
        return np.asarray(np.minimum(half, half - moduli))

    middle = residues.shape[1] // 2
    entries = mean(residues[:, :middle], residues[:, : middle - 1 : -1])
    while entries.shape[1] > period:
        entries = mean(entries[:, ::2], entries[:, 1::2])
    return entries


def from_subring(entries: Words, degree: int) -> Words:
    """[prime, period] -> [prime, degree]: the whole polynomial, from its distinct entries."""
    half = entries.repeat(degree // 2 // entries.shape[1], axis=1)
    return np.hstack([half, half[:, ::-1]])
