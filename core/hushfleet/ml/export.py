"""A network as weights and as ONNX."""

import safetensors
import safetensors.torch
import torch

from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.config import JobConfig
from hushfleet.support.errors import IntegrityError


def initial_weights(job_config: JobConfig) -> bytes:
    """Return a job's first weights, which depend only on its config, as safetensors."""
    with torch.random.fork_rng():
        torch.manual_seed(job_config.training.seed)
        return safetensors.torch.save(Network(job_config).state_dict())


def network_from(job_config: JobConfig, weights: bytes) -> Network:
    network = Network(job_config)
    try:
        network.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, safetensors.SafetensorError):
        raise IntegrityError("the weights do not fit the model's shape") from None
    return network.eval()


def device_stage(network: Network) -> bytes:
    """Return the encoder and the head as one ONNX model."""
    from hushfleet.ml.acc_dtcn import onnx_graph  # devices train with this module, and have no onnx

    return onnx_graph.device_stage(network)
