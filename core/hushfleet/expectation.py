"""The scores that a device expects of the cloud, as a sketch by which a reader checks a reply.

The device rounds each score to a grid, and seals the last four bits of its place there, with a
digest of all the places. A reader moves each decrypted score to the nearest place with those bits.
That undoes the noise of CKKS, so the digest matches. If the cloud has moved any score further, or
sent another record's reply, it does not.

So a reader prints the very values that the device vouched for, and never a raw decryption, from
which whoever saw it could work toward the key.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.ckks.plan import Plan
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import IntegrityError

_DIGEST_BYTES = 16
_RESIDUES = 16
_STEPS_IN_ERROR = 2  # so noise of up to 3.75 times the plan's error is undone


@dataclass(frozen=True)
class Expectation:
    data: bytes  # the digest, and then the residues, two to a byte

    @classmethod
    def of(cls, scores: Floats, plan: Plan) -> Self:
        """Sketch [window, score], as the cloud stage gives it in plaintext."""
        places = np.rint(scores.ravel() / _step(plan)).astype(np.int64)
        residues = np.append(places, [0] * (len(places) % 2)).astype(np.int64) % _RESIDUES
        packed = (residues[::2] * _RESIDUES + residues[1::2]).astype(np.uint8)
        return cls(_digest(places) + packed.tobytes())

    @staticmethod
    def size(scores: int) -> int:
        """Return the bytes of a sketch of this many scores."""
        return _DIGEST_BYTES + (scores + 1) // 2

    def checked(self, decrypted: Floats, plan: Plan) -> Floats:
        """Return the expected scores if these are them with noise, or raise."""
        if len(self.data) == self.size(decrypted.size):
            packed = np.frombuffer(self.data, np.uint8, offset=_DIGEST_BYTES)
            residues = np.column_stack(np.divmod(packed, _RESIDUES)).ravel()[: decrypted.size]
            turns = np.rint((decrypted.ravel() / _step(plan) - residues) / _RESIDUES)
            places = turns.astype(np.int64) * _RESIDUES + residues
            if _digest(places) == self.data[:_DIGEST_BYTES]:
                return np.reshape(places * _step(plan), decrypted.shape)
        raise IntegrityError("the reply is not the answer that its device expected")


def _step(plan: Plan) -> float:
    return plan.max_error / _STEPS_IN_ERROR


def _digest(places: Ints) -> bytes:
    return hashlib.sha256(places.astype("<i8").tobytes()).digest()[:_DIGEST_BYTES]
