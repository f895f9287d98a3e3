"""Decrypting by FFT gives exactly what whole numbers do, at any width of fraction."""

import random

import numpy as np
import pytest

from hushfleet.ckks.client.reply_secret import ReplySecret
from hushfleet.ckks.ring.modulus_switching import WORD_BITS


def times(polynomial, secret):
    """Multiply modulo X^n + 1, with Python's integers."""
    total = np.zeros(len(secret), object)
    for power in np.flatnonzero(secret):
        moved = np.roll(polynomial, power) * int(secret[power])
        moved[:power] *= -1
        total += moved
    return total


@pytest.mark.parametrize("bits", [(31, 39), (20, 56), (50, 57), (30, 40, 48), (70, 90, 100)])
def test_it_matches_exact_arithmetic(bits):
    degree, draw = 512, random.Random(0)
    secret = np.array(draw.choices([-1, 0, 1], k=degree), np.int8)
    powers = np.add.outer([0, 1], np.arange(0, degree, 4))
    sizes = [powers.size // 2] + [degree] * (len(bits) - 1)
    parts = [
        np.array([draw.getrandbits(kept) for _ in range(size)], object)
        for size, kept in zip(sizes, bits, strict=True)
    ]
    finest, total = max(bits), 0
    for part, kept in reversed(list(zip(parts[1:], bits[1:], strict=True))):
        total = times(total + (part << finest - kept), secret)
    blocks, half = total[powers], powers.shape[1] // 2
    real = blocks[:, :half] + (parts[0] << finest - bits[0]).reshape(2, half)
    real[:, 1:] -= blocks[:, :half:-1]
    exact = ((real + 2 ** (finest - 1)) % 2**finest - 2 ** (finest - 1)) / 2**finest

    sent = [
        part.astype(np.uint64) if kept <= WORD_BITS else part
        for part, kept in zip(parts, bits, strict=True)
    ]
    found = ReplySecret(secret.tobytes()).decrypted(sent, bits, powers)
    np.testing.assert_array_equal(found, exact.astype(float))


def test_the_widest_limbs_are_exact_in_the_largest_ring():
    degree = 32768
    secret = np.random.default_rng(0).integers(-1, 2, degree).astype(np.int8)
    full = np.full(degree, 2**56 - 1, np.uint64)  # -1, whose limbs are as large as any can be
    found = ReplySecret(secret.tobytes()).decrypted(
        [np.zeros(degree // 2, np.uint64), full], (56, 56), np.arange(degree)[None]
    )
    product = secret.sum(dtype=int) - 2 * secret.cumsum(dtype=int)
    product[1:] -= product[:0:-1].copy()
    np.testing.assert_array_equal(found[0] * 2**56, product[: degree // 2])
