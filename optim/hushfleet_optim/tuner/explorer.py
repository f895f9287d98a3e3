"""Searching the choices with the models of cost and noise alone, and no real encryption."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hushfleet.support.arrays import Floats
from hushfleet_optim.search import Result, minimize
from hushfleet_optim.spaces import Space
from hushfleet_optim.tuner.choices import Candidate, Choices, Point, Refusal
from hushfleet_optim.tuner.goal import QUANTITIES, Figures, Goal

POPULATION = 40
_REPORT_EVERY = 5000  # designs, which take about a second
_DEEPENED = 3
_FINALISTS = 3
# Another design is a finalist if it is predicted within this factor of the leader.
_CONTENTION = 1.05
# Ranks come in tiers, and no saving moves a point up one: within the user's limits, secure but
# outside them, and refused. In the lower two, a nearer miss ranks first, which leads a swarm in.
_BREACHED, _REFUSED = 1e3, 1e6
# Quantities outside the goal only break ties.
_TIE_BREAK = 0.002


def rank(goal: Goal, untuned: Figures, candidate: Candidate | Refusal) -> float:
    """What the optimizers minimise: the logarithm of the goal, among plans that keep the limits."""
    if isinstance(candidate, Refusal):
        return _REFUSED + candidate.excess
    figures = candidate.figures
    if breaches := goal.breaches(figures):
        return _BREACHED + sum(math.log(b.needed / b.allowed) for b in breaches)
    others = sum(math.log(of(figures) / of(untuned)) for of in QUANTITIES.values())
    return math.log(goal.score(figures, untuned)) + _TIE_BREAK * others


class Explorer:
    """Runs many searches, and keeps every usable design that any of them finds."""

    def __init__(
        self,
        choices: Choices,
        algorithm: str,
        budget: int,
        seed: int,
        progress: Callable[[str], None],
    ) -> None:
        self._choices = choices
        self._algorithm = algorithm
        self._budget = budget
        self._progress = progress
        self._costed = 0
        self._seeds = np.random.default_rng(seed)
        self.untuned, self._start = choices.untuned()
        self._caution = 1.0
        self._found: dict[Figures, tuple[Point, Candidate]] = {}
        # For each search, its best score so far, or NaN.
        self.surveys: list[Floats] = []
        self.curves: list[tuple[str, Floats]] = []

    @property
    def candidates(self) -> list[Candidate]:
        return [self.untuned, *(candidate for _, candidate in self._found.values())]

    def explore(self, goal: Goal) -> None:
        """Survey every valley, go deeper in the best, and then let one swarm roam them all.

        A lone swarm settles in the first valley where it finds a usable design. The best valley is
        often a smaller ring, where hardly any point is secure.
        """
        valleys = self._choices.valleys(2 * self._start["degree"])
        share = 0.5 / len(valleys)
        surveyed = [(self._search(goal, share, [self._start], v), v) for v in valleys]
        self.surveys = [_scores(result.curve) for result, _ in surveyed]
        surveyed.sort(key=lambda found: found[0].cost)
        # The nearest miss, too: a little more search may bring it inside the secure size.
        missed = [found for found in surveyed[_DEEPENED:] if found[0].cost >= _REFUSED]
        for place, (result, valley) in enumerate([*surveyed[:_DEEPENED], *missed[:1]], 1):
            deeper = self._search(goal, 0.075, [result.best], valley)
            curve = _scores(np.concatenate([result.curve, deeper.curve]))
            self.curves.append((f"valley {place}, degree {valley['degree']}", curve))
        for end in ("cloud-time", "bytes"):  # of the front
            self._roam(f"for {end} alone", replace(goal, least=end), 0.05)
        self._roam("all valleys", goal, 0.1)

    def correct(self, goal: Goal, excess_noise: float) -> None:
        """Search again, after a rehearsal showed that the models were too hopeful."""
        starts = self._best_points(goal)
        self._caution *= excess_noise
        self._found = {}
        self.curves.append(("corrected", _scores(self._search(goal, 0.2, starts, {}).curve)))

    def leaders(self, goal: Goal, to_beat: float) -> list[Candidate]:
        """The best candidate, and any of another shape that is close behind it."""
        best = [c for _, c in self._best_of_each_shape(goal) if not goal.breaches(c.figures)]
        scores = [goal.score(candidate.figures, self.untuned.figures) for candidate in best]
        return [
            candidate
            for candidate, score in zip(best[:_FINALISTS], scores, strict=False)
            if score < to_beat and score <= _CONTENTION * scores[0]
        ]

    def _roam(self, name: str, goal: Goal, share: float) -> None:
        """Search all valleys at once, from the best points so far."""
        result = self._search(goal, share, self._best_points(goal), {})
        self.curves.append((name, _scores(result.curve)))

    def _search(
        self, goal: Goal, share: float, starts: list[Point], fixed: Mapping[str, int]
    ) -> Result[dict[str, Any]]:
        """Search with some variables fixed, for this share of the budget."""

        def cost(part: dict[str, Any]) -> float:
            point = {**part, **fixed}
            candidate = self._choices.candidate(point, self._caution)
            if isinstance(candidate, Candidate):
                self._found.setdefault(candidate.figures, (point, candidate))
            self._costed += 1
            if self._costed % _REPORT_EVERY == 0:
                self._progress(f"  {self._costed:,} designs costed, {len(self._found):,} usable")
            return rank(goal, self.untuned.figures, candidate)

        free = {name: v for name, v in self._choices.space.variables.items() if name not in fixed}
        return minimize(
            cost,
            Space(**free),
            budget=max(int(share * self._budget), len(starts), 1),
            algorithm=self._algorithm,
            population=POPULATION,
            seed=int(self._seeds.integers(2**63)),
            start=[{name: start[name] for name in free} for start in starts],
        )

    def _best_points(self, goal: Goal) -> list[Point]:
        return [point for point, _ in self._best_of_each_shape(goal)[: POPULATION // 4]]

    def _best_of_each_shape(self, goal: Goal) -> list[tuple[Point, Candidate]]:
        """Return the best design of each variant, ring, packing and list of levels, best first.

        Designs of one shape do nearly the same work, so a rehearsal cannot tell them apart.
        """
        shapes: dict[object, tuple[Point, Candidate]] = {}
        untuned = self.untuned.figures
        for point, found in sorted(self._found.values(), key=lambda f: rank(goal, untuned, f[1])):
            contract = found.design.contract
            levels = [s.level for s in found.design.stages]
            packing = contract.lanes, contract.request.packing, contract.reply.packing
            shape = found.variant, contract.parameters.degree, *packing, *levels
            shapes.setdefault(shape, (point, found))
        return list(shapes.values())


def _scores(ranks: Floats) -> Floats:
    """Turn ranks into the goal's values, with NaN for designs that cannot be used."""
    return np.asarray(np.exp(np.where(ranks < _BREACHED, ranks, np.nan)))
