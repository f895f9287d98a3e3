"""Compiling, keys, encrypted inference and tuning, at a usual size and at ten times that."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from harness import Row, main
from scaling.costs import TIMES, Cost, call, command, growth

# isort: split
import numpy as np
import torch
from torch import nn

import hushfleet as hf
from hushfleet.ckks.compiler.planning.costs import NOMINAL
from hushfleet_optim import ALGORITHMS, Box, Integer, Space, minimize
from hushfleet_optim.profile import Profile
from hushfleet_optim.tuner import Effort, Goal, tune
from inference import Square, dense

RNG = np.random.default_rng(0)


def convolutions(channels: int = 6, layers: int = 1) -> nn.Module:
    hidden = [nn.Conv1d(channels, channels, 3, padding=2, dilation=2) for _ in range(layers)]
    for layer in hidden:
        layer.weight.data /= 2  # or the bound on ten squares would outgrow every modulus
    return nn.Sequential(
        *(m for layer in hidden for m in (layer, Square())), nn.Conv1d(channels, 3, 1)
    )


def stages(
    module: nn.Module, shape: tuple[int, ...], batch: int = 1, samples: int = 40
) -> dict[str, Cost]:
    """Every public call, in the order in which a user makes them."""
    costs, made = {}, []

    def timed(name: str, work: Callable, *arguments, **options):
        costs[name] = call(lambda: made.append(work(*arguments, **options)))
        return made.pop()

    x, rows = RNG.uniform(-1, 1, (samples, *shape)), RNG.uniform(-1, 1, (batch, *shape))
    plan = timed(
        "compile", hf.compile, module, x, batch=batch, input_range=(-1, 1), headroom_bits=1
    )
    timed("recompile", hf.recompile, plan, module, x)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan")
        timed("save and load", lambda: (plan.save(path), hf.Plan.load(path)))
    key = timed("generate", hf.SecretKey.generate, plan)
    timed("key to bytes and back", lambda: hf.SecretKey.from_bytes(key.to_bytes()))
    keys = timed("evaluation_keys", key.evaluation_keys)
    runner = timed("Runner", hf.Runner, plan, keys)
    timed("rekey", runner.rekey, keys)
    timed("decrypt", key.decrypt, timed("run", runner.run, timed("encrypt", key.encrypt, rows)))
    return costs


# How to run each dimension at n times its usual size, and how much more work ten times is.
# A level of depth adds primes, a key switch grows with their square, and the ring doubles twice.
DIMENSIONS: dict[str, tuple[Callable[[int], dict[str, Cost]], float]] = {
    "500 steps": (lambda n: stages(convolutions(), (6, 500 * n)), TIMES),
    "3 channels": (lambda n: stages(convolutions(3 * n), (3 * n, 100)), TIMES**2),
    "3,000 inputs": (lambda n: stages(dense(3000 * n, 12, 3), (3000 * n,)), TIMES),
    "200 hidden": (lambda n: stages(dense(40, 200 * n, 5), (40,)), TIMES),
    "1 layer": (lambda n: stages(convolutions(2, n), (2, 50)), TIMES**3),
    "batch 3,000": (lambda n: stages(dense(20, 30, 5), (20,), batch=3000 * n), TIMES),
    "10,000 samples": (lambda n: stages(dense(20, 30, 5), (20,), samples=10_000 * n), TIMES),
}


def searches(algorithm: str, variables: int = 10, budget: int = 2000, population: int = 20) -> None:
    space = Space(**{f"x{k}": Integer(0, 99) for k in range(variables)})
    options = {"budget": budget, "algorithm": algorithm, "population": population}
    minimize(lambda x: float(abs(x - 1).sum()), Box(-5, 5, variables), **options)
    minimize(lambda point: abs(sum(point.values()) - 7), space, **options)


def tenfold(name: str, work: Callable[[int], object]) -> Iterator[Row]:
    return growth(name, *(call(functools.partial(work, n)) for n in (1, TIMES)))


def measure(data: Path | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        costs = []
        for frames in (1000, 1000 * TIMES):
            np.savetxt(table := Path(folder, "frames.txt"), RNG.normal(size=(frames, 30)).cumsum(0))
            costs.append(command("lab", "vae", "--quick", "--data", table, "--out", folder))
        yield from growth("lab vae, 1,000 frames", *costs)

    torch.manual_seed(0)
    stages(dense(600, 2, 2), (600,))  # the first compile imports much of torch
    for dimension, (run, needs) in DIMENSIONS.items():
        usual, larger = run(1), run(TIMES)
        for name in usual:
            if larger[name].seconds > 0.05:  # quicker calls are mostly noise
                yield from growth(f"{dimension}, {name}", usual[name], larger[name], needs)

    for option, usual in (("variables", 10), ("budget", 2000), ("population", 20)):
        yield from tenfold(
            f"every optimizer, {option} {usual}",
            lambda n, o=option, u=usual: [searches(name, **{o: u * n}) for name in ALGORITHMS],
        )
    module, x, profile = dense(40, 50, 30, 5), RNG.uniform(-1, 1, (40, 40)), Profile("", NOMINAL)
    yield from tenfold(
        "tune, budget 4,000, without its rehearsals",
        lambda n: tune(module, x, Goal(), Effort(budget=4000 * n, cloud=profile), batch=9),
    )


if __name__ == "__main__":
    main(__doc__, measure)
