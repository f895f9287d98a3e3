"""What an algorithm is: a generator that yields positions in [-1, 1]^d and is sent their costs.

It never ends, and knows nothing of variables or budgets beyond `Swarm.progress`. Each moves a whole
generation at once, where some of the papers move one member after another.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from hushfleet.support.arrays import Floats

Steps = Generator[Floats, Floats, NoReturn]


@dataclass(frozen=True)
class Swarm:
    first: Floats  # the first generation, a member to a row
    random: np.random.Generator
    progress: Callable[[], float]  # the share of the budget spent: the papers' t / T


Algorithm = Callable[[Swarm], Steps]


def evaluate(positions: Floats) -> Generator[Floats, Floats, tuple[Floats, Floats]]:
    """Hold positions inside the cube, and return them with their costs."""
    inside = positions.clip(-1, 1)
    return inside, (yield inside)


class Leader:
    """The best position seen: the prey, or the food, that a swarm closes on."""

    def __init__(self, positions: Floats, costs: Floats) -> None:
        self.position = positions[0].copy()
        self.cost = np.inf
        self.consider(positions, costs)

    def consider(self, positions: Floats, costs: Floats) -> None:
        if costs.min() < self.cost:
            self.position = positions[costs.argmin()].copy()
            self.cost = costs.min()
