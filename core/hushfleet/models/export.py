"""A network as weights, as ONNX and as a CKKS plan."""

import io
import warnings

import numpy as np
import safetensors
import safetensors.torch
import torch

from hushfleet.ckks.compiler import compile
from hushfleet.ckks.layout import ceil_power
from hushfleet.ckks.plan import Plan
from hushfleet.errors import IntegrityError
from hushfleet.models.network import Network
from hushfleet.models.settings import Recipe

# Scores are logits, so this moves a probability by at most a quarter of a percentage point.
MAX_SCORE_ERROR = 0.005
HEADROOM_BITS = 2
# Latent values in one request: a full ciphertext at degree 8192.
_REQUEST_VALUES = 4096


def initial_weights(recipe: Recipe) -> bytes:
    with torch.random.fork_rng():
        torch.manual_seed(recipe.training.seed)
        return safetensors.torch.save(Network(recipe).state_dict())


def network_from(recipe: Recipe, weights: bytes) -> Network:
    network = Network(recipe)
    try:
        network.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, safetensors.SafetensorError):
        raise IntegrityError("the weights do not fit the model's shape") from None
    return network.eval()


def device_stage(network: Network) -> bytes:
    data, file = network.recipe.data, io.BytesIO()
    names = ["windows", "latents", "scores"]
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter: it takes a tenth of a second, where the newer one takes several.
        torch.onnx.export(
            network,
            (torch.zeros(2, len(data.channels), data.window),),
            file,  # type: ignore[arg-type]
            input_names=names[:1],
            output_names=names[1:],
            dynamic_axes={name: {0: "window"} for name in names},
            dynamo=False,
        )
    return file.getvalue()


def cloud_plan(network: Network) -> Plan:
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
