"""The enhanced ladybug algorithm (ELBOA) of the OHEM paper, and the variant that is the default.

`as_published` is `ladybug` without its roulette: the guide is any beetle but the best. Its last
term is a multiple of x_j that grows each generation, so the swarm soon lands only on the walls,
unless the optimum is at the centre. `search` keeps the cycle, the first two terms and the mutation:

    x_j + r1 (x_j - x_i) + r2 (x_(j-1) - x_j) + c (x_a - x_b)

The last term now spans two other beetles, so it shrinks with the swarm and favours no place. The
guide is uniform over the best third, r1 and r2 are drawn once for each beetle, and a beetle moves
along a random share of its coordinates, as in differential evolution.
"""

import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet_optim.algorithms import ladybug
from hushfleet_optim.algorithms.swarm import Steps, Swarm


def search(swarm: Swarm) -> Steps:
    return ladybug.evolve(swarm, _move)


def as_published(swarm: Swarm) -> Steps:
    return ladybug.evolve(swarm, _published_move)


def _published_move(swarm: Swarm, x: Floats, f: Floats, generation: int) -> Floats:
    return ladybug.follow(swarm, x, f, generation, swarm.random.integers(1, len(x), len(x)))


def _move(swarm: Swarm, x: Floats, f: Floats, generation: int) -> Floats:
    random = swarm.random
    count, dimensions = x.shape
    j = 1 + random.integers(max(2, count // 3), size=count)
    a = random.permutation(count)
    r1, r2, share = random.random((3, count, 1))
    c = random.uniform(0.4, 1, (count, 1))
    moved = x[j] + r1 * (x[j] - x) + r2 * (x[j - 1] - x[j]) + c * (x[a] - x[np.roll(a, 1)])

    moving = random.random(x.shape) < share
    moving[np.arange(count), random.integers(dimensions, size=count)] = True
    # Halfway to a wall, since beetles that pile up on it lose the spread that the last term needs.
    moved = np.where(abs(moved) > 1, (x + np.sign(moved)) / 2, moved)
    return ladybug.mutate(swarm, x, np.where(moving, moved, x))
