"""What a plan must do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hushfleet.ckks.circuit import Circuit
from hushfleet.ckks.compiler.planning import costs
from hushfleet.ckks.compiler.planning.costs import Costs
from hushfleet.ckks.compiler.planning.precision import NoiseBudget
from hushfleet.ckks.contract import Contract
from hushfleet.ckks.domain import Domain
from hushfleet.ckks.finish import Finish
from hushfleet.ckks.ring.parameters import Parameters

MAX_MEMORY_BYTES = 4 * 2**30


@dataclass(frozen=True)
class GivenChain:
    """Primes and an input scale that were fixed before the model was."""

    parameters: Parameters
    input_scale: float


@dataclass(frozen=True)
class Problem:
    """A circuit, and all that the planner must meet in laying it out."""

    circuit: Circuit
    needs: NoiseBudget
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    domain: Domain
    batch: int
    step: float
    security: int
    headroom_bits: float
    costs: Mapping[int, Costs] = field(default_factory=lambda: costs.NOMINAL)  # by degree
    # Whether devices send its requests without end, and the cloud keeps them and their replies.
    # Bytes then cost far more than time.
    streams: bool = False
    halvings: int = 0  # of the length of a stream's requests. See `InputSpec`.
    finish: Finish | None = None
    max_memory: float = MAX_MEMORY_BYTES
    given: GivenChain | None = None
    within: Contract | None = None  # whose requests and keys it must take. Its chain is `given`.

    @property
    def ms_per_byte(self) -> float:
        return costs.MS_PER_STREAMED_BYTE if self.streams else costs.MS_PER_BYTE

    @property
    def key_price(self) -> float:
        return costs.STREAM_KEY_PRICE if self.streams else costs.KEY_PRICE


class Infeasible(Exception):
    """These choices run out of modulus at a node, or out of memory."""

    def __init__(self, node: int | None, memory_bytes: float = math.inf) -> None:
        self.node = node
        self.memory_bytes = memory_bytes  # that they need, if that is what they run out of
