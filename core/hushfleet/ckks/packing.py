"""An affine node as rotations and slotwise products: the diagonal method.

With outputs in blocks of B positions and a source in runs of D, the weight that joins source place
c to output place r lies on diagonal (c - r) mod D. A diagonal is one rotation of the source times
one plaintext. Each run leaves partial sums in a block of its own, and folding adds the blocks up.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from hushfleet.arrays import Floats, Ints
from hushfleet.ckks.circuit import Affine, Circuit, Matrix
from hushfleet.ckks.layout import Sheets, Spread
from hushfleet.ckks.plan import Route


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


def spread_of(circuit: Circuit, source: int, request: Spread, block: int) -> Spread:
    """How a layer with this block size sees a source. Only a request has repeated runs."""
    if source == 0 and request.run < request.block:
        return request
    layout = circuit[source].layout
    return Spread(layout, min(layout.width, block), block)


def entries(matrix: Matrix, spread: Spread, sheets: Sheets, positions: int) -> Entries:
    nonzero = matrix.tocoo()
    c, r = spread.layout.places[nonzero.col], sheets.layout.places[nonzero.row]
    # All of these sizes are powers of two.
    run, block, span = spread.run, spread.block, min(spread.width, positions)
    diagonal = (c - r) & (run - 1)
    held_at = c // run * block + ((r + diagonal) & (block - 1))
    sheet = r // block
    return Entries(
        source=held_at // positions,
        target=sheet // sheets.stack,
        sheet=sheet & (sheets.stack - 1),
        diagonal=diagonal,
        position=(held_at - diagonal) & (span - 1),
        weight=nonzero.data,
    )


def routes(
    circuit: Circuit, index: int, request: Spread, sheets: Sheets, positions: int
) -> list[tuple[Route, Work]]:
    """Each way to split the node's diagonals into baby and giant steps, from no baby steps up."""
    node = circuit[index]
    assert isinstance(node, Affine)
    spreads = {s: spread_of(circuit, s, request, sheets.block) for s in node.terms}
    span = min(positions, max(spread.width for spread in spreads.values()))
    last = index == len(circuit) - 1
    folds = () if last else tuple(sheets.block << k for k in range(_log(span // sheets.block)))

    diagonals, products = {}, {}
    for s, matrix in node.terms.items():
        e = entries(matrix, spreads[s], sheets, positions)
        diagonals[s] = np.flatnonzero(np.bincount(e.diagonal))
        pair = e.target * spreads[s].ciphertexts(positions) + e.source
        products[s] = len(_distinct(pair * sheets.block + e.diagonal))

    def split(stride: int) -> tuple[Route, Work]:
        babies = {s: _steps(d % stride) for s, d in diagonals.items()}
        giants = _steps(np.concatenate([d - d % stride for d in diagonals.values()]))
        rotations = (len(giants) - 1 + len(folds)) * sheets.ciphertexts + sum(
            (len(babies[s]) - 1) * spreads[s].ciphertexts(positions) for s in spreads
        )
        each = {s: -(-count // sheets.ciphertexts) for s, count in products.items()}
        work = Work(rotations, sum(products.values()), each)
        return Route(sheets, span, stride, babies, giants, folds), work

    return [split(1 << k) for k in range(_log(sheets.block) + 1)]


def fits(route: Route, circuit: Circuit, index: int, request: Spread, positions: int) -> bool:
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


def key_steps(route: Route) -> set[int]:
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
