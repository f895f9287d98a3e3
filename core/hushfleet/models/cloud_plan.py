"""A network's cloud stage as a CKKS plan."""

import numpy as np

from hushfleet.ckks.compiler import compile
from hushfleet.ckks.layout import ceil_power
from hushfleet.ckks.plan import Plan
from hushfleet.models.network import Network

# Scores are logits, so this moves a probability by at most a quarter of a percentage point.
MAX_SCORE_ERROR = 0.005
HEADROOM_BITS = 2
# Latent values in one request: a full ciphertext at degree 8192.
_REQUEST_VALUES = 4096


def compile_stage(network: Network) -> Plan:
    """The owner has no latents, so the samples cover their range: steady, switching and random."""
    recipe, rng = network.recipe, np.random.default_rng(0)
    width = recipe.model.latent
    steps = max(_REQUEST_VALUES // ceil_power(width), ceil_power(2 * recipe.context + 2))
    samples = [
        np.tanh(rng.normal(0, spread, (width, steps))).repeat(held, axis=1)[:, :steps]
        for held in (1, 4, 16, 32)
        for spread in (0.5, 1, 2, 8)
    ]
    return compile(
        network.cloud,
        np.array(samples),
        max_error=MAX_SCORE_ERROR,
        input_range=(-1, 1),
        headroom_bits=HEADROOM_BITS,
    )
