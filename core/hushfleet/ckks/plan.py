"""A compiled model. Loading one needs neither torch nor SciPy."""

import hashlib
import math
from pathlib import Path
from typing import Annotated

import msgspec

from hushfleet.ckks.layout import MAX_VALUES, Count, InputPacking, Layout, OutputPacking
from hushfleet.ckks.ring.parameters import Parameters
from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet.support.formats import Document, Verbatim, Versioned

# A factor of two for the sign, and root two because a reply holds differences of coefficients.
REPLY_ROOM = 2 * 2**0.5

Shape = tuple[Count, ...]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e300)]


class InputSpec(Versioned, frozen=True):
    shape: Shape
    low: float
    high: float
    spread: InputPacking
    scale: Positive


class ReplySpec(Versioned, frozen=True):
    shape: Shape
    sheets: OutputPacking
    scale: Positive
    level: int
    bits: tuple[
        Annotated[int, msgspec.Meta(ge=1, le=1024)], ...
    ]  # kept of each coefficient, for each part
    step: Positive  # decrypted values are rounded to a multiple of this


class Contract(Verbatim, frozen=True):
    """All that a key depends on. Plans with equal contracts run on the same requests and keys."""

    parameters: Parameters
    batch: int
    lanes: Count
    request: InputSpec
    reply: ReplySpec
    rotations: tuple[int, ...]  # in slots
    relinearizes: bool

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.stored_bytes).digest()[:16]

    @property
    def positions(self) -> int:
        return self.parameters.slots // self.lanes

    @property
    def request_ciphertexts(self) -> int:
        """For each group of lanes."""
        return self.request.spread.ciphertexts(self.positions)

    @property
    def capacity(self) -> float:
        """The magnitude past which an output could wrap around the modulus."""
        modulus = math.prod(self.parameters.primes[: self.reply.level])
        return modulus / self.reply.scale / REPLY_ROOM

    def check(self) -> None:
        """For one that is being loaded. msgspec reports a ValueError as damage."""
        request, reply = self.request, self.reply
        spread, sheets = request.spread, reply.sheets
        sizes = self.lanes, spread.run, spread.block, sheets.block, sheets.stack
        if not (
            all(size.bit_count() == 1 for size in sizes)
            and 1 <= reply.level <= len(self.parameters.primes)
            and len(reply.bits) in (2, 3)
            and (self.parameters.special or not (self.rotations or self.relinearizes))
            and math.prod(request.shape) <= MAX_VALUES
            and spread.layout == Layout.dense(request.shape)
            and spread.run <= min(spread.block, spread.layout.width)
            and sheets.layout.size == math.prod(reply.shape) <= sheets.layout.extent
            and max(spread.block, sheets.block * sheets.stack) <= self.positions
        ):
            raise ValueError("its shapes do not fit its ciphertexts")


class BsgsPlan(Versioned, frozen=True):
    """The rotations of one affine layer, in positions. A diagonal is a giant plus a baby step."""

    sheets: OutputPacking
    span: Count  # positions that hold partial sums of the same outputs
    stride: Count  # giant steps are multiples of this, and baby steps are less
    babies: dict[int, tuple[int, ...]]  # for each source
    giants: tuple[int, ...]
    folds: tuple[int, ...]


class Stage(Versioned, frozen=True):
    """How one node of the circuit is computed."""

    name: str
    level: int  # primes in use while it is computed
    drops: int  # primes that rescaling then removes
    scale: float  # after that
    parts: int
    route: BsgsPlan | None  # for an affine node
    precision_bits: float  # of each source of noise here
    magnitude: float  # of the values that this was worked out for
    estimated_ms: float


class Plan(Document, frozen=True):
    KIND = "plan"

    contract: Contract
    stages: Annotated[tuple[Stage, ...], msgspec.Meta(min_length=2)]
    circuit: bytes
    max_error: float
    output_bound: Positive  # no input in range can produce more

    def __post_init__(self) -> None:
        """Like insecure `Parameters`, a plan that could overflow cannot be made or loaded."""
        self.contract.check()
        if not self.output_bound < self.contract.capacity:
            raise InputError(
                f"the plan could overflow: its outputs may reach {self.output_bound:.3g}, and it "
                f"has room for {self.contract.capacity:.3g}"
            )

    @property
    def headroom_bits(self) -> float:
        """How far the output bound may grow, in doublings, if the weights are retrained."""
        return math.log2(self.contract.capacity / self.output_bound)

    def save(self, path: Path | str) -> None:
        files.write(Path(path), self.to_bytes(), replace=True)

    def __str__(self) -> str:
        from hushfleet.ckks.summary import summarise

        return summarise(self)
