"""The search itself: calibrate, explore on the models, and rehearse the finalists for real."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hushfleet.arrays import Floats
from hushfleet.ckks import compiler
from hushfleet.ckks.plan import Plan
from hushfleet.errors import CompileError
from hushfleet_optim import profile
from hushfleet_optim.algorithms import DEFAULT
from hushfleet_optim.profile import Profile
from hushfleet_optim.rehearsal import rehearse
from hushfleet_optim.search import Search, minimize
from hushfleet_optim.spaces import Box
from hushfleet_optim.tuner.choices import Candidate, Choices, Point, Variant
from hushfleet_optim.tuner.goal import QUANTITIES, Figures, Goal, Unmet, round_up

POPULATION = 40
_ROUNDS, _FINALISTS = 4, 3
# A rival is rehearsed if it is predicted within this factor of the leader: the model's own error.
_CONTENTION = 1.1
# A candidate that breaks one of the user's limits ranks after all that keep them.
BREACHED = 1e3
# Quantities outside the goal only break ties.
_TIE_BREAK = 0.002
# Times vary from run to run, so a delay that is offered as feasible has this much to spare.
_SPARE_TIME = 1.25


@dataclass(frozen=True)
class Effort:
    algorithm: str = DEFAULT
    budget: int = 20_000  # designs to cost
    seed: int = 0  # of the search. Keys and noise never come from it.
    device: Profile | None = None  # by default, this machine
    cloud: Profile | None = None  # a profile of this machine, to save taking another
    progress: Callable[[str], None] = field(default=lambda _: None, repr=False)

    def __post_init__(self) -> None:
        Search(Box(0, 1), budget=self.budget, algorithm=self.algorithm, seed=self.seed)  # checks


@dataclass(frozen=True)
class Finalist:
    plan: Plan
    split: int  # layers that run on the device, before encryption
    predicted: Figures
    measured: Figures  # with another device's profile, its time stays a prediction
    noise: float  # the largest error that encryption added
    noise_allowed: float


@dataclass(frozen=True)
class Tuned:
    goal: Goal
    best: Finalist
    untuned: Finalist  # what `compile` chooses
    finalists: list[Finalist]
    curves: dict[str, Floats]  # for each search: its best score so far, or NaN
    explored: list[Figures]
    device: str

    @property
    def plan(self) -> Plan:
        return self.best.plan

    @property
    def score(self) -> float:
        """The goal as measured, where the untuned plan's is 1."""
        return self.goal.score(self.best.measured, self.untuned.measured)


def rank(goal: Goal, untuned: Figures, candidate: Candidate | None) -> float:
    """What the optimizers minimise: the logarithm of the goal, among plans that keep the limits."""
    if candidate is None:
        return math.inf
    figures = candidate.figures
    if breaches := goal.breaches(figures):
        return BREACHED + sum(math.log(b.needed / b.allowed) for b in breaches)
    others = sum(math.log(of(figures) / of(untuned)) for of in QUANTITIES.values())
    return math.log(goal.score(figures, untuned)) + _TIE_BREAK * others


def run(variants: Sequence[Variant], goal: Goal, effort: Effort) -> Tuned:
    """The first variant is the model as `compile` would take it."""
    effort.progress("Timing this machine")
    cloud = effort.cloud or profile.measure()
    device = effort.device or cloud
    choices = Choices(variants, cloud.costs, device.costs)
    baseline, start = choices.untuned()
    untuned = _rehearsed(baseline, effort)
    explorer = _Explorer(choices, baseline.figures, effort, start)

    def merit(finalist: Finalist) -> float:
        """A few timings are noisy, so the prediction keeps half of the say."""
        predicted = goal.score(finalist.predicted, untuned.predicted)
        return predicted * goal.score(finalist.measured, untuned.measured)

    effort.progress(f"Searching {effort.budget:,} designs with {effort.algorithm}")
    explorer.explore(goal)
    passed = [] if goal.breaches(untuned.measured) else [untuned]
    finalists: list[Finalist] = []
    limits = goal
    for _ in range(_ROUNDS):
        leaders = explorer.leaders(limits, 1 if passed else math.inf)
        if leaders:
            effort.progress(f"Trying {len(leaders)} of them under real encryption")
        tried = [_rehearsed(candidate, effort) for candidate in leaders]
        finalists += tried
        quiet = [f for f in tried if f.noise <= f.noise_allowed]
        passed += (kept := [f for f in quiet if not goal.breaches(f.measured)])
        if kept or not tried:
            break
        # The models were too hopeful here. Correct them by what was measured, and look again.
        leader = tried[0]
        if goal.max_delay_s and goal.delay_s(leader.measured) > goal.max_delay_s:
            late_s = goal.delay_s(leader.measured) - goal.delay_s(leader.predicted)
            limits = replace(goal, max_delay_s=max(goal.max_delay_s - late_s, 1e-9))
        explorer.correct(limits, max(1, 1.15 * leader.noise / leader.noise_allowed))
    if not passed:
        raise _failure(goal, [baseline, *explorer.candidates], [untuned, *finalists])
    best = min(passed, key=merit)
    explored = [candidate.figures for candidate in explorer.candidates]
    return Tuned(goal, best, untuned, finalists, explorer.curves, explored, device.machine)


