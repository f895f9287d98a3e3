import math

import numpy as np
import pytest

import hushfleet as hf
from hushfleet_optim import ALGORITHMS, Box, Choice, Integer, Real, Search, Space, minimize

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def ellipsoid(z):
    return float(z**2 @ np.logspace(0, 2, len(z)))


def rastrigin(z):
    return float(np.sum(z**2 + 10 - 10 * np.cos(2 * np.pi * z)))


def rosenbrock(z):
    return float(np.sum(100 * (z[1:] + 1 - (z[:-1] + 1) ** 2) ** 2 + z[:-1] ** 2))


def median_cost(function, algorithm, shift=4.0):
    """The function is shifted and rotated, so neither the centre nor the axes give it away."""
    costs = []
    for seed in range(7):
        random = np.random.default_rng(seed)
        optimum = random.uniform(-shift, shift, 8)
        turn = np.linalg.qr(random.normal(size=(8, 8)))[0]
        search = Search(Box(-5, 5, 8), budget=1200, algorithm=algorithm, seed=seed)
        while points := search.ask():
            search.tell([function(z) for z in (np.array(points) - optimum) @ turn])
        costs.append(search.result.cost)
    return np.median(costs)


@pytest.mark.parametrize("algorithm", sorted(ALGORITHMS.keys() - {"random"}))
def test_it_beats_random_search_on_a_shifted_and_rotated_bowl(algorithm):
    assert median_cost(ellipsoid, algorithm) < median_cost(ellipsoid, "random")


@pytest.mark.parametrize("function", [ellipsoid, rastrigin, rosenbrock])
def test_the_default_is_far_ahead_of_the_published_one(function):
    assert median_cost(function, "elboa") < median_cost(function, "elboa-paper") / 2


def test_the_default_does_not_need_the_optimum_at_the_centre():
    assert median_cost(ellipsoid, "elboa") < 1
    assert median_cost(ellipsoid, "whale", shift=0) < 1 < median_cost(ellipsoid, "whale")


@every_algorithm
@pytest.mark.parametrize("budget", [1, 7, 333])
def test_a_budget_is_spent_exactly_inside_the_bounds_and_a_seed_repeats(algorithm, budget):
    def run(seed):
        seen = []

        def cost(x):
            seen.append(x)
            return float(x.sum())

        box = Box([1, -3], [2, -3], (3, 2))
        return minimize(cost, box, budget=budget, algorithm=algorithm, seed=seed), np.array(seen)

    result, seen = run(0)
    assert seen.shape == (budget, 3, 2)
    assert ((seen >= [1, -3]) & (seen <= [2, -3])).all()
    assert np.array_equal(result.curve, np.minimum.accumulate([x.sum() for x in seen]))
    assert result.cost == result.best.sum() == result.curve[-1]
    assert np.array_equal(run(0)[1], seen)
    assert not np.array_equal(run(1)[1], seen)


def test_variables_may_be_of_mixed_kinds():
    space = Space(rate=Real(1e-6, 1, log=True), width=Integer(1, 200), act=Choice(["a", "b", None]))

    def cost(p):
        return abs(math.log10(p["rate"]) + 4) + abs(p["width"] - 137) / 20 + (p["act"] is not None)

    best = minimize(cost, space, budget=1000).best
    assert best == {"rate": pytest.approx(1e-4, rel=0.02), "width": 137, "act": None}
    assert type(best["width"]) is int


@every_algorithm
def test_a_finite_space_is_covered_without_repeats(algorithm):
    seen = []

    def cost(point):
        seen.append((point["a"], point["b"]))
        return point["a"]

    minimize(cost, Space(a=Integer(-3, 6), b=Choice("xyz")), budget=999, algorithm=algorithm)
    assert sorted(seen) == [(a, b) for a in range(-3, 7) for b in "xyz"]


@every_algorithm
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("refusal", [math.inf, math.nan])
def test_an_infeasible_point_never_wins(algorithm, refusal):
    def run(cost):
        return minimize(cost, Box(-1, 1, 2), budget=300, algorithm=algorithm)

    assert run(lambda x: x[0] - 1 if x[0] > 0.5 else refusal).best[0] > 0.5
    assert run(lambda x: refusal).cost == math.inf
    assert run(lambda x: 0).cost == 0


@every_algorithm
def test_the_result_is_no_worse_than_the_start(algorithm):
    space, needle = Space(a=Integer(0, 10**6), b=Choice("xyz")), {"a": 31337, "b": "y"}
    found = minimize(lambda p: p != needle, space, budget=50, algorithm=algorithm, start=[needle])
    assert found.best == needle


def test_asking_twice_gives_the_same_points():
    search = Search(Space(a=Real(0, 1)), budget=50)
    assert search.ask() == search.ask()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Search(Box(0, 1), budget=9, algorithm="ant"), "Choose from elboa"),
        (lambda: Search(Box(0, 1), budget=0), "budget must be"),
        (lambda: Search(Box(0, 1), budget=9, population=2), "population must be"),
        (lambda: Search(Box(0, 1), budget=9).tell([1]), "0 points await"),
        (lambda: Search(Box(0, 1), budget=9).result, "nothing has been evaluated"),
        (lambda: Search(Box(0, 1, 3), budget=9, start=[np.zeros(2)]), "shape"),
        (lambda: Search(Space(a=Integer(0, 3)), budget=9, start=[{"a": 4}]), "not among"),
        (lambda: Box(1, 0), "low at most high"),
        (lambda: Real(0, 1, log=True), "above 0"),
        (lambda: Integer(3, 2), "at least one value"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(hf.InputError, match=message):
        mistake()
