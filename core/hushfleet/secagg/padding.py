"""Hiding a sum from the server that computes it, and keeping the server from changing it.

Devices share a key that the server lacks. Beneath its masks, each adds a tag and a pad. The server
removes the masks, and is left with a padded sum. Whoever has the key removes the pads, and checks
that the tags add up to the tag of the sum.

Both are derived from the key and from a context: the task, the layout, the cohort's digest and its
members' names. The cohort's digest covers each device's fresh keys, and a device sends one vector
to a cohort. So no pad is used twice, even if the server starts one round many times.

The pad at place i is F(i) - F(i + 1), for a stream F. The pads are independent, and those of
neighbours cancel, so removing them costs two streams for each run of survivors.

A tag is the inner product, modulo 2^64, of the vector's signed 32-bit words with secret 64-bit
words. Modulo 2^32, adding 2^31 to a word would go unnoticed half of the time. Here any change to a
word is a multiple of at most 2^31, which leaves 33 bits of each tag to be guessed (as in SPDZ2k:
Cramer et al., CRYPTO 2018). There are three tags. Honest sums never wrap, so their tags add up.

The key is shared, so none of this binds a device, or a server that has a device's key.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from hushfleet.secagg import masking, protocol
from hushfleet.secagg.masking import Vector
from hushfleet.secagg.protocol import PaddedSum, VectorLayout
from hushfleet.support.arrays import Arrays, Words
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest


@dataclass(frozen=True, repr=False)
class Padding:
    """The pads and tags of one cohort's sum."""

    _key: bytes

    @classmethod
    def of(
        cls, key: bytes, *, task: bytes, layout: VectorLayout, cohort: bytes, names: Sequence[str]
    ) -> Self:
        context = digest(task, cohort, msgspec.msgpack.encode((layout, names)))
        return cls(masking.derive(key, b"padding " + context))

    def seal(self, vector: Vector, place: int) -> None:
        """Tag one device's vector, and add the pad of its place."""
        vector.tags[:] = self._tags_of(vector)
        self._add_pads(vector, {place}, sign=1)

    def unseal(self, vector: Vector, places: set[int]) -> None:
        """Remove these places' pads from their sum, and raise unless its tags are right."""
        self._add_pads(vector, places, sign=-1)
        if (vector.tags ^ self._tags_of(vector)).any():
            raise IntegrityError("a sum is not the one that its devices made")

    def _add_pads(self, vector: Vector, places: set[int], sign: int) -> None:
        following = {place + 1 for place in places}
        for index in places ^ following:
            key = masking.derive(self._key, b"pad %d" % index)
            vector.add_stream(key, sign if index in places else -sign)

    def _tags_of(self, vector: Vector) -> Words:
        words = vector.words.view("<i4").astype("<i8").view("<u8")
        tags = np.empty(masking.TAGS, "<u8")
        for index in range(masking.TAGS):
            secret = masking.stream(masking.derive(self._key, b"tag %d" % index), words.nbytes)
            tags[index] = np.frombuffer(secret, "<u8") @ words
        return tags


def open_sum(padded: PaddedSum, key: bytes, *, task: bytes, min_cohort: int) -> Arrays:
    """Return a sum's arrays, if enough devices made exactly this sum for this task."""
    places = set(padded.survivors)
    needed = protocol.threshold(len(padded.names), min_cohort)
    distinct = len(places) == len(padded.survivors) and places <= set(range(len(padded.names)))
    # The sum of nobody has no pad, and zero is its tag.
    if not distinct or len(places) < needed:
        raise IntegrityError("a sum does not hold enough devices")
    vector = Vector.from_bytes(padded.layout, padded.vector)
    padding = Padding.of(
        key, task=task, layout=padded.layout, cohort=padded.cohort, names=padded.names
    )
    padding.unseal(vector, places)
    return vector.arrays()
