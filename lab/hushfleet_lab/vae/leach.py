"""A LEACH network with the paper's table 2, on the first-order radio model.

Each round, some nodes elect themselves heads and advertise. Every other node joins the nearest head
and sends it one packet. Heads find a route to the sink, in the middle of the field, and pass on all
that they hold.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from hushfleet.support.arrays import Floats, Ints

SIDE_M = 275
NODES = 54
BATTERY_J = 0.75
DATA_BITS = 3000
CONTROL_BITS = 200
BITS_PER_S = 250_000
# The paper gives none of these. They are the usual ones for LEACH.
EPOCH = 20  # rounds in which each node is head once
ELECTRONICS_J, FREE_SPACE_J, MULTIPATH_J = 50e-9, 10e-12, 0.0013e-12  # a bit; by m^2; by m^4


@dataclass(frozen=True)
class Life:
    alive: Ints  # after each round, until none is
    energy_j: Floats  # left in the whole network

    def rounds_until(self, alive: int) -> int:
        return int(np.argmax(self.alive <= alive)) + 1


def sending_j(metres: Floats) -> Floats:
    """Return the joules to send one bit this far. The two laws cross at 88 m."""
    amplifying: Floats = np.maximum(FREE_SPACE_J * metres**2, MULTIPATH_J * metres**4)
    return ELECTRONICS_J + amplifying


def simulate(ratio: float, seed: int) -> Life:
    """Run until the last node dies, with data packets smaller by this ratio."""
    rng = np.random.default_rng(seed)
    places = np.vstack([rng.uniform(0, SIDE_M, (NODES, 2)), [SIDE_M / 2] * 2])
    link_j = sending_j(cdist(places, places))
    energy = np.full(NODES, BATTERY_J)
    served = np.zeros(NODES, bool)
    alive = list[int]()
    left = list[float]()
    while (living := energy > 0).any():
        turn = len(alive) % EPOCH
        served &= turn > 0
        heads = living & ~served & (rng.random(NODES) < 1 / (EPOCH - turn))
        served |= heads
        energy = np.maximum(energy - round_j(link_j, living, heads, DATA_BITS / ratio), 0)
        alive.append(int(np.count_nonzero(energy)))
        left.append(float(energy.sum()))
    return Life(np.array(alive), np.array(left))


def round_j(
    link_j: Floats, living: NDArray[np.bool_], is_head: NDArray[np.bool_], bits: float
) -> Floats:
    """What each node spends in one round. link_j is [node, node], with the sink last."""
    sink = len(living)
    heads = np.flatnonzero(is_head)
    members = np.flatnonzero(living & ~is_head)
    spent = np.zeros(sink + 1)
    if not len(heads):
        spent[members] = bits * link_j[members, sink]
        return spent[:sink]
    # An advertisement must reach as far as the sink does. Every node listens to them all.
    spent[heads] += CONTROL_BITS * link_j[heads, sink]
    spent[members] += CONTROL_BITS * ELECTRONICS_J * len(heads)
    chosen = heads[link_j[members][:, heads].argmin(1)]
    joined = np.bincount(chosen, minlength=sink + 1)
    spent[members] += (CONTROL_BITS + bits) * link_j[members, chosen]
    spent += joined * (CONTROL_BITS + bits) * ELECTRONICS_J

    # Routes are found on demand, through heads that are nearer the sink, for the least energy.
    onward_j = {sink: -ELECTRONICS_J}
    hops = {}
    for head in sorted(heads.tolist(), key=link_j[sink].__getitem__):
        onward_j[head], hops[head] = min(
            (link_j[head, hop] + ELECTRONICS_J + rest, hop) for hop, rest in onward_j.items()
        )
    held = (joined + 1) * bits
    for head, hop in reversed(hops.items()):
        spent[head] += (CONTROL_BITS + held[head]) * link_j[head, hop]
        spent[hop] += (CONTROL_BITS + held[head]) * ELECTRONICS_J
        held[hop] += held[head]
    return spent[:sink]
