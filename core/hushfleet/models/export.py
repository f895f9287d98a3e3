"""A network as weights and as ONNX."""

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
    from hushfleet.models import onnx_graph  # devices train with this module, and have no onnx

    return onnx_graph.device_stage(network)
