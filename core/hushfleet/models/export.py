"""A network as weights and as ONNX."""

import io
import warnings

import safetensors
import safetensors.torch
import torch

from hushfleet.errors import IntegrityError
from hushfleet.models.network import Network
from hushfleet.models.settings import Recipe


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
    names = ["windows", "latents", "scores", "errors"]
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
