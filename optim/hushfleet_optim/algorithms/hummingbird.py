"""Artificial hummingbird algorithm (Zhao, Wang and Mirjalili, 2022).

A bird flies along one axis, a diagonal of several, or all of them: the mask D. With a ~ N(0, 1), it
forages at even odds by

    guided       x_target + a D (x - x_target)
    territorial  x + a D x

and keeps the better source. Its target is the source that it has left unvisited longest, the
richest among equals. Every 2N generations the worst bird migrates to a random place. Variant: the
visit table is updated once a generation. The territorial step favours the centre.
"""

import numpy as np

from hushfleet.support.arrays import Floats, Ints
from hushfleet_optim.algorithms.swarm import Steps, Swarm, evaluate


def search(swarm: Swarm) -> Steps:
    random = swarm.random
    x, f = yield from evaluate(swarm.first)
    count = len(x)
    birds = np.arange(len(x))
    unvisited = np.where(np.eye(count), -np.inf, 0)  # by bird, then by source
    while True:
        for _ in range(2 * count):
            richest = f.argsort(kind="stable")
            targets = richest[unvisited[:, richest].argmax(axis=1)]
            guided = random.random(count) < 0.5
            step = random.normal(size=(count, 1)) * _flights(random, *x.shape)
            moved = np.where(guided[:, None], x[targets] + step * (x - x[targets]), x + step * x)
            moved, costs = yield from evaluate(moved)

            unvisited += 1
            unvisited[birds[guided], targets[guided]] = 0
            better = costs < f
            x[better], f[better] = moved[better], costs[better]
            _announce(unvisited, birds[better])

        worst = f.argmax(axis=0, keepdims=True)
        x[worst], f[worst] = yield from evaluate(random.uniform(-1, 1, (1, x.shape[1])))
        unvisited[worst] += 1
        _announce(unvisited, worst)


def _flights(random: np.random.Generator, count: int, dimensions: int) -> Floats:
    diagonal = random.integers(2, max(3, dimensions), count)
    axes = np.choose(random.integers(3, size=count), [1, diagonal, dimensions])
    ranks = random.permuted(np.tile(np.arange(dimensions), (count, 1)), axis=1)
    return np.where(ranks < axes[:, None], 1.0, 0.0)


def _announce(unvisited: Floats, sources: Ints) -> None:
    """A new source goes to the top of every other bird's list."""
    unvisited[:, sources] = unvisited.max(axis=1, keepdims=True) + 1
    np.fill_diagonal(unvisited, -np.inf)
