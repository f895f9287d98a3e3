"""Golden eagle optimizer (Mohammadi-Balani and others, 2021).

Each eagle remembers its best place, and is given one eagle's memory as prey. With the attack A from
eagle to prey, and a cruise C at right angles to it, the step is

    |A| (r1 p_a A / |A| + r2 p_c C / |C|)

where p_a rises from 0.5 to 2 and p_c falls from 1 to 0.5. Variant: the step is scaled by |A|, so
that it does not depend on the variables' units, and C is a random vector projected off A.
"""

import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet_optim.algorithms.swarm import Steps, Swarm, evaluate


def search(swarm: Swarm) -> Steps:
    random = swarm.random
    x, best = yield from evaluate(swarm.first)
    memory = x.copy()
    while True:
        attack = memory[random.permutation(len(x))] - x
        heading = _unit(attack)
        drift = random.uniform(-1, 1, x.shape)
        cruise = _unit(drift - (drift * heading).sum(axis=1, keepdims=True) * heading)
        cruise *= np.linalg.norm(attack, axis=1, keepdims=True)
        r1, r2 = random.random((2, *x.shape))
        t = swarm.progress()
        x, f = yield from evaluate(x + r1 * (0.5 + 1.5 * t) * attack + r2 * (1 - 0.5 * t) * cruise)
        better = f < best
        memory[better], best[better] = x[better], f[better]


def _unit(rows: Floats) -> Floats:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths, lengths, 1)
