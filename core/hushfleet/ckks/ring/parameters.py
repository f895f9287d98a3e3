"""CKKS parameters that are known to be secure: an insecure set cannot be constructed or loaded."""

import functools
import math
from collections.abc import Collection

from tenseal import sealapi as seal

from hushfleet.support.errors import InputError
from hushfleet.support.formats import Versioned

# The largest total modulus in bits, by security level and ring degree, for a ternary secret
# (Security Guidelines for Implementing Homomorphic Encryption, ePrint 2024/463, table 5.2).
MAX_MODULUS_BITS = {
    128: {4096: 106, 8192: 214, 16384: 430, 32768: 868},
    192: {4096: 73, 8192: 147, 16384: 297, 32768: 597},
    256: {4096: 56, 8192: 114, 16384: 230, 32768: 462},
}
MIN_PRIME_BITS, MAX_PRIME_BITS = 20, 60
# Evaluation is several times as fast under primes this small, so the compiler chooses no others.
FAST_PRIME_BITS = 50


class Parameters(Versioned, frozen=True):
    degree: int
    primes: tuple[int, ...]  # rescaling drops them from the end
    special: int | None  # the extra prime of the evaluation keys, if there are any
    security: int

    def __post_init__(self) -> None:
        limit = MAX_MODULUS_BITS.get(self.security, {}).get(self.degree)
        if limit is None:
            raise InputError(f"no {self.security}-bit parameters have degree {self.degree}")
        if self.modulus_bits > limit:
            raise InputError(
                f"a modulus of {self.modulus_bits} bits at degree {self.degree} is weaker than "
                f"{self.security}-bit security, which allows {limit}"
            )
        if not self.primes or len(set(self.key_primes)) < len(self.key_primes):
            raise InputError("the CKKS primes must be distinct, and at least one")
        for q in self.key_primes:
            sized = q > 0 and MIN_PRIME_BITS <= q.bit_length() <= MAX_PRIME_BITS
            if not (sized and q % (2 * self.degree) == 1 and _is_prime(q)):
                raise InputError(f"{q} cannot be a CKKS prime at degree {self.degree}")

    @property
    def key_primes(self) -> tuple[int, ...]:
        return self.primes if self.special is None else (*self.primes, self.special)

    @property
    def modulus_bits(self) -> int:
        return math.prod(self.key_primes).bit_length()

    @property
    def reply_key_primes(self) -> tuple[int, ...]:
        """The primes of the key that switches a reply to the ring of half the degree."""
        return self.primes[0], *self.key_primes[len(self.primes) :]

    @property
    def has_secure_half_ring(self) -> bool:
        limit = MAX_MODULUS_BITS[self.security].get(self.degree // 2, 0)
        return bool(self.special) and math.prod(self.reply_key_primes).bit_length() <= limit

    @property
    def slots(self) -> int:
        return self.degree // 2


def next_prime(degree: int, bits: int, taken: Collection[int]) -> int:
    """The largest unused prime of this many bits, or of more where those have run out."""
    for rank in range(1, len(taken) + 2):
        prime = _ranked_prime(degree, bits, rank)
        if prime is None:
            break
        if prime not in taken:
            return prime
    return next_prime(degree, bits + 1, taken)


@functools.cache
def _ranked_prime(degree: int, bits: int, rank: int) -> int | None:
    above = 2**bits + 1 if rank == 1 else _ranked_prime(degree, bits, rank - 1) or 0
    candidates = range(above - 2 * degree, 2 ** (bits - 1), -2 * degree)
    return next((q for q in candidates if _is_prime(q)), None)


@functools.lru_cache(maxsize=4096)
def _is_prime(n: int) -> bool:
    # Fermat's test turns most candidates away, in a tenth of the time that SEAL takes.
    return pow(2, n - 1, n) == 1 and bool(seal.Modulus(n).is_prime())
