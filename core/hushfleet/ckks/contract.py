"""The contract between a key's holder and a runner: parameters, and the form of their messages."""

import hashlib
import math
from typing import Annotated

import msgspec

from hushfleet.ckks.layout import MAX_VALUES, Count, InputPacking, Layout, OutputPacking
from hushfleet.ckks.ring.parameters import Parameters
from hushfleet.support.formats import Verbatim, Versioned

# A factor of two for the sign, and root two because a reply holds differences of coefficients.
REPLY_ROOM = 2 * 2**0.5

Shape = tuple[Count, ...]
BitCount = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e300)]


class InputSpec(Versioned, frozen=True):
    """The shape and range of one row of a request, and how it is encoded."""

    shape: Shape
    low: float
    high: float
    packing: InputPacking = msgspec.field(name="spread")
    scale: Positive


class ReplySpec(Versioned, frozen=True):
    """The shape of one row of a reply, and how it is encoded."""

    shape: Shape
    packing: OutputPacking = msgspec.field(name="sheets")
    scale: Positive
    level: int  # primes that are left
    bits: tuple[BitCount, ...]  # kept of each coefficient, for each part
    step: Positive  # decrypted values are rounded to a multiple of this


class Contract(Verbatim, frozen=True):
    """All that a key depends on. Plans with equal contracts run on the same requests and keys."""

    parameters: Parameters
    batch: int  # the most rows in a request
    lanes: Count  # rows that share one group of ciphertexts
    request: InputSpec
    reply: ReplySpec
    rotations: tuple[int, ...]  # in slots
    relinearizes: bool

    @property
    def digest(self) -> bytes:
        """The short hash by which each message names its contract."""
        return hashlib.sha256(self.stored_bytes).digest()[:16]

    @property
    def positions(self) -> int:
        """How many values of one row a ciphertext holds."""
        return self.parameters.slots // self.lanes

    @property
    def request_ciphertexts(self) -> int:
        """How many ciphertexts a request has for each group of lanes."""
        return self.request.packing.ciphertexts(self.positions)

    @property
    def capacity(self) -> float:
        """The magnitude past which an output could wrap around the modulus."""
        modulus = math.prod(self.parameters.primes[: self.reply.level])
        return modulus / self.reply.scale / REPLY_ROOM

    def check(self) -> None:
        """Raise ValueError if its parts do not fit together. On loading, that counts as damage."""
        request, reply = self.request, self.reply
        inputs, outputs = request.packing, reply.packing
        sizes = self.lanes, inputs.run, inputs.block, outputs.block, outputs.stack
        if not (
            all(size.bit_count() == 1 for size in sizes)
            and 1 <= reply.level <= len(self.parameters.primes)
            and len(reply.bits) in (2, 3)
            and (self.parameters.special or not (self.rotations or self.relinearizes))
            and math.prod(request.shape) <= MAX_VALUES
            and inputs.layout == Layout.dense(request.shape)
            and inputs.run <= min(inputs.block, inputs.layout.width)
            and outputs.layout.size == math.prod(reply.shape) <= outputs.layout.extent
            and max(inputs.block, outputs.block * outputs.stack) <= self.positions
        ):
            raise ValueError("its shapes do not fit its ciphertexts")
