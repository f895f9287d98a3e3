import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import hushfleet as hf
from circuits import Apply, assert_matches_torch, encrypted, head, in_torch, square, uniform
from hushfleet.ckks.compiler import compilation


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("batch", "rows"), [(1, 1), (5, 5), (64, 3), (512, 512), (4096, 4096), (5000, 4999)]
)
def test_the_reference_head_at_every_batch_size(batch, rows):
    assert_matches_torch(head(), (32,), batch, rows)


def trained_norm(channels):
    norm = nn.BatchNorm1d(channels)
    norm(torch.randn(64, channels, 4) * 2 + 1)
    return norm


class Polynomial(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.c = nn.Parameter(torch.randn(4, channels, 1))

    def forward(self, x):
        return self.c[0] + self.c[1] * x + self.c[2] * x**2 - x.pow(3) * self.c[3] / 4


MODULES = {
    "a lone layer": lambda: nn.Conv1d(3, 2, 3),
    "stacked dilated convolutions": lambda: nn.Sequential(
        nn.Conv1d(3, 4, 2), square(), nn.Conv1d(4, 4, 2, dilation=2), square(), nn.Conv1d(4, 2, 1)
    ),
    "stride and padding": lambda: nn.Sequential(
        nn.Conv1d(3, 5, 4, stride=3, padding=2), square(), nn.Conv1d(5, 2, 3, padding="same")
    ),
    "causal residual": lambda: Apply(
        lambda x, a, b: x + b(a(functional.pad(x, (2, 0))) ** 2),
        nn.Conv1d(3, 6, 2, dilation=2),
        nn.Conv1d(6, 3, 1),
    ),
    "chomp": lambda: Apply(lambda x, a: a(x)[:, :, :-2].square(), nn.Conv1d(3, 2, 3, padding=2)),
    "pool, flatten, dropout": lambda: nn.Sequential(
        square(), nn.AvgPool1d(4), nn.Dropout(), nn.Flatten(), nn.Linear(15, 3)
    ),
    "normalisation": lambda: nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2)), trained_norm(4), square()
    ),
    "last step": lambda: Apply(lambda x, a: a((x * x)[:, :, -1]), nn.Linear(3, 2)),
    "view and mean": lambda: Apply(lambda x: (1 - x.view(x.size(0), 6, -1).mean(-1)) ** 2),
    "gate": lambda: Apply(lambda x, a: a(x) * x[:, :1] - x, nn.Conv1d(3, 3, 1)),
    "concatenation": lambda: Apply(lambda x: torch.cat([x, x * x, -x], dim=1)),
    "two dimensions": lambda: nn.Sequential(
        nn.Unflatten(2, (4, 5)), nn.Conv2d(3, 2, 2, padding=1), square(), nn.AvgPool2d(2)
    ),
    "one number": lambda: Apply(lambda x: (x * x).sum((1, 2))),
    "learned polynomial": lambda: nn.Sequential(nn.Conv1d(3, 4, 2), Polynomial(4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_each_kind_of_layer(name):
    assert_matches_torch(MODULES[name](), (3, 20), batch=2)


@pytest.mark.parametrize(
    ("activation", "max_error"),
    [(nn.GELU, 1e-3), (nn.SiLU, 1e-3), (nn.Tanh, 1e-3), (nn.Sigmoid, 1e-3), (nn.ReLU, 0.05)],
)
def test_activations_become_polynomials(activation, max_error):
    module = nn.Sequential(nn.Linear(6, 8), activation(), nn.Linear(8, 3))
    assert_matches_torch(module, (6,), batch=16, max_error=max_error)


@st.composite
def architectures(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    shape = channels, steps = draw(st.integers(1, 5)), draw(st.integers(6, 40))
    layers = []
    for _ in range(draw(st.integers(1, 2))):
        dilation, stride, width = (draw(st.integers(1, most)) for most in (3, 3, 6))
        reach = dilation * draw(st.integers(0, min(3, (steps - 1) // dilation)))
        left, right = draw(st.sampled_from([(0, 0), (reach, 0), (1, 1)]))
        convolution = nn.Conv1d(channels, width, reach // dilation + 1, stride, dilation=dilation)
        activation = draw(st.sampled_from([lambda x: x * x, lambda x: x + x**2 / 2, lambda x: x]))
        layers += [nn.ZeroPad1d((left, right)), convolution, Apply(activation)]
        channels, steps = width, (steps + left + right - reach - 1) // stride + 1
    if draw(st.booleans()):
        layers += [nn.Flatten(), nn.Linear(channels * steps, draw(st.integers(1, 9)))]
    return nn.Sequential(*layers), shape


@settings(max_examples=20)
@given(architectures(), st.sampled_from([1, 3, 40, 300]), st.sampled_from([1e-2, 1e-3, 1e-5]))
def test_random_architectures(architecture, batch, max_error):
    assert_matches_torch(*architecture, batch, max_error=max_error)


def test_a_sample_larger_than_one_ciphertext():
    module = nn.Sequential(nn.Conv1d(5, 5, 2), square(), nn.Conv1d(5, 3, 2))
    plan = assert_matches_torch(module, (5, 1100))
    assert plan.contract.request.packing.layout.extent > 4096


@pytest.mark.parametrize(("security", "limit"), [(192, 297), (256, 230)])
def test_higher_security(security, limit):
    parameters = assert_matches_torch(head(), (32,), security=security).contract.parameters
    assert parameters.security == security
    assert parameters.modulus_bits <= limit * parameters.degree // 16384


@pytest.mark.parametrize("batch", [1, 4096])
@pytest.mark.parametrize("weight", [0, 1e-15])
@pytest.mark.parametrize("layer", [0, 2])
def test_layers_of_zeros(layer, weight, batch):
    module = head()
    nn.init.constant_(module[layer].weight, weight)
    assert_matches_torch(module, (32,), batch)


@pytest.mark.parametrize(
    ("function", "expected"), [(lambda x: x * x, 1), (lambda x: x * 4000 * 4000, 16_000_000)]
)
def test_one_times_a_constant(function, expected):
    plan = hf.compile(Apply(function), np.ones((4, 1)))
    assert encrypted(plan, [[1.0]]).item() == pytest.approx(expected, abs=1e-3)


def test_the_worst_input_in_range_does_not_overflow():
    """Positive weights reach the bound exactly, and a constant fills one coefficient with it."""
    module = nn.Sequential(nn.Linear(16, 16), square(), nn.Linear(16, 16), square())
    for parameter in module.parameters():
        nn.init.constant_(parameter, 0.25)
    plan = hf.compile(module, uniform(32, 16), input_range=(-3, 3))
    worst = np.full((1, 16), 3.0)
    expected = in_torch(module, worst)
    assert expected.max() <= plan.output_bound < plan.contract.capacity
    np.testing.assert_allclose(encrypted(plan, worst), expected, rtol=1e-3)


def test_outputs_with_more_bits_than_a_machine_word():
    layers = [layer for _ in range(3) for layer in (nn.Linear(2, 2), square())]
    plan = assert_matches_torch(nn.Sequential(*layers), (2,), input_range=(-40, 40))
    assert max(plan.contract.reply.bits) > 64


def test_noise_does_not_swell_the_bound_of_a_deep_model_that_damps_it():
    layers = [nn.Linear(2, 2) for _ in range(10)]
    for layer in layers:
        nn.init.constant_(layer.weight, 0.2)
        nn.init.constant_(layer.bias, 0.1)
    module = nn.Sequential(*(each for layer in layers for each in (layer, square())))
    task = compilation.prepare(module, uniform(8, 2), 1, 1e-3, None, 128, 0)
    assert task.problem.needs.output_bound < 100


def test_unsupported_layers_are_all_listed_with_replacements():
    module = nn.Sequential(
        nn.MaxPool1d(2), nn.LayerNorm(4), nn.Linear(4, 4), nn.Softmax(-1), square()
    )
    with pytest.raises(hf.CompileError) as caught:
        hf.compile(module, uniform(4, 2, 8))
    for line in ("0 (MaxPool1d): replace with average", "1 (LayerNorm)", "3 (Softmax)"):
        assert line in str(caught.value)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU()), r"layer '1' .* Raise max_error"),
        (lambda: nn.Sequential(*(square() for _ in range(40))), r"too deep .* layer '\d+\.mul"),
        (lambda: Apply(lambda x: x - x.mean(0)), "mixes samples"),
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), "own sample alone"),
        (lambda: Apply(lambda x: 1 / x), "Divide only by constants"),
        (lambda: Apply(lambda x: x if x.sum() > 0 else -x), "cannot trace"),
        (lambda: Apply(lambda x: x * float("nan")), "not finite"),
        (lambda: nn.Linear(5, 2), "fails on samples of this shape"),
    ],
)
def test_a_module_that_cannot_compile_says_why(module, message):
    with pytest.raises(hf.CompileError, match=message):
        hf.compile(module(), uniform(8, 4), input_range=(-1, 1))


@pytest.mark.parametrize("input_range", [1, (0, 1, 2), ("low", "high"), (0, 1), (-1, np.inf)])
def test_a_range_that_is_no_pair_around_the_samples_is_refused(input_range):
    with pytest.raises(hf.InputError, match="input_range"):
        hf.compile(head(), uniform(8, 32), input_range=input_range)


def test_a_plan_is_saved_loaded_and_printed(tmp_path):
    plan = hf.compile(head(), uniform(8, 32))
    plan.save(tmp_path / "head.plan")
    loaded = hf.Plan.load(tmp_path / "head.plan")
    assert loaded == plan
    assert [line.split()[0] for line in str(loaded).splitlines()[4:]] == [
        "input",
        "0",
        "1.mul",
        "2",
    ]
