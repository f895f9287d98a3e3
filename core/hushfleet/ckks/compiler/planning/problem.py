"""What a plan must do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hushfleet.ckks.circuit import Circuit
from hushfleet.ckks.compiler.planning import costs
from hushfleet.ckks.compiler.planning.costs import Costs
from hushfleet.ckks.compiler.planning.precision import NoiseBudget


@dataclass(frozen=True)
class Problem:
    """A circuit, and all that the planner must meet in laying it out."""

    circuit: Circuit
    needs: NoiseBudget
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    input_range: tuple[float, float]
    batch: int
    step: float
    security: int
    headroom_bits: float
    costs: Mapping[int, Costs] = field(default_factory=lambda: costs.NOMINAL)  # by degree


class Infeasible(Exception):
    """These choices run out of modulus at a node, or out of memory."""

    def __init__(self, node: int | None) -> None:
        self.node = node
