"""The arithmetic of a secure sum: its rings, its masks, and the seeds that they grow from."""

import math
from collections.abc import Mapping

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from hushfleet.secagg.protocol import VectorLayout
from hushfleet.support.arrays import Arrays
from hushfleet.support.errors import Error, IntegrityError

SEED_BYTES = 16
# A float64 travels in fixed point, wide enough for sums of squares in any unit.
_WIDE_BYTES = 40
_FRACTION_BITS = 128
# The size that a sum must stay below, in each ring.
_LIMITS = {"int32": 2.0**31, "float64": 2.0 ** (8 * _WIDE_BYTES - _FRACTION_BITS - 1)}


class Unsummable(Error):
    """A value is not finite, or is so large that a sum of its like could overflow."""


class Vector:
    """An element of the sum's ring, which starts as zero.

    The int32 arrays are words modulo 2^32. The float64 arrays are the digits of one long integer.
    """

    def __init__(self, layout: VectorLayout) -> None:
        def values_in(wanted: str) -> int:
            return sum(math.prod(shape) for _, ring, shape in layout if ring == wanted)

        self._layout = layout
        self._words = np.zeros(values_in("int32"), "<u4")
        self._wide = 0
        self._wide_bytes = values_in("float64") * _WIDE_BYTES
        self._size = self._words.nbytes + self._wide_bytes

    def add(self, data: bytes, sign: int = 1) -> None:
        if len(data) != self._size:
            raise IntegrityError("a vector does not fit its sum")
        words = np.frombuffer(data, "<u4", len(self._words))
        (np.add if sign > 0 else np.subtract)(self._words, words, out=self._words)
        self._wide += sign * int.from_bytes(data[words.nbytes :], "little")

    def add_self_mask(self, seed: bytes, cohort: bytes, sign: int = 1) -> None:
        self.add(self._stream(_derive(seed, b"self mask" + cohort)), sign)

    def add_pair_mask(
        self, seed: bytes, peer_key: bytes, cohort: bytes, *, place: int, peer: int
    ) -> None:
        """Add the mask that two places share. The earlier one adds it, and the later subtracts."""
        key = pair_key(seed, peer_key, cohort, place=place, peer=peer)
        self.add(self._stream(key), 1 if place < peer else -1)

    def to_bytes(self) -> bytes:
        wide = self._wide % (1 << 8 * self._wide_bytes)
        return self._words.tobytes() + wide.to_bytes(self._wide_bytes, "little")

    def arrays(self) -> Arrays:
        """Decode the vector into its named arrays."""
        data = self.to_bytes()
        digits = []
        borrow = 0  # a negative digit has taken one from the next
        for start in range(self._words.nbytes, self._size, _WIDE_BYTES):
            digit = int.from_bytes(data[start : start + _WIDE_BYTES], "little", signed=True)
            digits.append((digit + borrow) / 2**_FRACTION_BITS)
            borrow = digit < 0
        rest = {"int32": self._words.view("<i4"), "float64": np.array(digits)}
        arrays = {}
        for name, ring, shape in self._layout:
            values, rest[ring] = np.split(rest[ring], [math.prod(shape)])
            arrays[name] = values.reshape(shape)
        return arrays

    def _stream(self, key: bytes) -> bytes:
        """Expand a key into a mask. No key is used twice, so the nonce can be fixed."""
        cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None)
        return cipher.encryptor().update(bytes(self._size))


def encode(arrays: Arrays, devices: int) -> tuple[VectorLayout, bytes]:
    """Return the arrays as a vector, unless a sum over this many devices could overflow."""
    layout: VectorLayout = tuple(
        (name, "float64" if array.dtype.kind == "f" else "int32", array.shape)
        for name, array in arrays.items()
    )
    words = []
    digits: list[float] = []
    for name, ring, _ in layout:
        values = arrays[name].astype(np.float64).ravel()
        if not (np.abs(values) < _LIMITS[ring] / devices).all():
            raise Unsummable(f"the {name} to be summed is not finite, or too large")
        if ring == "int32":
            words.append(values.astype("<i4").tobytes())
        else:
            digits += values.tolist()
    wide = 0
    for digit in reversed(digits):
        wide = (wide << 8 * _WIDE_BYTES) + round(digit * 2**_FRACTION_BITS)
    return layout, b"".join(words) + wide.to_bytes(len(digits) * _WIDE_BYTES, "little", signed=True)


def _derive(secret: bytes, purpose: bytes) -> bytes:
    """Return a key that is independent of those for any other purpose."""
    return HKDF(hashes.SHA256(), 32, None, b"hushfleet secure sum v1 " + purpose).derive(secret)


def public_key(seed: bytes) -> bytes:
    """Return the public half of the X25519 key that grows from a seed."""
    return _private_key(seed).public_key().public_bytes_raw()


def share_key(seed: bytes, peer_key: bytes, cohort: bytes, *, dealer: int, recipient: int) -> bytes:
    """Return the key that seals one dealer's shares for one recipient.

    A member can advertise a peer's public key as its own, so the agreed secret does not say whose
    it is. Naming both parties keeps one dealer's shares from passing for another's. Bonawitz et al.
    put both names inside the ciphertext for the same reason.
    """
    return _agree(seed, peer_key, b"shares from %d to %d " % (dealer, recipient) + cohort)


def pair_key(seed: bytes, peer_key: bytes, cohort: bytes, *, place: int, peer: int) -> bytes:
    """Return the key of the mask that two places share, which is the same from either side.

    It names both places. Otherwise two peers that advertise one public key would give a device the
    same mask twice, and with opposite signs the two would cancel.
    """
    first, second = sorted((place, peer))
    return _agree(seed, peer_key, b"pair mask of %d and %d " % (first, second) + cohort)


def split(seed: bytes, needed: int, cohort: int) -> list[bytes]:
    """Return a Shamir share of the seed for each place. Any `needed` of them rebuild it."""
    return [share for _, share in Shamir.split(needed, cohort, seed, False)]


def combine(shares: Mapping[int, bytes], needed: int) -> bytes:
    """Rebuild a seed from its shares, which are given by place."""
    return Shamir.combine([(place + 1, share) for place, share in shares.items()][:needed], False)


def _agree(seed: bytes, peer_key: bytes, purpose: bytes) -> bytes:
    try:
        shared = _private_key(seed).exchange(X25519PublicKey.from_public_bytes(peer_key))
    except ValueError:
        raise IntegrityError("a peer's key is not valid") from None
    return _derive(shared, purpose)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derive(seed, b"x25519"))
