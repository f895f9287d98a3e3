"""Building the model that a job names, from its weights or afresh, and exporting it."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from hushfleet.ml import weights as stored
from hushfleet.ml.acc_dtcn.ensemble import Ensemble
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.adapter import Adapter
from hushfleet.ml.config import JobConfig
from hushfleet.ml.forecaster import Forecaster
from hushfleet.ml.graph.interpreter import GraphModule
from hushfleet.ml.onnx_export import probe_windows
from hushfleet.ml.question import Question, encoders_config
from hushfleet.ml.split_model import SplitModel
from hushfleet.support.errors import CompileError, IntegrityError

# Where the Mersenne Twister's 624 words lie in the state of PyTorch's generator, as 64-bit words.
_TWISTER = slice(3, 3 + 624)
_ONNX_TOLERANCE = 2e-3


def build(job_config: JobConfig, module: Mapping[str, Tensor] | None = None) -> SplitModel:
    """Return a job's model with random weights, around a user's captured module if it has one."""
    if job_config.model.encoder:
        return Question(job_config, build(encoders_config(job_config), module))
    if job_config.model.module:
        graph = GraphModule(job_config, module or {})
        return Adapter(job_config, graph, graph.hidden_width)
    if job_config.data.forecast:
        forecaster = Forecaster(job_config)
        return Adapter(job_config, forecaster, forecaster.hidden_width)
    return Ensemble(job_config) if job_config.model.features else Network(job_config)


@contextlib.contextmanager
def drawing_from(seed: int, secret: bytes = b"") -> Iterator[None]:
    """Make PyTorch's random numbers follow from a seed and, if there is one, a secret.

    A seed has only 32 bits, which could be searched, so a secret fills the generator's whole state.
    """
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        if secret:
            state = torch.get_rng_state()
            words = state.numpy().view(np.uint64)[_TWISTER]
            stream = hashlib.shake_256(b"first weights" + secret + seed.to_bytes(8))
            words[:] = np.frombuffer(stream.digest(4 * len(words)), "<u4")
            torch.set_rng_state(state)
        yield


def initial_weights(
    job_config: JobConfig, secret: bytes = b"", module: Mapping[str, Tensor] | None = None
) -> bytes:
    """Return a job's first weights as safetensors.

    The cloud will see the cloud stage's, so those follow from the seed alone, and tell it nothing
    of the generator that drew the rest.
    """
    with drawing_from(job_config.training.seed):
        public = build(job_config, module)
    with drawing_from(job_config.training.seed, secret):
        model = build(job_config, module)
    model.cloud = public.cloud
    model.copy_head_to_cloud()
    return weights_of(model)


def weights_of(model: SplitModel) -> bytes:
    return safetensors.torch.save({n: t.contiguous() for n, t in model.state_dict().items()})


def module_in(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the part of a model's tensors that is a user's captured module."""
    named = [(name.removeprefix(stored.FROZEN), tensor) for name, tensor in tensors.items()]
    return {n.removeprefix(stored.MODULE): t for n, t in named if n.startswith(stored.MODULE)}


def network_from(job_config: JobConfig, weights: bytes) -> SplitModel:
    try:
        tensors = safetensors.torch.load(weights)
        with torch.random.fork_rng():
            network = build(job_config, module_in(tensors))
        network.load_state_dict(tensors)
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        raise IntegrityError("the weights do not fit the model's shape") from None
    return network.eval()


@torch.no_grad()
def device_stage(network: SplitModel) -> bytes:
    """Return the device stage as ONNX, having checked that it answers as PyTorch does."""
    from hushfleet.ml.device_stage import DeviceStage  # a device that trains does not load it

    exported = network.eval().to_onnx()
    windows = probe_windows(network.job_config.data)
    try:
        stage = DeviceStage(exported)
        found = [stage(some.numpy()) for some in (windows, windows[:1])]
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise CompileError(f"the device stage does not run as ONNX: {error}") from None
    for outputs in found:
        for ours, theirs in zip(outputs, network.device_stage(windows), strict=True):
            expected = theirs[: len(ours)].numpy()
            allowed = _ONNX_TOLERANCE * max(1, np.abs(expected).max())
            if not (error_size := np.abs(ours - expected).max()) <= allowed:
                raise CompileError(f"the device stage's ONNX is off from PyTorch by {error_size:g}")
    return exported
