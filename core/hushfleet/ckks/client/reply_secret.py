"""Decrypting a reply, whose coefficients are fractions of the modulus: see `modulus_switching`.

A ciphertext (c0, c1, c2) decrypts to c0 + c1 s + c2 s^2 modulo 1, so no prime is needed. The secret
is small, and so a floating-point FFT multiplies by it exactly, some bits of a fraction at a time.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushfleet.ckks.ring.modulus_switching import WORD_BITS, Fractions
from hushfleet.support.arrays import Floats, Ints

# A limb's bits and those of the secret's length add up to this. Their product then has a rounding
# error of about 2^-7, as a double has 53 bits, and it would take 1/2 to change a coefficient.
_EXACT_BITS = 45


class ReplySecret:
    """A secret of n coefficients, each -1, 0 or 1, in the ring of polynomials modulo X^n + 1."""

    def __init__(self, coefficients: bytes) -> None:
        secret = np.frombuffer(coefficients, np.int8)
        self.degree = len(secret)
        self._twist = np.exp(1j * np.pi * np.arange(self.degree // 2) / self.degree)
        self._untwist = self._twist.conj()
        spectrum = self._spectrum(secret)
        self._powers = [(power, _limb_bits(power)) for power in (spectrum, spectrum**2)]

    def decrypted(self, parts: Sequence[Fractions], bits: Sequence[int], powers: Ints) -> Floats:
        """Return [block, n / 2] in [-1/2, 1/2), given the power of X at each [block, n].

        They are differences of coefficients, as in `modulus_switching.real_half`, and the first
        part holds only those.
        """
        finest = max(bits)
        dtype = np.uint64 if finest <= WORD_BITS else object  # either adds modulo 2^finest
        first, *others = parts
        total = np.zeros(self.degree, dtype)
        for part, kept, (spectrum, width) in zip(others, bits[1:], self._powers, strict=False):
            for low in range(0, kept, width):
                limb = (part >> low & (1 << width) - 1).astype(np.int64)
                total += self._product(limb, spectrum).astype(dtype) << low + finest - kept

        half = powers.shape[1] // 2
        blocks = total[powers]
        real = blocks[:, :half] + (first.astype(dtype) << finest - bits[0]).reshape(-1, half)
        real[:, 1:] -= blocks[:, :half:-1]
        middle = 1 << finest - 1
        shifted = real + middle & 2 * middle - 1
        signed = shifted.view(np.int64) - middle if finest <= WORD_BITS else shifted - middle
        return np.asarray(signed / (2 * middle), np.float64)

    def _spectrum(self, polynomial: NDArray[Any]) -> NDArray[np.complex128]:
        """Return a real polynomial's values at half of the roots. The rest are their conjugates."""
        folded = np.empty(self.degree // 2, np.complex128)
        folded.real, folded.imag = polynomial.reshape(2, -1)  # X^(n/2) is i at these roots
        return np.fft.fft(folded * self._twist)

    def _product(self, polynomial: Ints, spectrum: NDArray[np.complex128]) -> Ints:
        folded = np.fft.ifft(self._spectrum(polynomial) * spectrum) * self._untwist
        return np.asarray(np.rint(np.concatenate([folded.real, folded.imag])), np.int64)


def _limb_bits(spectrum: NDArray[np.complex128]) -> int:
    """Return how many bits of a fraction can be multiplied at once by this polynomial."""
    length = math.sqrt(np.mean(np.abs(spectrum) ** 2))  # by Parseval's theorem
    return _EXACT_BITS - math.ceil(math.log2(max(length, 1)))
