"""The CCE paper's matrix cipher (equations 5 to 25), and why a linear map hides nothing.

U is an integer matrix of side L = m + 2k with determinant 1. Its columns are H1, H2 and H3, and the
rows of its inverse are G1, G2 and G3.

    encrypt  E = D G1 + R (G2 + G3)          for a fresh random R
    check    P = E H2 equals Q = E H3
    decrypt  D = E H1
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet.support.errors import IntegrityError

_LARGEST_ENTRY = 99  # the paper's keys have two digits
_LARGEST_R = 100
_TOLERANCE = 1e-10  # of E's size. D is in floating point, so P and Q agree only to its rounding.


@dataclass(frozen=True)
class MatrixKey:
    g: Floats  # [L, L], in whole numbers
    h: Floats  # its inverse
    m: int

    @classmethod
    def generate(cls, m: int, k: int = 2) -> Self:
        """Add or subtract random columns of the identity, and undo each step in the inverse."""
        rng = np.random.default_rng()
        side = m + 2 * k
        g, h = np.eye(side), np.eye(side)
        for _ in range(8 * side):
            i, j = rng.choice(side, 2, replace=False)
            sign = rng.choice([-1, 1])
            column, row = h[:, j] + sign * h[:, i], g[i] - sign * g[j]
            if max(abs(column).max(), abs(row).max()) <= _LARGEST_ENTRY:
                h[:, j], g[i] = column, row
        return cls(g, h, m)

    def encrypt(self, latents: Floats) -> Floats:
        """[frame, m] -> [frame, L]"""
        shape = len(latents), (len(self.g) - self.m) // 2
        r = np.random.default_rng().integers(-_LARGEST_R, _LARGEST_R, shape, endpoint=True)
        return np.hstack([latents, r, r]) @ self.g

    def decrypt(self, ciphertexts: Floats) -> Floats:
        latents, signatures = np.hsplit(ciphertexts @ self.h, [self.m])
        p, q = np.hsplit(signatures, 2)
        if not abs(p - q).max() <= _TOLERANCE * abs(ciphertexts).max():
            raise IntegrityError("P differs from Q, so the ciphertext has been altered")
        return latents


def decrypter_from(plaintexts: Floats, ciphertexts: Floats) -> Floats:
    """The weakness: m + k known pairs fix a matrix that opens every other ciphertext.

    The plaintexts may be latents or, under a linear decoder, the readings themselves.
    """
    return np.linalg.lstsq(ciphertexts, plaintexts, rcond=1e-13)[0]
