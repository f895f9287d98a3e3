"""The arithmetic of a secure sum: its ring, its masks, and the seeds that they grow from."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from hushfleet.secagg.protocol import VectorLayout
from hushfleet.support.arrays import Arrays, Floats
from hushfleet.support.errors import Error, IntegrityError

SEED_BYTES = 16
TAGS = 3
# A float64 travels in fixed point, wide enough for sums of squares in any unit. It is cut into
# limbs, a word each, with room for the carries of MAX_ADDENDS vectors.
MAX_ADDENDS = 256
_LIMBS = 14
_LIMB_BITS = 23
_FRACTION_BITS = 128
_WORDS_OF_A_VALUE = {"int32": 1, "float64": _LIMBS}
# The size that a sum must stay below, for each type.
_LIMITS = {"int32": 2.0**31, "float64": 2.0**191}


class Unsummable(Error):
    """A value is not finite, or is so large that a sum of its like could overflow."""


class Vector:
    """An element of the sum's ring, which starts as zero.

    It has words modulo 2^32, which hold the arrays, and then tags modulo 2^64.
    """

    def __init__(self, layout: VectorLayout) -> None:
        self._layout = layout
        self.words = np.zeros(_word_count(layout), "<u4")
        self.tags = np.zeros(TAGS, "<u8")
        self._size = self.words.nbytes + self.tags.nbytes

    @classmethod
    def from_bytes(cls, layout: VectorLayout, data: bytes) -> Self:
        if 4 * _word_count(layout) > len(data):  # before a false layout can fill the memory
            raise IntegrityError("a vector does not fit its sum")
        vector = cls(layout)
        vector.add(data)
        return vector

    def add(self, data: bytes, sign: int = 1) -> None:
        if len(data) != self._size:
            raise IntegrityError("a vector does not fit its sum")
        operation = np.add if sign > 0 else np.subtract
        operation(self.words, np.frombuffer(data, "<u4", len(self.words)), out=self.words)
        operation(self.tags, np.frombuffer(data[self.words.nbytes :], "<u8"), out=self.tags)

    def add_stream(self, key: bytes, sign: int) -> None:
        self.add(stream(key, self._size), sign)

    def add_self_mask(self, seed: bytes, cohort: bytes, sign: int = 1) -> None:
        self.add_stream(derive(seed, b"self mask" + cohort), sign)

    def add_pair_mask(
        self, seed: bytes, peer_key: bytes, cohort: bytes, *, place: int, peer: int
    ) -> None:
        """Add the mask that two places share. The earlier one adds it, and the later subtracts."""
        key = pair_key(seed, peer_key, cohort, place=place, peer=peer)
        self.add_stream(key, 1 if place < peer else -1)

    def to_bytes(self) -> bytes:
        return self.words.tobytes() + self.tags.tobytes()

    def arrays(self) -> Arrays:
        """Decode the vector into its named arrays."""
        rest = self.words.view("<i4")
        arrays: Arrays = {}
        for name, kind, shape in self._layout:
            words, rest = np.split(rest, [math.prod(shape) * _WORDS_OF_A_VALUE[kind]])
            if kind == "int32":
                arrays[name] = words.astype(np.int64).reshape(shape)
            else:
                values = map(_from_limbs, words.reshape(-1, _LIMBS).tolist())
                arrays[name] = np.array([*values], np.float64).reshape(shape)
        return arrays


def encode(arrays: Arrays, devices: int) -> tuple[VectorLayout, bytes]:
    """Return the arrays as a vector, unless a sum over this many devices could overflow."""
    assert devices <= MAX_ADDENDS
    layout: VectorLayout = tuple(
        (name, "float64" if array.dtype.kind == "f" else "int32", array.shape)
        for name, array in arrays.items()
    )
    words = []
    for name, kind, _ in layout:
        values = arrays[name].astype(np.float64).ravel()
        if not (np.abs(values) < _LIMITS[kind] / devices).all():
            raise Unsummable(f"the {name} to be summed is not finite, or too large")
        words.append((values if kind == "int32" else _to_limbs(values)).astype("<i4").tobytes())
    return layout, b"".join(words) + bytes(8 * TAGS)


def _to_limbs(values: Floats) -> Floats:
    """Return [value, limb], lowest limb first. Each has its value's sign. This is exact."""
    fixed = np.rint(np.ldexp(values, _FRACTION_BITS))
    shifted = np.trunc(np.ldexp(fixed[:, None], -_LIMB_BITS * np.arange(_LIMBS)))
    return np.asarray(np.fmod(shifted, 2.0**_LIMB_BITS))


def _from_limbs(limbs: list[int]) -> float:
    fixed = sum(limb << _LIMB_BITS * index for index, limb in enumerate(limbs))
    return math.ldexp(fixed, -_FRACTION_BITS)


def _word_count(layout: VectorLayout) -> int:
    return sum(math.prod(shape) * _WORDS_OF_A_VALUE[kind] for _, kind, shape in layout)


def stream(key: bytes, size: int) -> bytes:
    """Expand a key into this many bytes. Each key has one stream, so the nonce can be fixed."""
    return Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(size))


def derive(secret: bytes, purpose: bytes) -> bytes:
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
    return derive(shared, purpose)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(derive(seed, b"x25519"))
