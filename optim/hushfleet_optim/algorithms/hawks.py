"""Harris hawks optimization (Heidari and others, 2019).

The rabbit's energy E is uniform in [-2, 2] at first, and falls to 0. While |E| >= 1 a hawk perches
by a random hawk or by the flock's mean. Below that it besieges the rabbit: softly if |E| >= 1/2,
else hard. Half of the sieges are dives, which are kept only if they improve, and are tried once
more with a Levy flight if they do not. Variant: both tries of a dive count against the budget.
"""

import math

import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet_optim.algorithms.swarm import Leader, Steps, Swarm, evaluate

_BETA = 1.5
_SIGMA = (
    math.gamma(1 + _BETA)
    * math.sin(math.pi * _BETA / 2)
    / (math.gamma((1 + _BETA) / 2) * _BETA * 2 ** ((_BETA - 1) / 2))
) ** (1 / _BETA)


def search(swarm: Swarm) -> Steps:
    random = swarm.random
    x, f = yield from evaluate(swarm.first)
    leader = Leader(x, f)
    while True:
        rabbit = leader.position
        mean = x.mean(axis=0)
        other = x[random.integers(len(x), size=len(x))]
        odds, r1, r2, r3, r4 = random.random((5, len(x), 1))
        energy = 2 * (2 * r3 - 1) * (1 - swarm.progress())
        exploring = abs(energy) >= 1
        soft = abs(energy) >= 0.5
        heads = odds >= 0.5
        jump = 2 * r4 * rabbit

        perch = np.where(
            heads, other - r1 * abs(other - 2 * r2 * x), rabbit - mean - r1 * (2 * r2 - 1)
        )
        siege = np.where(
            soft, rabbit - x - energy * abs(jump - x), rabbit - energy * abs(rabbit - x)
        )
        dive = rabbit - energy * abs(jump - np.where(soft, x, mean))
        moved, costs = yield from evaluate(np.select([exploring, heads], [perch, siege], dive))

        diving = ~(exploring | heads)[:, 0]
        missed = diving & (costs >= f)
        if missed.any():
            flight = _levy(random, dive[missed].shape)
            moved[missed], costs[missed] = yield from evaluate(dive[missed] + flight)
        kept = ~diving | (costs < f)
        x[kept], f[kept] = moved[kept], costs[kept]
        leader.consider(x, f)


def _levy(random: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    """Mantegna's heavy-tailed step, times the paper's uniform vector S."""
    u, v = random.normal(size=(2, *shape))
    return np.asarray(random.random(shape) * 0.01 * _SIGMA * u / abs(v) ** (1 / _BETA))
