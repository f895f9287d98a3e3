"""ELBOA beside the other optimizers, on equation 10: the least time plus memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from hushfleet.ckks.compiler import compilation
from hushfleet.ckks.compiler.planning.costs import NOMINAL
from hushfleet.ml.cloud_plan import MAX_SCORE_ERROR
from hushfleet.support import pages
from hushfleet.support.arrays import Floats
from hushfleet_lab import report
from hushfleet_lab.findings import Row, Section
from hushfleet_optim import minimize
from hushfleet_optim.tuner import Goal
from hushfleet_optim.tuner.choices import Choices, Refusal, Variant

POPULATION = 10
_REFUSED = 1e6
# The mean costs of the paper's table 3, for its first data set, in units that it does not give.
_PAPER = {
    "elboa": None,
    "elboa-paper": 2.903,
    "ladybug": 3.148,
    "tunicate": 3.164,
    "eagle": 3.192,
    "hawks": 3.171,
    "random": None,
}
_STATISTICS: dict[str, Callable[[Floats], Any]] = {
    "best": np.min,
    "median": np.median,
    "mean": np.mean,
    "worst": np.max,
    "deviation": np.std,
}


@pages.style()
def compare(stage: nn.Module, latents: Tensor, iterations: int, seeds: int) -> Section:
    task = compilation.prepare(
        module=stage,
        samples=latents,
        batch=1,
        max_error=MAX_SCORE_ERROR,
        input_range=(-1, 1),
        security=128,
        headroom_bits=0,
    )
    choices = Choices([Variant(task, 1)], NOMINAL, NOMINAL)
    goal = Goal("ohem")
    untuned, _ = choices.untuned()

    def cost(point: dict[str, Any]) -> float:
        found = choices.candidate(point)
        if isinstance(found, Refusal):  # ranked last, by how far it is from being secure
            return _REFUSED + found.excess
        return goal.score(found.figures, untuned.figures)

    figure, [axes] = pages.figure(1, height=3.2, side_by_side=True)
    rows: list[Row] = []
    for algorithm, papers in _PAPER.items():
        curves = np.array(
            [
                minimize(
                    cost,
                    choices.space,
                    budget=POPULATION * iterations,
                    algorithm=algorithm,
                    population=POPULATION,
                    seed=seed,
                ).curve
                for seed in range(seeds)
            ]
        )
        middle = np.median(curves, 0)
        ends = curves[curves[:, -1] < _REFUSED, -1]
        axes.plot(np.where(middle < _REFUSED / 2, middle, np.nan), label=algorithm)
        found = {name: float(of(ends)) if len(ends) else None for name, of in _STATISTICS.items()}
        rows.append(
            {
                "optimizer": algorithm,
                "found a plan": len(ends),
                **found,
                "paper's mean, in its units": papers,
            }
        )
    axes.set(xlabel="evaluations", ylabel="median cost", ylim=(0.8, 3))
    return Section(
        "ELBOA and the other optimizers",
        f"Each chooses the cloud stage's CKKS parameters, with a population of {POPULATION} and "
        f"{POPULATION * iterations} evaluations, from {seeds} seeds. The cost is time plus memory "
        "by the tuner's model, where the compiler's own choice is 1. Searches start at random. "
        "elboa-paper is the algorithm as published, and elboa is the product's.",
        rows,
        report.with_legend(figure),
    )