class _Explorer:
    """Searches that share their findings."""

    def __init__(self, choices: Choices, untuned: Figures, effort: Effort, start: Point) -> None:
        self._choices, self._untuned, self._effort = choices, untuned, effort
        self._start, self._caution = dict(start), 1.0
        self._found: dict[Figures, tuple[dict[str, Any], Candidate]] = {}
        self.curves: dict[str, Floats] = {}

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for _, candidate in self._found.values()]

    def explore(self, goal: Goal) -> None:
        """Ring degrees and packings make separate valleys, so several swarms start apart.

        Two of them seek the ends of the front between time and bytes.
        """
        self._search("from the untuned plan", goal, 1 / 4, [self._start])
        self._search("from random plans", goal, 1 / 4, [])
        for end in ("cloud-time", "bytes"):
            self._search(f"for {end} alone", replace(goal, least=end), 1 / 8, [self._start])
        self._search("from the best so far", goal, 1 / 4, self._best_points(goal))

    def correct(self, goal: Goal, excess_noise: float) -> None:
        starts = self._best_points(goal)
        self._caution *= excess_noise
        self._found = {}
        self._search(f"after correction {len(self.curves) - 4}", goal, 1 / 4, starts)

    def leaders(self, goal: Goal, to_beat: float) -> list[Candidate]:
        """The best candidate, and any of another shape that is close behind it."""
        best = [c for _, c in self._best_of_each_shape(goal) if not goal.breaches(c.figures)]
        scores = [goal.score(candidate.figures, self._untuned) for candidate in best]
        return [
            candidate
            for candidate, score in zip(best[:_FINALISTS], scores, strict=False)
            if score < to_beat and score <= _CONTENTION * scores[0]
        ]

    def _search(self, name: str, goal: Goal, share: float, start: list[dict[str, Any]]) -> None:
        def cost(point: dict[str, Any]) -> float:
            if candidate := self._choices.candidate(point, self._caution):
                self._found.setdefault(candidate.figures, (point, candidate))
            return rank(goal, self._untuned, candidate)

        curve = minimize(
            cost,
            self._choices.space,
            budget=max(int(share * self._effort.budget), len(start), 1),
            algorithm=self._effort.algorithm,
            population=POPULATION,
            seed=self._effort.seed * 100 + len(self.curves),
            start=start,
        ).curve
        self.curves[name] = np.exp(np.where(curve < BREACHED, curve, np.nan))

    def _best_points(self, goal: Goal) -> list[dict[str, Any]]:
        return [point for point, _ in self._best_of_each_shape(goal)[: POPULATION // 4]]

    def _best_of_each_shape(self, goal: Goal) -> list[tuple[dict[str, Any], Candidate]]:
        """Designs of one shape do nearly the same work, so a rehearsal cannot tell them apart."""
        shapes: dict[object, tuple[dict[str, Any], Candidate]] = {}
        for found in sorted(self._found.values(), key=lambda f: rank(goal, self._untuned, f[1])):
            contract, stages = found[1].design.contract, found[1].design.stages
            packing = contract.lanes, contract.request.spread, contract.reply.sheets
            levels = tuple(stage.level for stage in stages)
            shapes.setdefault(
                (found[1].variant, contract.parameters.degree, packing, levels), found
            )
        return list(shapes.values())


def _rehearsed(candidate: Candidate, effort: Effort) -> Finalist:
    variant, plan, predicted = candidate.variant, candidate.plan, candidate.figures
    trial = rehearse(plan, variant.task.samples)
    device_ms = predicted.device_ms if effort.device else variant.plain_ms + trial.encrypt_ms
    measured = replace(predicted, cloud_ms=trial.run_ms, device_ms=device_ms)
    allowed = compiler.TRIAL_SHARE * variant.task.target
    return Finalist(plan, variant.split, predicted, measured, trial.error, allowed)


def _failure(goal: Goal, candidates: list[Candidate], tried: list[Finalist]) -> CompileError:
    """Name as few limits as possible, with values that one plan meets together."""
    if all(f.noise > f.noise_allowed for f in tried[1:]) and tried[1:]:
        return CompileError("no plan within the limits held max_error in trials", "Raise it.")
    slower = _SPARE_TIME * max(1, *(f.measured.cloud_ms / f.predicted.cloud_ms for f in tried))
    cautious = (
        replace(f, cloud_ms=slower * f.cloud_ms, device_ms=slower * f.device_ms)
        for f in (candidate.figures for candidate in candidates)
    )
    nearest = min(
        filter(None, map(goal.breaches, cautious)),
        key=lambda some: (len(some), math.prod(b.needed / b.allowed for b in some)),
    )
    return Unmet(*(replace(breach, needed=round_up(breach.needed)) for breach in nearest))
