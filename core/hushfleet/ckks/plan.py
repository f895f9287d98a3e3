"""A compiled model. Loading one needs neither torch nor SciPy."""

import hashlib
import math
from pathlib import Path

import msgspec

from hushfleet import files
from hushfleet.ckks.layout import Sheets, Spread
from hushfleet.ckks.parameters import Parameters
from hushfleet.errors import InputError
from hushfleet.formats import Document

# A factor of two for the sign, and root two because a reply holds differences of coefficients.
REPLY_ROOM = 2 * 2**0.5


class Request(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    low: float
    high: float
    spread: Spread
    scale: float


class Reply(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    sheets: Sheets
    scale: float
    level: int
    bits: tuple[int, ...]  # kept of each coefficient, for each part
    step: float  # decrypted values are rounded to a multiple of this


class Contract(msgspec.Struct, frozen=True):
    """All that a key depends on. Plans with equal contracts run on the same requests and keys."""

    parameters: Parameters
    batch: int
    lanes: int
    request: Request
    reply: Reply
    rotations: tuple[int, ...]  # in slots
    relinearizes: bool

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(msgspec.msgpack.encode(self)).digest()[:16]

    @property
    def positions(self) -> int:
        return self.parameters.slots // self.lanes

    @property
    def capacity(self) -> float:
        """The magnitude past which an output could wrap around the modulus."""
        modulus = math.prod(self.parameters.primes[: self.reply.level])
        return modulus / self.reply.scale / REPLY_ROOM


class Route(msgspec.Struct, frozen=True):
    """The rotations of one affine layer, in positions. A diagonal is a giant plus a baby step."""

    sheets: Sheets
    span: int  # positions that hold partial sums of the same outputs
    stride: int  # giant steps are multiples of this, and baby steps are less
    babies: dict[int, tuple[int, ...]]  # for each source
    giants: tuple[int, ...]
    folds: tuple[int, ...]


class Stage(msgspec.Struct, frozen=True):
    """How one node of the circuit is computed."""

    name: str
    level: int  # primes in use while it is computed
    drops: int  # primes that rescaling then removes
    scale: float  # after that
    parts: int
    route: Route | None  # for an affine node
    precision_bits: float  # of each source of noise here
    magnitude: float  # of the values that this was worked out for
    estimated_ms: float


class Plan(Document, frozen=True):
    KIND = "plan"

    contract: Contract
    stages: tuple[Stage, ...]
    circuit: bytes
    max_error: float
    output_bound: float  # no input in range can produce more

    def __post_init__(self) -> None:
        """Like insecure `Parameters`, a plan that could overflow cannot be made or loaded."""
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
