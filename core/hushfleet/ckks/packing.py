"""An affine node as rotations and slotwise products: the diagonal method.

With outputs in blocks of B positions and a source in runs of D, the weight that joins source place
c to output place r lies on diagonal (c - r) mod D. A diagonal is one rotation of the source times
one plaintext. Each run leaves partial sums in a block of its own, and folding adds the blocks up.

Baby-step giant-step (BSGS) writes each diagonal as a giant step plus a baby step. The source is
rotated once for each baby step, and a sum once for each giant step.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from hushfleet.ckks.circuit import Affine, Circuit, Matrix, Product, depths_of, sources
from hushfleet.ckks.layout import InputPacking, OutputPacking
from hushfleet.ckks.plan import BsgsPlan
from hushfleet.support.arrays import Floats, Ints


@dataclass(frozen=True)
class Entries:
    """Where each nonzero weight of one term goes."""

    source: Ints  # which of the source's ciphertexts
    target: Ints  # which of the output's
    block_index: Ints  # which block of outputs, within that ciphertext
    diagonal: Ints
    position: Ints
    weight: Floats


@dataclass(frozen=True)
class Work:
    """What a BSGS plan costs, for one group of lanes."""

    rotations: int
    products: int
    diagonals: dict[int, int]  # for each source, the products that add into one output ciphertext
    ciphertexts: dict[int, int]  # of each source

    def spared(self, bsgs: BsgsPlan, made: dict[int, set[int]]) -> int:
        """The rotations that are saved where earlier nodes have made these baby steps."""
        return sum(
            n * len(made[s].intersection(bsgs.babies[s][1:])) for s, n in self.ciphertexts.items()
        )


@dataclass(frozen=True, eq=False)
class CircuitPacking:
    """The choices that fix every rotation, and what follows from them alone."""

    circuit: Circuit
    positions: int
    request: InputPacking
    bsgs_plans: dict[int, tuple[BsgsPlan, Work]]  # for each affine node

    @functools.cached_property
    def depths(self) -> list[int]:
        return depths_of(self.circuit)

    @functools.cached_property
    def key_steps(self) -> list[int]:
        """The rotations that need a key, in positions."""
        return sorted(set().union(*(_key_steps(bsgs) for bsgs, _ in self.bsgs_plans.values())))

    @functools.cached_property
    def parts(self) -> list[int]:
        """For each node, the polynomials in one of its ciphertexts.

        A product has three parts. It keeps them if it goes straight into an unrotated reply.
        """
        rotated = _key_steps(self.bsgs_plans[len(self.circuit) - 1][0])
        read_earlier = {s for node in self.circuit[:-1] for s in sources(node)}
        parts = [
            3 if isinstance(node, Product) and i not in read_earlier and not rotated else 2
            for i, node in enumerate(self.circuit[:-1])
        ]
        return [*parts, max(parts)]

    @functools.cached_property
    def relinearizes(self) -> bool:
        return any(map(self._is_relinearized, range(len(self.circuit))))

    @property
    def needs_keys(self) -> bool:
        return self.relinearizes or bool(self.key_steps)

    @functools.cached_property
    def switches(self) -> list[int]:
        """For each node, the most key switches that its value goes through before it is read."""
        steps: list[set[int]] = [{0} for _ in self.circuit]
        for bsgs, _ in self.bsgs_plans.values():
            for source, babies in bsgs.babies.items():
                steps[source].update(babies)
        return [max(len(s) - 1, int(self._is_relinearized(i))) for i, s in enumerate(steps)]

    def _is_relinearized(self, index: int) -> bool:
        return isinstance(self.circuit[index], Product) and self.parts[index] == 2


def input_packing_of(
    circuit: Circuit, source: int, request: InputPacking, block: int
) -> InputPacking:
    """Return how a layer with this block size sees a source. Only a request has repeated runs."""
    if source == 0 and request.run < request.block:
        return request
    layout = circuit[source].layout
    return InputPacking(layout, min(layout.width, block), block)


def entries(
    matrix: Matrix, input_packing: InputPacking, output_packing: OutputPacking, positions: int
) -> Entries:
    """Work out the ciphertexts, the diagonal and the position of each nonzero weight."""
    c = input_packing.layout.places.take(matrix.indices)
    r = output_packing.layout.places.repeat(np.diff(matrix.indptr))
    # All of these sizes are powers of two.
    run = input_packing.run
    block = input_packing.block
    span = min(input_packing.width, positions)
    diagonal = (c - r) & (run - 1)
    held_at = (c >> _log(run) << _log(block)) + ((r + diagonal) & (block - 1))
    block_index = r >> _log(block)
    return Entries(
        source=held_at >> _log(positions),
        target=block_index >> _log(output_packing.stack),
        block_index=block_index & (output_packing.stack - 1),
        diagonal=diagonal,
        position=(held_at - diagonal) & (span - 1),
        weight=matrix.data,
    )


def bsgs_options(
    circuit: Circuit,
    index: int,
    request: InputPacking,
    output_packing: OutputPacking,
    positions: int,
) -> list[tuple[BsgsPlan, Work]]:
    """Each way to split the node's diagonals into baby and giant steps, from no baby steps up."""
    node = circuit[index]
    assert isinstance(node, Affine)
    input_packings = {
        s: input_packing_of(circuit, s, request, output_packing.block) for s in node.terms
    }
    span = min(positions, max(input_packing.width for input_packing in input_packings.values()))
    last = index == len(circuit) - 1
    folds = (
        ()
        if last
        else tuple(output_packing.block << k for k in range(_log(span // output_packing.block)))
    )

    counts = {
        s: input_packing.ciphertexts(positions) for s, input_packing in input_packings.items()
    }
    diagonals, products = {}, {}
    for s, matrix in node.terms.items():
        e = entries(matrix, input_packings[s], output_packing, positions)
        diagonals[s] = np.flatnonzero(np.bincount(e.diagonal))
        pair = e.target * counts[s] + e.source
        products[s] = len(_distinct(pair * output_packing.block + e.diagonal))

    def split(stride: int) -> tuple[BsgsPlan, Work]:
        babies = {s: _steps(d % stride) for s, d in diagonals.items()}
        giants = _steps(np.concatenate([d - d % stride for d in diagonals.values()]))
        rotations = (len(giants) - 1 + len(folds)) * output_packing.ciphertexts + sum(
            (len(babies[s]) - 1) * counts[s] for s in input_packings
        )
        each = {s: -(-count // output_packing.ciphertexts) for s, count in products.items()}
        work = Work(
            rotations=rotations, products=sum(products.values()), diagonals=each, ciphertexts=counts
        )
        return BsgsPlan(output_packing, span, stride, babies, giants, folds), work

    return [split(1 << k) for k in range(_log(output_packing.block) + 1)]


def fits(
    bsgs: BsgsPlan, circuit: Circuit, index: int, request: InputPacking, positions: int
) -> bool:
    """Whether a BSGS plan made for other weights reaches every diagonal of this node's."""
    node = circuit[index]
    assert isinstance(node, Affine)

    def reaches(source: int, matrix: Matrix) -> bool:
        input_packing = input_packing_of(circuit, source, request, bsgs.output_packing.block)
        diagonals = entries(matrix, input_packing, bsgs.output_packing, positions).diagonal
        return bool(np.isin(diagonals, np.add.outer(bsgs.giants, bsgs.babies[source])).all())

    return node.layout == bsgs.output_packing.layout and all(
        source in bsgs.babies and reaches(source, matrix) for source, matrix in node.terms.items()
    )


def _key_steps(bsgs: BsgsPlan) -> set[int]:
    """Return the rotations that need keys.

    Each baby or giant step is reached from the one before, so only differences need keys.
    """
    chains = (*bsgs.babies.values(), bsgs.giants)
    return {b - a for chain in chains for a, b in itertools.pairwise(chain)} | set(bsgs.folds)


def _steps(values: Ints) -> tuple[int, ...]:
    """Return the distinct values and 0, in rising order."""
    return tuple(_distinct(np.append(values, 0)).tolist())


def _distinct(values: Ints) -> Ints:
    """Like `np.unique`, but by sorting, which is several times as fast as its hashing."""
    ordered = np.sort(values)
    return ordered.compress(np.diff(ordered, prepend=-1) != 0)


def _log(power: int) -> int:
    return power.bit_length() - 1
