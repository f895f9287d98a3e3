"""Ladybug beetle optimization (Safiri and Nikoofard).

With the swarm sorted best first, beetle i picks a guide j by roulette, never the best, and moves to

    x_j + r1 (x_j - x_i) + r2 (x_(j-1) - x_j) + c |f_i / sum f|^(-t/N) x_j

or, now and then, redraws a twentieth of its coordinates. The best N of parents and children
survive, and N falls to a quarter. Variant: N falls evenly over the budget, c is drawn once for each
beetle, and the roulette's weights are exp(-8 f), with f rescaled to [0, 1] to allow any sign.
"""

from collections.abc import Callable

import numpy as np

from hushfleet.support.arrays import Floats, Ints
from hushfleet_optim.algorithms.swarm import Steps, Swarm, evaluate

_PRESSURE = 8
_MUTANTS = 0.1
_MUTATED_SHARE = 0.05

# From the sorted positions, their costs and the generation's number, to the children.
Move = Callable[[Swarm, Floats, Floats, int], Floats]


def search(swarm: Swarm) -> Steps:
    return evolve(swarm, _move)


def evolve(swarm: Swarm, move: Move) -> Steps:
    """The cycle that every ladybug algorithm shares: sort, thin out, move."""
    x, f = yield from evaluate(swarm.first)
    generation = 0
    while True:
        generation += 1
        alive = max(4, round(len(swarm.first) * (1 - 0.75 * swarm.progress())))
        survivors = f.argsort(kind="stable")[:alive]
        x, f = x[survivors], f[survivors]
        children, costs = yield from evaluate(move(swarm, x, f, generation))
        x, f = np.concatenate([children, x]), np.concatenate([costs, f])


def follow(swarm: Swarm, x: Floats, f: Floats, generation: int, guides: Ints) -> Floats:
    """The published step, once each beetle has its guide."""
    r1, r2 = swarm.random.random((2, *x.shape))
    c = swarm.random.uniform(-0.5, 0.5, len(x))
    heat = np.abs(_finite(f))
    share = np.maximum(heat / (heat.sum() or 1), 1e-300)
    # The factor grows without limit. Past e^40 every such step ends on a wall anyway.
    jump = c * np.exp(np.minimum(-generation / len(x) * np.log(share), 40))
    guide = x[guides]
    moved = guide + r1 * (guide - x) + r2 * (x[guides - 1] - guide) + jump[:, None] * guide
    return mutate(swarm, x, moved)


def mutate(swarm: Swarm, x: Floats, moved: Floats) -> Floats:
    """Now and then a beetle stays at x instead of moving, and redraws a few coordinates."""
    count, dimensions = x.shape
    for beetle in np.flatnonzero(swarm.random.random(count) < _MUTANTS):
        redrawn = swarm.random.permutation(dimensions)[: max(1, round(_MUTATED_SHARE * dimensions))]
        moved[beetle] = x[beetle]
        moved[beetle, redrawn] = swarm.random.uniform(-1, 1, len(redrawn))
    return moved


def _move(swarm: Swarm, x: Floats, f: Floats, generation: int) -> Floats:
    costs = _finite(f)
    weights = np.exp(-_PRESSURE * (costs[1:] - costs[0]) / (np.ptp(costs) or 1))
    guides = 1 + swarm.random.choice(len(weights), len(x), p=weights / weights.sum())
    return follow(swarm, x, f, generation, guides)


def _finite(costs: Floats) -> Floats:
    """Where the equations need a number, an infeasible beetle is as cold as the worst other."""
    known = costs[np.isfinite(costs)]
    return costs.clip(known.min(), known.max()) if known.size else np.ones_like(costs)
