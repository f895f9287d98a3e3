"""Ask and tell: one loop that holds the budget, the seed and the record for every algorithm."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import ArrayLike

from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError
from hushfleet_optim.algorithms import ALGORITHMS, DEFAULT
from hushfleet_optim.algorithms.swarm import Swarm
from hushfleet_optim.spaces import Domain, Point

# A swarm that finds no new point in this many generations has collapsed, and starts afresh.
_MAX_IDLE_GENERATIONS = 8


@dataclass(frozen=True)
class Result(Generic[Point]):
    best: Point
    cost: float  # infinite if no point was feasible
    curve: Floats  # the least cost so far, after each evaluation


class Search(Generic[Point]):
    """A minimisation that the caller drives: `while points := search.ask(): search.tell(costs)`.

    budget: the number of evaluations. In a finite domain no point is asked for twice.
    start: points to put in the first generation, so that the result is no worse than they are.
    A cost of infinity or NaN marks a point as infeasible: it loses to every feasible one.
    """

    def __init__(
        self,
        domain: Domain[Point],
        *,
        budget: int,
        algorithm: str = DEFAULT,
        population: int = 20,
        seed: int = 0,
        start: Iterable[Point] = (),
    ) -> None:
        if algorithm not in ALGORITHMS:
            raise InputError(
                f"there is no algorithm {algorithm!r}", f"Choose from {', '.join(ALGORITHMS)}."
            )
        given = [domain.encode(point) for point in start]
        for name, value, least in (
            ("budget", budget, max(1, len(given))),
            ("population", population, 4),
            ("seed", seed, 0),
        ):
            if not isinstance(value, int | np.integer) or value < least:
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
        self._domain = domain
        self._algorithm = ALGORITHMS[algorithm]
        self._budget = int(min(budget, domain.size))
        self._shape = (max(population, len(given)), domain.dimensions)
        self._random = np.random.default_rng(seed)
        self._costs: list[float] = []
        self._best: tuple[Floats, float] | None = None
        self._known: dict[Hashable, float] = {}
        self._asked: dict[Hashable, int] = {}  # the row of each point that awaits its cost
        self._names: Sequence[Hashable] = ()  # of the rows of the present generation
        self._begin(given)

    def ask(self) -> list[Point]:
        """The points to evaluate next, or none once the budget is spent."""
        left = self._budget - len(self._costs)
        idle = 0
        while left and not self._asked:
            if math.isfinite(self._domain.size):
                self._names = self._domain.identify(self._positions)
            else:
                self._names = range(len(self._positions))
                self._known = {}
            for row, name in enumerate(self._names):
                if name not in self._known and len(self._asked) < left:
                    self._asked.setdefault(name, row)
            if not self._asked:
                idle += 1
                if idle % _MAX_IDLE_GENERATIONS:
                    self._advance()
                else:
                    self._begin([])
        return self._domain.decode(self._positions[list(self._asked.values())])

    def tell(self, costs: ArrayLike) -> None:
        """Give the cost of each point from the last `ask`, in order."""
        told = np.asarray(costs, float)
        if not self._asked or told.shape != (len(self._asked),):
            raise InputError(
                f"{len(self._asked)} points await a cost each, but the costs' shape is {told.shape}"
            )
        told = np.where(np.isnan(told), np.inf, told)
        if self._best is None or told.min() < self._best[1]:
            row = list(self._asked.values())[told.argmin()]
            self._best = self._positions[row].copy(), float(told.min())
        self._known.update(zip(self._asked, told.tolist(), strict=True))
        self._costs += told.tolist()
        self._asked = {}
        if len(self._costs) < self._budget:
            self._advance()

    @property
    def result(self) -> Result[Point]:
        if self._best is None:
            raise InputError("nothing has been evaluated yet", "Call ask, and then tell.")
        position, cost = self._best
        [best] = self._domain.decode(position[None])
        return Result(best, cost, np.minimum.accumulate(self._costs))

    def _begin(self, given: list[Floats]) -> None:
        """Start a new swarm, at random but for the given positions."""
        first = self._random.uniform(-1, 1, self._shape)
        for row, position in enumerate(given):
            first[row] = position.clip(-1, 1)
        spent = len(self._costs)

        def progress() -> float:
            return (len(self._costs) - spent) / (self._budget - spent)

        self._steps = self._algorithm(Swarm(first, self._random, progress))
        self._positions = next(self._steps)

    def _advance(self) -> None:
        """Give the algorithm the costs of this generation, and take its next."""
        self._positions = self._steps.send(np.array([self._known[name] for name in self._names]))


def minimize(
    objective: Callable[[Point], float],
    domain: Domain[Point],
    *,
    budget: int,
    algorithm: str = DEFAULT,
    population: int = 20,
    seed: int = 0,
    start: Iterable[Point] = (),
) -> Result[Point]:
    """Run a `Search` to its end, one point at a time."""
    search = Search(
        domain, budget=budget, algorithm=algorithm, population=population, seed=seed, start=start
    )
    while points := search.ask():
        search.tell([objective(point) for point in points])
    return search.result
