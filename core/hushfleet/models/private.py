"""DP-SGD (Abadi et al. 2016). Opacus clips and accounts, and the operating system gives the noise.

The sampling rate is the job's, and nothing is divided by the number of examples, so that number
stays private too.
"""

import functools
import os
import warnings
from collections.abc import Iterable

import numpy as np
import scipy.special
import torch
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from hushfleet.arrays import Floats
from hushfleet.data.recordings import Recording
from hushfleet.models import training
from hushfleet.models.network import Network
from hushfleet.models.settings import Recipe

# Noise multiplier, sampling rate and steps.
Spending = tuple[float, float, int]

MAX_GRADIENT_NORM = 1.0
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 80, 128, 256]
_CHUNK = 64  # examples whose gradients are in memory at once


@functools.cache
def _noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    with warnings.catch_warnings(action="ignore"):  # of orders, at the search's far ends
        found = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sample_rate,
            steps=steps,
            alphas=_ORDERS,
        )
    return float(found)


def spending(recipe: Recipe, rounds: int) -> Spending:
    """What this many of the job's rounds cost."""
    privacy = recipe.privacy
    steps = privacy.steps * recipe.training.rounds
    noise = _noise_multiplier(privacy.epsilon, privacy.delta, privacy.sample_rate, steps)
    return noise, privacy.sample_rate, privacy.steps * rounds


def epsilon(history: Iterable[Spending], delta: float) -> float:
    accountant = RDPAccountant()
    accountant.history = list(history)
    with warnings.catch_warnings(action="ignore"):
        return float(accountant.get_epsilon(delta, _ORDERS))


def train_round(
    network: Network, recordings: list[Recording], number: int, *, cloud_stage_only: bool = False
) -> None:
    """Train in place on scaled recordings, cut into windows that share no reading."""
    recipe, privacy = network.recipe, network.recipe.privacy
    windows, labels = separate_windows(recordings, recipe.data.window)
    loss = _ExampleLoss(network)
    trained = {
        name: parameter
        for name, parameter in loss.named_parameters()
        if not cloud_stage_only or name.startswith("network.cloud.")
    }
    parameters = list(trained.values())
    optimizer = _SecureOptimizer(
        torch.optim.AdamW(parameters, training.learning_rate(recipe.training, number), fused=True),
        noise_multiplier=spending(recipe, 1)[0],
        max_grad_norm=MAX_GRADIENT_NORM,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    pull = training.proximal_pull(parameters, recipe.training)
    optimizer.attach_step_hook(lambda _: pull())
    gradients = torch.func.vmap(
        torch.func.grad(lambda values, *one: torch.func.functional_call(loss, values, one)),
        in_dims=(None, 0, 0),
    )
    for _ in range(privacy.steps):
        sampled = torch.from_numpy(np.flatnonzero(_uniform(len(labels)) < privacy.sample_rate))
        chunks = sampled.split(_CHUNK)  # an empty batch is one empty chunk, and is still noised
        for chunk in chunks:
            values = {name: parameter.detach() for name, parameter in trained.items()}
            each = gradients(values, windows[chunk], labels[chunk]) if len(chunk) else {}
            for name, parameter in trained.items():
                gradient = each[name] if each else torch.zeros(1, *parameter.shape)
                # A NaN would get past the clipping, and show that its example was there.
                vars(parameter)["grad_sample"] = gradient.nan_to_num(0, 0, 0)
            optimizer.signal_skip_step(chunk is not chunks[-1])
            optimizer.step()
            optimizer.zero_grad()


def separate_windows(recordings: list[Recording], window: int) -> tuple[Tensor, Tensor]:
    whole = [recording[: len(recording) // window * window] for recording in recordings]
    rows = torch.from_numpy(np.concatenate([recording.rows for recording in whole]))
    labels = np.concatenate([recording.labels[window // 2 :: window] for recording in whole])
    return rows.reshape(len(labels), window, -1).mT, torch.from_numpy(labels)


class _ExampleLoss(nn.Module):
    """One window's loss. A sequence would mix examples, so the cloud stage sees it held steady."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, window: Tensor, label: Tensor) -> Tensor:
        latent, scores, error = self.network(window[None])
        both = torch.cat([scores, self.network.cloud_scores_if_steady(latent.detach())])
        wrong = 2 * training.label_loss(both, label.expand(2))
        total: Tensor = wrong + training.RECONSTRUCTION_WEIGHT * error[0]
        return total


class _SecureOptimizer(DPOptimizer):  # type: ignore[misc]
    """Opacus's own secure mode needs torchcsprng, which is abandoned."""

    def add_noise(self) -> None:
        for parameter in self.params:
            # Summing draws fills the gaps between floats (Holohan and Braghin 2021).
            draws = scipy.special.ndtri(_uniform(4 * parameter.numel())).reshape(4, -1)
            noise = torch.from_numpy(draws.sum(0) / 2 * self.noise_multiplier * self.max_grad_norm)
            parameter.grad = (parameter.summed_grad + noise.view_as(parameter)).float()


def _uniform(count: int) -> Floats:
    """Strictly between 0 and 1."""
    return ((np.frombuffer(os.urandom(8 * count), np.uint64) >> 12) + 0.5) / 2**52
