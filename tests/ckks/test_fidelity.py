"""A plan gives what the user's own module gives, or the module is refused with the cause."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune

import hushfleet as hf
from circuits import Apply, encrypted, square, uniform
from hushfleet_optim import tuner

SAMPLES = uniform(24, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear():
    return nn.Linear(4, 4)


def after_linear(function):
    return Apply(lambda x, layer: function(layer(x)), linear())


def hooked(layer, hook):
    layer.register_forward_hook(lambda module, inputs, output: hook(output))
    return layer


def with_forward(layer, forward):
    layer.forward = forward
    return layer


def untraced(function):
    """A step that the tracer does not see, since its proxy is no tensor."""
    return Apply(lambda x: function(x) if isinstance(x, torch.Tensor) else x)


def shifts_both_names(h):
    skip = h
    h -= 0.5
    return h * skip


def scales_a_column(h):
    column = h[:, 0]
    column /= 4
    return h


def scales_under_a_view(h):
    view = h.view(-1, 2, 2)
    h.mul_(2)
    return view


def scales_a_clone(h):
    return h.clone().mul_(2) + h


def residual_in_place(h):
    branch = h * h
    branch += h
    return branch


def hook_that_knows_its_layer():
    layer = linear()
    gains = {layer: 3}
    layer.register_forward_hook(lambda module, inputs, output: output * gains.get(module, 1))
    return layer


class Smoothed(nn.Module):
    previous = 0

    def forward(self, x):
        y = x + self.previous
        self.previous = 0.25
        return y


class Floored(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(4))

    def forward(self, x):
        return x * self.gain + 1e6 * torch.finfo(self.gain.dtype).eps


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


class LouderInTraining(nn.Module):
    def forward(self, x):
        return x * (5 if self.training else 2)


REFUSED = {
    "-= on a tensor with two names": (lambda: after_linear(shifts_both_names), "in place"),
    "/= on a slice": (lambda: after_linear(scales_a_column), "in place"),
    "mul_ under a view": (lambda: after_linear(scales_under_a_view), "in place"),
    "mul_ on a clone": (lambda: after_linear(scales_a_clone), "in place"),
    "a test of the type": (lambda: untraced(lambda x: x + 1), "type"),
    "a clamp that no sample reaches": (lambda: untraced(lambda x: x.clamp(-1, 1)), "input_range"),
    "another shape": (lambda: untraced(lambda x: x.view(-1, 2, 2)), "shape"),
    "a hook on dropout": (lambda: hooked(nn.Dropout(), lambda y: y.clamp(-1, 1)), "hook"),
    "a hook that is not linear": (lambda: hooked(linear(), torch.sin), "hook"),
    "a hook that is not elementwise": (lambda: hooked(nn.Tanh(), lambda y: y.flip(1)), "hook"),
    "a hook that a copy loses": (hook_that_knows_its_layer, "copy"),
    "a replaced forward": (lambda: with_forward(nn.Identity(), torch.neg), "forward"),
    "a product as a matmul": (lambda: Apply(lambda x: x[:, None] @ x[..., None]), "not linear"),
    "the batch's size": (lambda: Apply(lambda x: x / x.size(0)), "own sample alone"),
    "a branch for one row": (lambda: untraced(lambda x: x if len(x) > 1 else -x), "alone"),
    "a branch for a full batch": (lambda: untraced(lambda x: -x if len(x) > 299 else x), "alone"),
    "dropout that stays on": (lambda: Apply(functional.dropout), "random"),
    "noise": (lambda: Apply(lambda x: x + torch.randn(4)), "random"),
    "state": (Smoothed, "state"),
    "its own precision": (Floored, "double precision"),
}

COMPILED = {
    "+= on a tensor with one name": lambda: after_linear(residual_in_place),
    "mul_ on a tensor with two names": lambda: after_linear(lambda h: h.mul_(2) + h),
    "an activation in place": lambda: nn.Sequential(nn.SiLU(inplace=True), linear()),
    "a linear hook": lambda: hooked(linear(), lambda y: 2 * y + 1),
    "a hook on the whole": lambda: hooked(nn.Sequential(linear()), lambda y: y * y),
    "a subclass of a layer": lambda: Doubled(4, 4),
    "a replaced activation": lambda: with_forward(nn.ReLU(), torch.tanh),
    "a parametrization": lambda: parametrize.register_parametrization(
        linear(), "weight", Symmetric()
    ),
    "pruning": lambda: prune.random_unstructured(linear(), "weight", 0.5),
    "spectral norm": lambda: nn.utils.spectral_norm(linear()),
    "training mode": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), LouderInTraining()),
    "a squeeze that takes one row's axis": lambda: Apply(lambda x: x[:, :1].squeeze()),
}


@pytest.mark.parametrize("then", [nn.Identity, nn.Tanh])
@pytest.mark.parametrize("name", REFUSED)
def test_a_module_that_its_plan_would_not_match_is_refused(name, then):
    make, cause = REFUSED[name]
    with pytest.raises(hf.CompileError, match=cause):
        hf.compile(nn.Sequential(make(), then()), SAMPLES, batch=300)


@pytest.mark.parametrize("name", COMPILED)
def test_a_plan_matches_the_module_itself(name):
    module, x = COMPILED[name](), uniform(3, 4, seed=1)
    plan = hf.compile(module, SAMPLES, batch=3)
    expected = module.eval()(torch.tensor(x, dtype=torch.float32)).detach()
    np.testing.assert_allclose(encrypted(plan, x), expected, atol=plan.max_error, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_modules_own_rounding_is_no_difference(dtype):
    module = nn.Sequential(linear(), Apply(lambda x: (x + 1e4) - 1e4), linear()).to(dtype)
    assert hf.compile(module, SAMPLES, max_error=1e-6).max_error == 1e-6


def test_compiling_leaves_the_module_and_the_random_state_as_they_were():
    module = nn.Sequential(linear(), nn.BatchNorm1d(4), nn.Dropout().eval())
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    random_state = torch.get_rng_state()
    hf.compile(module, SAMPLES)
    assert [layer.training for layer in module.modules()] == [True, True, True, False]
    torch.testing.assert_close(dict(module.state_dict()), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_recompile_checks_the_new_module():
    plan = hf.compile(after_linear(lambda h: (h - 0.5) * h), SAMPLES, headroom_bits=4)
    with pytest.raises(hf.CompileError, match="in place"):
        hf.recompile(plan, after_linear(shifts_both_names), SAMPLES)


def test_the_tuner_checks_the_module():
    with pytest.raises(hf.CompileError, match=r"differs from the module by 0\.01"):
        tuner.tune(untraced(lambda x: x + 0.01), SAMPLES)


def test_the_tuner_checks_that_the_parts_of_a_split_make_the_whole():
    module = hooked(nn.Sequential(linear(), square(), linear()), lambda y: y + 1)
    with pytest.raises(hf.CompileError, match=r"split at 1 .* hook"):
        tuner.tune(module, SAMPLES, splits=(1,))


def test_a_release_checks_its_cloud_stage():
    from hushfleet.ml import cloud_plan
    from hushfleet.ml.acc_dtcn.network import Network
    from support import JOB_CONFIG

    network = Network(JOB_CONFIG)
    network.cloud.append(untraced(torch.neg))
    with pytest.raises(hf.CompileError, match="type"):
        cloud_plan.compile_stage(network)
