"""Searching a plan's domain for the inputs on which noise grows most.

A product multiplies the noise in each factor by the other. So noise is worst where factors and
outputs are largest, which is on the edge of the domain and far from any sample. Each search climbs
towards one such value by Frank and Wolfe's method: it goes to the input that lies furthest along
the gradient, and takes the gradient again there.
"""

import numpy as np

from hushfleet.ckks.circuit import Affine, Circuit, Product, evaluate, sources
from hushfleet.ckks.domain import Domain
from hushfleet.support.arrays import Floats

SEARCHES = 16
_STEPS = 5


@np.errstate(over="ignore", invalid="ignore")  # such a circuit fits no modulus, and is refused
def find(circuit: Circuit, bounds: list[Floats], domain: Domain) -> Floats:
    """Return [search, value]: inputs in the domain that drive the circuit as far as they can."""
    aims = _aims(circuit, bounds)
    x = domain.furthest(np.random.default_rng(0).normal(size=(SEARCHES, len(domain.lows))))
    best, heights = x, np.full(SEARCHES, -np.inf)
    for _ in range(_STEPS + 1):
        values = evaluate(circuit, x)
        aimed: dict[int, Floats] = {node: aim * values[node] for node, aim in aims.items()}
        reached = sum(np.square(some).sum(0) for some in aimed.values())
        best = np.where((reached > heights)[:, None], x, best)
        heights = np.fmax(reached, heights)
        x = domain.furthest(np.nan_to_num(_gradient(circuit, values, aimed).T, posinf=0, neginf=0))
    return best


def _aims(circuit: Circuit, bounds: list[Floats]) -> dict[int, Floats]:
    """For some nodes, [value, search]: 1 for each value whose square that search makes large.

    Half of the searches aim at the output, and the rest at the first factors. Some aim at all of
    a node, since rounded weights err by the whole of what they multiply. The others aim at one of
    the values whose bounds are largest.
    """
    factors = sorted({s for node in circuit if isinstance(node, Product) for s in sources(node)})
    output = len(circuit) - 1
    targets = [output] * (SEARCHES // 2) + [*np.resize(factors[:4] or [output], SEARCHES // 2)]
    aims: dict[int, Floats] = {}
    for node in set(targets):
        searches = np.flatnonzero(np.equal(targets, node))
        whole, single = np.split(searches, [-(-len(searches) // 4)])
        aims[node] = np.zeros((len(bounds[node]), SEARCHES))
        aims[node][:, whole] = 1
        aims[node][np.resize(np.argsort(-bounds[node]), len(single)), single] = 1
    return aims


def _gradient(circuit: Circuit, values: list[Floats], slopes: dict[int, Floats]) -> Floats:
    """Carry a function's slopes at some nodes back to the input, as [value, search]."""
    slopes = dict(slopes)
    for index, node in reversed(list(enumerate(circuit))[1:]):
        if (slope := slopes.pop(index, None)) is None:
            continue
        if isinstance(node, Product):
            shares = [
                (node.left, slope * values[node.right]),
                (node.right, slope * values[node.left]),
            ]
        else:
            assert isinstance(node, Affine)
            shares = [(source, matrix.T @ slope) for source, matrix in node.terms.items()]
        for source, share in shares:
            slopes[source] = slopes.get(source, 0) + share
    return slopes[0]
