"""How much noise each node of a circuit can bear, and how large its output can get."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from hushfleet.ckks.circuit import Affine, Circuit, Product, apply, chunks, evaluate, sources
from hushfleet.support.arrays import Floats

HARD_SAMPLES = 4
PROBES = 8
# The error allowed is this many standard deviations of the total noise, on the hardest input.
MARGIN = 4.0
# And this many, for noise that a bound on overflow must cover.
CERTAINTY = 16.0
_HALVINGS = 12
# Weights and outputs are doubles. An output so large that max_error is less than this share of it
# is held to that share.
RELATIVE_FLOOR = 2.0**-36


@dataclass(frozen=True)
class NoiseBudget:
    """How much noise each node may take, and how large the values get."""

    tolerance: list[float]  # for each node, the standard deviation that one source of noise may add
    weight_tolerance: list[float]  # the same, for an affine node's sum before it is rescaled
    magnitude: list[float]  # the root mean square of its values, on the hardest input
    output_bound: float  # for any input in the domain, noise included


@dataclass(frozen=True)
class HardInputs:
    """The inputs that noise is planned for, and that trials use in this order."""

    rows: Floats
    allowances: Floats  # for each, how many times the planned error it may have

    @classmethod
    def of(cls, circuit: Circuit, extremes: Floats, samples: Floats, headroom: float = 1) -> Self:
        """Take a domain's extremes, which may use up the headroom, and the hardest samples."""
        extremes = _hardest(circuit, extremes, len(extremes))
        samples = _hardest(circuit, samples, HARD_SAMPLES)
        rows = np.concatenate([extremes[:2], samples[:1], extremes[2:], samples[1:]])
        counts = 2, 1, len(extremes) - 2, len(samples) - 1
        return cls(rows, np.repeat([headroom, 1.0, headroom, 1.0], counts))


def _hardest(circuit: Circuit, samples: Floats, count: int) -> Floats:
    """The samples that drive some node furthest. Products amplify noise most on those."""
    power = np.hstack([[(v**2).mean(0) for v in evaluate(circuit, x)] for x in chunks(samples)])
    share = power / np.maximum(power.max(1, keepdims=True), np.finfo(float).tiny)
    return samples[np.argsort(-share.sum(0))[:count]]


def leniency(outputs: Floats, max_error: float) -> Floats:
    """[value, sample] -> for each sample, how many times max_error its outputs may be off."""
    return np.asarray(np.maximum(RELATIVE_FLOOR * np.abs(outputs).max(0) / max_error, 1))


def analyse(
    circuit: Circuit, bounds: list[Floats], inputs: HardInputs, max_error: float
) -> NoiseBudget:
    """Work out the noise that each node may take, for these inputs to stay within max_error.

    Each source of noise gets an equal share of the error, which takes the fewest bits in all.
    """
    values = evaluate(circuit, inputs.rows.repeat(PROBES, axis=0))
    lenient = leniency(values[-1], max_error) * inputs.allowances.repeat(PROBES)
    noise_sources = sum(2 if isinstance(node, Affine) else 1 for node in circuit)
    share = max_error / MARGIN / noise_sources**0.5
    magnitude = [
        float(max(np.sqrt((v**2).mean(0).max()), bound.max() * 2**-12, 2**-20))
        for v, bound in zip(values, bounds, strict=True)
    ]
    rng = np.random.default_rng(0)
    tolerance = []
    for index in range(len(circuit)):
        # Products make the response nonlinear, so measure it near the level that will be allowed.
        level = max(magnitude[index], 1) * 2**-8
        while (response := _response(circuit, values, index, level, rng, lenient)) > 16 * share:
            level *= max(share / response, 2**-10)
        tolerance.append(level * share / max(response, share))
    bound = output_bound(circuit, bounds, tolerance, magnitude)
    # Noise that no sample feels can still be squared again and again in the bound. Halving it
    # takes up to a bit at each node, so do that while the bound gives back a good part of those.
    for _ in range(_HALVINGS):
        tighter = [min(each, max(tolerance) / 2) for each in tolerance]
        smaller = output_bound(circuit, bounds, tighter, magnitude)
        if math.isfinite(bound) and math.log2(bound / smaller) <= len(circuit) / 4:
            break
        tolerance, bound = tighter, smaller
    return NoiseBudget(
        tolerance=tolerance, weight_tolerance=tolerance, magnitude=magnitude, output_bound=bound
    )


@np.errstate(over="ignore")  # noise that overflows is too much, and less is tried
def _response(
    circuit: Circuit,
    values: list[Floats],
    index: int,
    level: float,
    rng: np.random.Generator,
    lenient: Floats,
) -> float:
    """The largest standard deviation of an output, when one node takes white noise."""
    noisy = list(values)
    changed = {index}
    noisy[index] = values[index] + level * rng.choice([-1.0, 1.0], values[index].shape)
    for later, node in enumerate(circuit):
        if changed.intersection(sources(node)):
            noisy[later] = apply(node, noisy)
            changed.add(later)
    errors = (noisy[-1] - values[-1]) / lenient
    return float(np.sqrt((errors**2).reshape(-1, PROBES).mean(1).max()))


@np.errstate(over="ignore")  # an infinite bound fits no modulus, and the planner says where
def output_bound(
    circuit: Circuit, bounds: list[Floats], tolerance: list[float], magnitude: list[float]
) -> float:
    """Return a bound on the output's magnitude, noise included, for any input in range.

    Only the output can overflow: all before it is exact modulo the primes, however large.
    """
    slack: list[Floats] = []
    for index, node in enumerate(circuit):
        own = np.full(node.layout.size, CERTAINTY * tolerance[index])
        if isinstance(node, Product):
            a, b = node.left, node.right
            own += bounds[a] * slack[b] + bounds[b] * slack[a] + slack[a] * slack[b]
        elif isinstance(node, Affine):
            # Rounded weights err in proportion to what they multiply.
            own *= 1 + max((bounds[s] + slack[s]).max() / magnitude[s] for s in node.terms)
            own += sum(abs(matrix) @ slack[s] for s, matrix in node.terms.items())
        slack.append(own)
    return float((bounds[-1] + slack[-1]).max())
