"""Fixed models for timing encrypted inference. Each function returns (module, samples, options)."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Block(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.linear = nn.Conv1d(16, 16, 4, dilation=dilation, groups=16)
        self.inner = nn.Conv1d(16, 16, 4, dilation=dilation)
        self.outer = nn.Conv1d(16, 16, 1)

    def forward(self, x):
        return self.linear(x) + self.outer(self.inner(x) ** 2)


def record():
    """The cloud stage that the demo of version 0.1.0 trained, on one record: 241 windows."""
    module = nn.Sequential(Block(1), Block(4), nn.Conv1d(16, 7, 1))
    weights = Path(__file__).with_name("shoulder_cloud_stage.safetensors")
    module.load_state_dict(safetensors.torch.load_file(weights))
    rng = np.random.default_rng(0)
    samples = [
        np.tanh(rng.normal(0, spread, (16, 256))).repeat(held, axis=1)[:, :256]
        for held in (1, 4, 16, 32)
        for spread in (0.5, 1, 2, 8)
    ]
    options = {"max_error": 0.01, "input_range": (-1, 1), "headroom_bits": 2}
    return module.eval(), torch.tensor(np.array(samples)).float(), options


def _on_digits(*layers):
    """Untrained weights, and sparse 28 x 28 inputs scaled as MNIST usually is."""
    samples = (torch.rand(64, 1, 28, 28) < 0.15) * torch.rand(64, 1, 28, 28) * 3.2 - 0.42
    return nn.Sequential(*layers).eval(), samples, {"max_error": 0.002}


# The three shapes in which Orion (Ebel, Garimella and Reagen) reports its MNIST results.
def mlp():
    torch.manual_seed(0)
    hidden = nn.Linear(784, 128), Square(), nn.Linear(128, 128), Square()
    return _on_digits(nn.Flatten(), *hidden, nn.Linear(128, 10))


def lola():
    torch.manual_seed(0)
    features = nn.Conv2d(1, 5, 2, 2), Square(), nn.Flatten()
    return _on_digits(*features, nn.Linear(980, 100), Square(), nn.Linear(100, 10))


def lenet():
    torch.manual_seed(0)
    features = nn.Conv2d(1, 32, 5, 2, 2), Square(), nn.Conv2d(32, 64, 5, 2, 2), Square()
    return _on_digits(*features, nn.Flatten(), nn.Linear(3136, 512), Square(), nn.Linear(512, 10))
