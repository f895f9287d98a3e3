"""A network's cloud stage as a CKKS plan."""

import dataclasses
import math

import numpy as np

from hushfleet.ckks.compiler import compilation
from hushfleet.ckks.layout import MAX_VALUES, ceil_power
from hushfleet.ckks.plan import Plan
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.config import JobConfig
from hushfleet.support.arrays import Floats

# Scores are logits, so this moves a probability by at most half a percentage point.
MAX_SCORE_ERROR = 0.01
# Retrained weights may give larger scores.
SPARE_BITS = 10
# Weights whose bound is already large get fewer, down to this many, so that replies need room for
# no more than 2^13. The few bits beyond that would take two more primes, and twice the time.
_FEWEST_SPARE_BITS, _CAPACITY_BITS = 4, 13
# This many of the spare bits also buy precision. A table's cloud stage has little to learn at
# first, so retraining multiplies its gains, and it sends few enough requests to pay for more.
_RETRAINING_BITS = 2
_RETRAINING_BITS_OF_A_TABLE = 7
# Latent values in one request: a full ciphertext at degree 8192.
_REQUEST_VALUES = 4096
# Each halving of a request takes one more key, and half a bit of every request's modulus.
_MOST_HALVINGS = 3


def compile_like(earlier: Plan, network: Network) -> Plan:
    """Compile a new plan with an earlier one's security, error and request length."""
    windows = min(earlier.contract.reply.shape[-1], most_windows(network.job_config))
    security = earlier.contract.parameters.security
    return prepare(network, windows, earlier.max_error, security).solution.plan


def recompile_stage(plan: Plan, network: Network) -> Plan:
    """Compile this network's cloud stage so that it takes an earlier plan's keys and requests."""
    return compilation.recompile(plan, network.cloud, latent_samples(*plan.contract.request.shape))


def compile_stage(network: Network) -> Plan:
    """Compile the cloud stage with the default security, error and request length."""
    return prepare(network, usual_windows(network.job_config)).solution.plan


def prepare(
    network: Network, windows: int, max_error: float = MAX_SCORE_ERROR, security: int = 128
) -> compilation.Compilation:
    """Trace the cloud stage for requests of this many windows, ready to be solved or tuned."""
    samples = latent_samples(network.job_config.model.latent, network.job_config.context + windows)
    bits = _RETRAINING_BITS if network.job_config.data.window > 1 else _RETRAINING_BITS_OF_A_TABLE
    task = compilation.prepare(
        network.cloud,
        samples,
        batch=1,
        max_error=max_error,
        input_range=(-1, 1),
        security=security,
        headroom_bits=bits,
    )
    halvings = _halvings(network.job_config, windows)
    affordable = _CAPACITY_BITS - math.log2(max(task.traced.bounds[-1].max(), 1))
    spare = min(max(affordable, _FEWEST_SPARE_BITS, bits), SPARE_BITS)
    return dataclasses.replace(task, range_bits=spare - bits, streams=True, halvings=halvings)


def _halvings(job_config: JobConfig, windows: int) -> int:
    """Return how many times a request may be halved, and still be at most half context."""
    pitch = ceil_power(job_config.context + windows)
    shortest = max(ceil_power(2 * job_config.context + 2), pitch >> _MOST_HALVINGS)
    return max(0, (pitch // shortest).bit_length() - 1)


def usual_windows(job_config: JobConfig) -> int:
    """Return how many windows a request answers: it is full, and at most half context."""
    steps = _REQUEST_VALUES // ceil_power(job_config.model.latent)
    return max(steps, ceil_power(2 * job_config.context + 2)) - job_config.context


def most_windows(job_config: JobConfig) -> int:
    """Return the windows of a request with twice the usual steps, or as many as one can hold."""
    twice_usual = 2 * (usual_windows(job_config) + job_config.context)
    steps = min(twice_usual, MAX_VALUES // job_config.model.latent)
    return steps - job_config.context


def latent_samples(width: int, steps: int) -> Floats:
    """Return made-up latents that are random, switching or steady. The owner has no real ones."""
    rng = np.random.default_rng(0)
    return np.array(
        [
            np.tanh(rng.normal(0, spread, (width, steps))).repeat(held, axis=1)[:, :steps]
            for held in (1, 4, 16, 32)
            for spread in (0.5, 1, 2, 8)
        ]
    )
