import math

import numpy as np
import pytest
import torch
from torch import nn

from hushfleet.ckks.compiler.tracing import probing

OPERATIONS = {
    "a dilated convolution": (lambda: nn.Conv1d(3, 4, 4, dilation=4), (3, 700)),
    "taps a period apart": (lambda: nn.Conv1d(2, 2, 3, dilation=7), (2, 700)),
    "a wide kernel": (lambda: nn.Conv1d(1, 2, 70, padding=9), (1, 1100)),
    "groups and a stride": (lambda: nn.Conv1d(30, 30, 3, 2, groups=30), (30, 40)),
    "a transposed convolution": (lambda: nn.ConvTranspose1d(2, 3, 5, 2), (2, 400)),
    "two dimensions": (lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"), (2, 20, 30)),
    "reflection": (lambda: nn.ReflectionPad1d(20), (4, 200)),
    "a dense layer along the steps": (lambda: nn.Linear(40, 50), (30, 40)),
    "few outputs": (lambda: nn.Linear(900, 3), (900,)),
    "pooling": (lambda: nn.AvgPool1d(10), (5, 600)),
    "one number": (lambda: lambda x: x.mean((1, 2)), (3, 300)),
    "a permutation": (lambda: lambda x: x.permute(0, 2, 1).flip(1).flatten(1), (20, 40)),
    "nothing": (lambda: lambda x: x[:, :2] * 0, (900,)),
}


@torch.no_grad()
def probed(function, shape):
    """The matrix, and the runs that it took."""
    runs = []
    blank = function(probing.zeros(shape))
    return probing.matrix_of(lambda x: runs.append(1) or function(x), shape, blank), len(runs)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_matrix_is_what_unit_vectors_give(name):
    torch.manual_seed(0)
    make, shape = OPERATIONS[name]
    function, size = make(), math.prod(shape)
    if isinstance(function, nn.Module):
        function.double().requires_grad_(False)
    units = torch.eye(size + 1, size, dtype=torch.float64).view(-1, *shape)
    y = function(units).reshape(size + 1, -1).numpy()
    np.testing.assert_allclose(probed(function, shape)[0].toarray(), (y[:-1] - y[-1]).T, atol=1e-14)


def test_a_bias_rounds_away_no_tiny_weight():
    layer = nn.Conv1d(1, 1, 2).double()
    nn.init.constant_(layer.weight, 1e-20)
    assert probed(layer, (1, 600))[0].data.tolist() == [1e-20] * 2 * 599


def test_a_longer_sequence_takes_no_more_runs():
    layer = nn.Conv1d(8, 8, 3, dilation=2).double()
    assert probed(layer, (8, 100))[1] == probed(layer, (8, 1000))[1]
