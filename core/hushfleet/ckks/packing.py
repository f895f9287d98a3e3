"""An affine node as rotations and slotwise products: the diagonal method.

With outputs in blocks of B positions and a source in runs of D, the weight that joins source place
c to output place r lies on diagonal (c - r) mod D. A diagonal is one rotation of the source times
one plaintext. Each run leaves partial sums in a block of its own, and folding adds the blocks up.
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
    sheet: Ints  # within that one
    diagonal: Ints
    position: Ints
    weight: Floats


@dataclass(frozen=True)
class Work:
    """What a route costs, for one group of lanes."""

    rotations: int
    products: int
    diagonals: dict[int, int]  # for each source, the products that add into one output ciphertext
    ciphertexts: dict[int, int]  # of each source

    def spared(self, route: BsgsPlan, made: dict[int, set[int]]) -> int:
        """The rotations that are saved where earlier nodes have made these baby steps."""
        return sum(
            n * len(made[s].intersection(route.babies[s][1:])) for s, n in self.ciphertexts.items()
        )


@dataclass(frozen=True, eq=False)
class Packing:
    """The choices that fix every rotation, and what follows from them alone."""

    circuit: Circuit
    positions: int
    request: InputPacking
    routes: dict[int, tuple[BsgsPlan, Work]]  # for each affine node

    @functools.cached_property
    def depths(self) -> list[int]:
        return depths_of(self.circuit)

    @functools.cached_property
    def key_steps(self) -> list[int]:
        return sorted(set().union(*(_key_steps(route) for route, _ in self.routes.values())))

    @functools.cached_property
    def parts(self) -> list[int]:
        """A product has three parts. It keeps them if it goes straight into an unrotated reply."""
        rotated = _key_steps(self.routes[len(self.circuit) - 1][0])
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
        for route, _ in self.routes.values():
            for source, babies in route.babies.items():
                steps[source].update(babies)
        return [max(len(s) - 1, int(self._is_relinearized(i))) for i, s in enumerate(steps)]

    def _is_relinearized(self, index: int) -> bool:
        return isinstance(self.circuit[index], Product) and self.parts[index] == 2


def spread_of(circuit: Circuit, source: int, request: InputPacking, block: int) -> InputPacking:
    """How a layer with this block size sees a source. Only a request has repeated runs."""
    if source == 0 and request.run < request.block:
        return request
    layout = circuit[source].layout
    return InputPacking(layout, min(layout.width, block), block)


def entries(matrix: Matrix, spread: InputPacking, sheets: OutputPacking, positions: int) -> Entries:
    c = spread.layout.places.take(matrix.indices)
    r = sheets.layout.places.repeat(np.diff(matrix.indptr))
    # All of these sizes are powers of two.
    run, block, span = spread.run, spread.block, min(spread.width, positions)
    diagonal = (c - r) & (run - 1)
    held_at = (c >> _log(run) << _log(block)) + ((r + diagonal) & (block - 1))
    sheet = r >> _log(block)
    return Entries(
        source=held_at >> _log(positions),
        target=sheet >> _log(sheets.stack),
        sheet=sheet & (sheets.stack - 1),
        diagonal=diagonal,
        position=(held_at - diagonal) & (span - 1),
        weight=matrix.data,
    )


def routes(
    circuit: Circuit, index: int, request: InputPacking, sheets: OutputPacking, positions: int
) -> list[tuple[BsgsPlan, Work]]:
    """Each way to split the node's diagonals into baby and giant steps, from no baby steps up."""
    node = circuit[index]
    assert isinstance(node, Affine)
    spreads = {s: spread_of(circuit, s, request, sheets.block) for s in node.terms}
    span = min(positions, max(spread.width for spread in spreads.values()))
    last = index == len(circuit) - 1
    folds = () if last else tuple(sheets.block << k for k in range(_log(span // sheets.block)))

    counts = {s: spread.ciphertexts(positions) for s, spread in spreads.items()}
    diagonals, products = {}, {}
    for s, matrix in node.terms.items():
        e = entries(matrix, spreads[s], sheets, positions)
        diagonals[s] = np.flatnonzero(np.bincount(e.diagonal))
        pair = e.target * counts[s] + e.source
        products[s] = len(_distinct(pair * sheets.block + e.diagonal))

    def split(stride: int) -> tuple[BsgsPlan, Work]:
        babies = {s: _steps(d % stride) for s, d in diagonals.items()}
        giants = _steps(np.concatenate([d - d % stride for d in diagonals.values()]))
        rotations = (len(giants) - 1 + len(folds)) * sheets.ciphertexts + sum(
            (len(babies[s]) - 1) * counts[s] for s in spreads
        )
        each = {s: -(-count // sheets.ciphertexts) for s, count in products.items()}
        work = Work(rotations, sum(products.values()), each, counts)
        return BsgsPlan(sheets, span, stride, babies, giants, folds), work

    return [split(1 << k) for k in range(_log(sheets.block) + 1)]


def fits(
    route: BsgsPlan, circuit: Circuit, index: int, request: InputPacking, positions: int
) -> bool:
    """Whether a route that was made for other weights reaches every diagonal of these."""
    node = circuit[index]
    assert isinstance(node, Affine)
    return node.layout == route.sheets.layout and all(
        source in route.babies
        and np.isin(
            entries(
                matrix,
                spread_of(circuit, source, request, route.sheets.block),
                route.sheets,
                positions,
            ).diagonal,
            np.add.outer(route.giants, route.babies[source]),
        ).all()
        for source, matrix in node.terms.items()
    )


def _key_steps(route: BsgsPlan) -> set[int]:
    """Each baby or giant step is reached from the one before, so only differences need keys."""
    chains = (*route.babies.values(), route.giants)
    return {b - a for chain in chains for a, b in itertools.pairwise(chain)} | set(route.folds)


def _steps(values: Ints) -> tuple[int, ...]:
    return tuple(_distinct(np.append(values, 0)).tolist())


def _distinct(values: Ints) -> Ints:
    """Sorting is several times as fast as the hashing in `np.unique`."""
    ordered = np.sort(values)
    return ordered.compress(np.diff(ordered, prepend=-1) != 0)


def _log(power: int) -> int:
    return power.bit_length() - 1
