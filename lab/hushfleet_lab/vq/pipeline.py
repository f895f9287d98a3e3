"""The paper's way from a picture to ciphertext, and back.

picture -> tiles -> codebook and indices -> Burrows-Wheeler coding -> Blowfish
"""

import bz2
from collections.abc import Callable

import numpy as np

from hushfleet.codecs import vq
from hushfleet.codecs.stored import StoredArray
from hushfleet.support.arrays import Floats
from hushfleet.support.formats import Document
from hushfleet_lab.unsafe import blowfish
from hushfleet_optim import Box, minimize

SIDE = 4  # of a tile
BIRDS = 10


class QuantisedPicture(Document, frozen=True):
    KIND = "quantised picture"

    shape: tuple[int, int]
    codebook: StoredArray
    indices: StoredArray


def hummingbirds(generations: int) -> vq.Optimizer:
    """Section 3.1.2: one bird starts on the LBG codebook, and the others on random ones."""

    def search(cost: Callable[[Floats], float], start: Floats, low: float, high: float) -> Floats:
        box = Box(low, high, start.shape)
        budget = BIRDS * generations
        return minimize(
            cost, box, budget=budget, algorithm="hummingbird", population=BIRDS, start=[start]
        ).best

    return search


def quantise(picture: Floats, codebook: Floats) -> QuantisedPicture:
    stored = StoredArray.of(codebook, "u1")
    indices = vq.nearest(vq.tiles(picture, SIDE, SIDE), stored.array())
    height, width = picture.shape
    return QuantisedPicture(
        (height, width), stored, StoredArray.of(indices, "u1" if len(codebook) <= 256 else "<i2")
    )


def draw(message: QuantisedPicture) -> Floats:
    tiles = message.codebook.array()[message.indices.array(np.int64)]
    return vq.untile(tiles, SIDE, SIDE, message.shape)


def send(message: QuantisedPicture, key: bytes) -> bytes:
    """Compress a message with bzip2, and encrypt it.

    bzip2 is the Burrows-Wheeler transform, then move-to-front, run lengths and Huffman codes.
    """
    return blowfish.encrypt(bz2.compress(message.to_bytes()), key)


def receive(data: bytes, key: bytes) -> QuantisedPicture:
    return QuantisedPicture.from_bytes(bz2.decompress(blowfish.decrypt(data, key)))
