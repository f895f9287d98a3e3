"""Milliseconds for each operation on one core."""

import math
from typing import Annotated

import msgspec

from hushfleet.ckks.ring.parameters import MAX_MODULUS_BITS
from hushfleet.support.formats import Versioned

# What a byte is worth in computing time: a request or reply crosses a network, and keys do so once.
MS_PER_BYTE = 1 / 40_000
MS_PER_KEY_BYTE = 1 / 4_000_000


class Line(Versioned, frozen=True):
    fixed_ms: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    each_ms: Annotated[float, msgspec.Meta(ge=1e-12, le=1e6)]

    def __call__(self, units: float) -> float:
        return self.fixed_ms + self.each_ms * units


class Costs(Versioned, frozen=True):
    """One machine at one ring degree. The comments name each line's units."""

    encrypt: Line  # primes
    unpack: Line  # primes
    key_switch: Line  # `transforms`
    plain_product: Line  # primes times parts, with the sum that follows
    product: Line  # primes
    rescale: Line  # primes
    reply: Line  # primes, for one part
    long_reply: Line  # the same, where its fractions do not fit a machine word
    # One pass of a matrix layer, over one prime of one part:
    matrix_read: Line  # inputs
    matrix_product: Line  # weights
    matrix_reduce: Line  # outputs


def transforms(level: int) -> int:
    """The NTTs in a key switch: each digit under every prime, and then two parts rescaled."""
    return (level + 1) * (level + 2)


def _nominal(degree: int) -> Costs:
    size = degree / 8192
    transform = 0.055 * size * math.log2(degree) / 13
    return Costs(
        encrypt=Line(0, 0.5 * size),
        unpack=Line(0, 0.02 + 0.025 * size),
        key_switch=Line(0, 1.38 * transform),
        plain_product=Line(0, 0.025 * size),
        product=Line(0, 0.06 * size),
        rescale=Line(0, 2.4 * transform),
        reply=Line(0, 1.5 * transform),
        long_reply=Line(1.2 * size, 0.42 * size),
        matrix_read=Line(0, 0.006 + 0.004 * size),
        matrix_product=Line(0, 0.0004 * size),
        matrix_reduce=Line(0, 0.002 + 0.016 * size),
    )


# A typical server, by degree. `compile` needs only the proportions, and the tuner measures its own.
NOMINAL = {degree: _nominal(degree) for degree in MAX_MODULUS_BITS[128]}
