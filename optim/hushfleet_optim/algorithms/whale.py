"""Whale optimization algorithm (Mirjalili and Lewis, 2016).

With a falling from 2 to 0, A uniform in [-a, a] and C in [0, 2], a whale at even odds

    encircles  y - A |C y - x|, where y is the prey if |A| < 1 and otherwise a random whale
    spirals    |prey - x| e^l cos(2 pi l) + prey, with l uniform in [-1, 1]

Variant: A, C and l are drawn once for each whale, and the spiral's constant b is 1.
"""

import numpy as np

from hushfleet_optim.algorithms.swarm import Leader, Steps, Swarm, evaluate


def search(swarm: Swarm) -> Steps:
    random = swarm.random
    x, f = yield from evaluate(swarm.first)
    prey = Leader(x, f)
    while True:
        reach, pull, turn, odds = random.uniform(-1, 1, (4, len(x), 1))
        reach *= 2 * (1 - swarm.progress())
        y = np.where(abs(reach) < 1, prey.position, x[random.integers(len(x), size=len(x))])
        circle = y - reach * abs((1 + pull) * y - x)
        spiral = abs(prey.position - x) * np.exp(turn) * np.cos(2 * np.pi * turn) + prey.position
        x, f = yield from evaluate(np.where(odds < 0, circle, spiral))
        prey.consider(x, f)
