"""Running a module both ways."""

import copy

import numpy as np
import torch
from torch import nn

import hushfleet as hf


class Apply(nn.Module):
    """A function of the input, and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def square():
    return Apply(lambda x: x * x)


def head():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), square(), nn.Linear(64, 6))


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def in_torch(module, x):
    return copy.deepcopy(module).double().eval()(torch.tensor(x)).detach().numpy()


def encrypted(plan, x):
    key = hf.SecretKey.generate(plan)
    return key.decrypt(hf.Runner(plan, key.evaluation_keys()).run(key.encrypt(x)))


def assert_matches_torch(module, shape, batch=1, rows=None, **options):
    """Compile on some inputs, and compare on others."""
    plan = hf.compile(module, uniform(48, *shape), batch=batch, **options)
    x = uniform(rows or batch, *shape, seed=1)
    found, expected = encrypted(plan, x), in_torch(module, x)
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= plan.max_error
    return plan


def as_version_1(message):
    """A CKKS message as release 0.1.0 wrote it: with no flag after the header, and no checksum."""
    return message[:4] + b"\x01" + message[5:42] + message[43:-4]


def flipped(data, bit):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    return bytes(damaged)
