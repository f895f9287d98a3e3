"""A network's cloud stage as a CKKS plan."""

from pathlib import Path

import numpy as np

from hushfleet.arrays import Floats
from hushfleet.ckks.compiler import compile, recompile
from hushfleet.ckks.layout import ceil_power
from hushfleet.ckks.plan import Plan
from hushfleet.models.network import Network

# Scores are logits, so this moves a probability by at most a quarter of a percentage point.
MAX_SCORE_ERROR = 0.005
HEADROOM_BITS = 2
# Latent values in one request: a full ciphertext at degree 8192.
_REQUEST_VALUES = 4096


def for_release(owner_folder: Path, network: Network) -> Plan:
    return compile_stage(network)


def recompile_stage(plan: Plan, network: Network) -> Plan:
    """The same keys and requests, with this network's cloud stage."""
    return recompile(plan, network.cloud, latent_samples(*plan.contract.request.shape))


def compile_stage(network: Network) -> Plan:
    recipe = network.recipe
    width = recipe.model.latent
    steps = max(_REQUEST_VALUES // ceil_power(width), ceil_power(2 * recipe.context + 2))
    return compile(
        network.cloud,
        latent_samples(width, steps),
        max_error=MAX_SCORE_ERROR,
        input_range=(-1, 1),
        headroom_bits=HEADROOM_BITS,
    )


def latent_samples(width: int, steps: int) -> Floats:
    """The owner has no latents, so these cover their range: steady, switching and random."""
    rng = np.random.default_rng(0)
    return np.array(
        [
            np.tanh(rng.normal(0, spread, (width, steps))).repeat(held, axis=1)[:, :steps]
            for held in (1, 4, 16, 32)
            for spread in (0.5, 1, 2, 8)
        ]
    )
