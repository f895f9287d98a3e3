"""The cloud's side: CKKS inside ABE, and the paper's round trips for exact ReLU (section 5.3).

The service never uses round trips. They need the device online, and a cloud that sees what comes
back from ciphertexts of its own choosing can work out the device's key.
"""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import hushfleet as hf
from hushfleet.ml.cloud_plan import MAX_SCORE_ERROR
from hushfleet_lab.findings import timed

POLICY = "role:compute"
_LAYER_ERROR = 1e-3
_MARGIN = 2  # a layer's inputs may be this many times the largest seen in training


@dataclass
class Traffic:
    trips: int = 0
    bytes: int = 0
    seconds: float = 0


class Remote(nn.Module):
    """A module that runs in the cloud. Each call is one round trip."""

    def __init__(self, plan: hf.Plan, traffic: Traffic) -> None:
        super().__init__()
        self.plan = plan
        self.traffic = traffic
        self.key = hf.SecretKey.generate(plan)
        self.runner = hf.Runner(plan, self.key.evaluation_keys())
        authority = hf.Authority.create()
        self.public = authority.public
        self.cloud_key = authority.issue([POLICY])

    def forward(self, x: Tensor) -> Tensor:
        request = self.plan.contract.request
        rows = x.detach().double().clamp(request.low, request.high)
        parts, seconds = timed(lambda: [*map(self._ask, rows.split(self.plan.contract.batch))])
        self.traffic.trips += 1
        self.traffic.seconds += seconds
        return torch.cat(parts)

    def _ask(self, rows: Tensor) -> Tensor:
        sealed = hf.seal(self.key.encrypt(rows.numpy()), POLICY, self.public)
        reply = self.runner.run(hf.unseal(sealed, self.cloud_key))
        self.traffic.bytes += len(sealed) + len(reply)
        return torch.from_numpy(self.key.decrypt(reply).astype(np.float32))


def polynomial(stage: nn.Module, latents: Tensor, batch: int, traffic: Traffic) -> Remote:
    """The product's way: the whole cloud stage in one trip."""
    plan = hf.compile(stage, latents, batch=batch, max_error=MAX_SCORE_ERROR, input_range=(-1, 1))
    return Remote(plan, traffic)


@torch.no_grad()
def assisted(module: nn.Module, samples: Tensor, batch: int, traffic: Traffic) -> nn.Module:
    """A copy whose convolutions and dense layers run on ciphertext, and the rest on the client."""
    module = copy.deepcopy(module)
    layers = {n: m for n, m in module.named_modules() if isinstance(m, nn.Conv1d | nn.Linear)}
    inputs: dict[nn.Module, Tensor] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda seen, given: inputs.update({seen: given[0]}))
        for layer in layers.values()
    ]
    module(samples)
    for hook in hooks:
        hook.remove()
    for name, layer in layers.items():
        reach = _MARGIN * float(inputs[layer].abs().max())
        plan = hf.compile(
            nn.Sequential(layer),
            inputs[layer],
            batch=batch,
            max_error=_LAYER_ERROR,
            input_range=(-reach, reach),
        )
        module.set_submodule(name, Remote(plan, traffic))
    return module
