"""The CGAN paper's "improved FHE" (sections 3.11 to 3.13), which rests on Euler's theorem.

    secret   n = p q
    public   S = n u,  e = R (n - m + 1)     with m = p + q, so that phi(n) divides e
    encrypt  C = M^(i j e + 1) mod S
    decrypt  M = C mod n

So C is M plus a multiple of n. That makes sums and products carry over, and gives n away.
"""

import functools
import math
import secrets
from dataclasses import dataclass

from Crypto.Util.number import getPrime

Words = list[list[int]]


@dataclass(frozen=True)
class EulerPublicKey:
    modulus: int  # S
    exponent: int  # e


def generate(prime_bits: int = 256) -> tuple[EulerPublicKey, int]:
    p, q, u = (getPrime(prime_bits) for _ in range(3))
    n, m = p * q, p + q
    return EulerPublicKey(n * u, (1 + secrets.randbelow(9)) * (n - m + 1)), n


def encrypt(words: Words, key: EulerPublicKey) -> Words:
    """One i and one j serve the whole message, as in equation 8."""
    i, j = (1 + secrets.randbits(32) for _ in range(2))
    power = functools.cache(lambda number: pow(number, i * j * key.exponent + 1, key.modulus))
    return [[*map(power, word)] for word in words]


def decrypt(words: Words, n: int) -> Words:
    """Residues are taken around zero, since half of the letters are negative."""
    return [[(number + n // 2) % n - n // 2 for number in word] for word in words]


def secret_from(key: EulerPublicKey) -> int:
    """The weakness, at any key size: 2^e - 1 is a multiple of n, and so is S."""
    return math.gcd(pow(2, key.exponent, key.modulus) - 1, key.modulus)
