"""Tunicate swarm algorithm (Kaur and others, 2020).

With c1, c2, c3 and r uniform in [0, 1], each coordinate jets to

    food +- A |food - r x|, where A = (c2 + c3 - 2 c1) / floor(1 + 3 c1)

and the swarm then draws together: x_i becomes (x_i + x_(i-1)) / (2 + c1). Variant: this is the
paper's divisor, which pulls toward the centre, and x_(i-1) is the neighbour's place after its jet.
"""

import numpy as np

from hushfleet_optim.algorithms.swarm import Leader, Steps, Swarm, evaluate


def search(swarm: Swarm) -> Steps:
    x, f = yield from evaluate(swarm.first)
    food = Leader(x, f)
    while True:
        c1, c2, c3, r = swarm.random.random((4, *x.shape))
        force = (c2 + c3 - 2 * c1) / np.floor(1 + 3 * c1)
        x = food.position + np.where(r >= 0.5, force, -force) * abs(food.position - r * x)
        x[1:] = (x[1:] + x[:-1]) / (2 + c1[1:])
        x, f = yield from evaluate(x)
        food.consider(x, f)
