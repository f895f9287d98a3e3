"""Random search, the control: every point is uniform, whatever came before."""

from hushfleet_optim.algorithms.swarm import Steps, Swarm


def search(swarm: Swarm) -> Steps:
    yield swarm.first
    while True:
        yield swarm.random.uniform(-1, 1, swarm.first.shape)
