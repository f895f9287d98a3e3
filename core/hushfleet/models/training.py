"""One device's share of a round: learning from its recordings, and scoring the result."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hushfleet.arrays import Floats, Ints
from hushfleet.data.recordings import UNLABELLED, Recording
from hushfleet.models.network import Network

RECONSTRUCTION_WEIGHT = 1.0
GAIN_JITTER = 0.15
MIX_JITTER = 0.15
# Latents of the people in training are cleaner than a stranger's. Without this noise, the cloud
# stage would learn that the newest window is all that it needs.
LATENT_NOISE = 0.5
# The cloud stage trains on at most this many windows a round.
SEQUENCE_WINDOWS = 2048
_CHUNK = 512


@dataclass(frozen=True)
class Answers:
    """Both answers to each window of a stream, computed in plaintext."""

    labels: Ints
    latents: Floats
    edge_scores: Floats
    cloud_scores: Floats


def train_round(
    network: Network, recordings: list[Recording], number: int, rng: np.random.Generator
) -> None:
    """Train in place on scaled recordings, for the round with this number (from 1)."""
    settings = network.recipe.training
    rate = settings.learning_rate * (1 + math.cos(math.pi * (number - 1) / settings.rounds)) / 2
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.05, fused=True)

    def step(loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()

    for _ in range(settings.steps):
        windows, labels = _random_windows(network, recordings, rng)
        latents, scores = network(windows)
        error = functional.mse_loss(network.decoder(latents), windows)
        step(_label_loss(scores, labels) + RECONSTRUCTION_WEIGHT * error)

    runs = [_encode(network, run) for run in _random_runs(network, recordings, rng)]
    for _ in range(settings.steps):
        latents, labels = _join([runs[index] for index in rng.permutation(len(runs))])
        noisy = (latents + LATENT_NOISE * _normal(rng, *latents.shape)).clamp(-1, 1)
        step(_label_loss(network.cloud_scores(noisy), labels))


@torch.no_grad()
def answer(network: Network, recordings: list[Recording]) -> Answers:
    """Run scaled recordings through the whole model, as one stream."""
    latents, labels = _join([_encode(network, recording) for recording in recordings])
    edge, cloud = network.head(latents), network.cloud_scores(latents)
    return Answers(labels.numpy(), latents.numpy(), edge.numpy(), cloud.numpy())


def confusion(labels: Ints, scores: Floats) -> Ints:
    """Count labelled windows by [true class, answered class]."""
    counts = np.zeros((scores.shape[1],) * 2, np.int64)
    known = labels != UNLABELLED
    np.add.at(counts, (labels[known], scores[known].argmax(1)), 1)
    return counts


def _random_windows(
    network: Network, recordings: list[Recording], rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    window, batch = network.recipe.data.window, network.recipe.training.batch
    starts = np.array([len(recording) - window + 1 for recording in recordings])
    chosen = rng.choice(len(recordings), batch, p=starts / starts.sum())
    crops = [
        recordings[index][start : start + window]
        for index, start in zip(chosen, rng.integers(starts[chosen]), strict=True)
    ]
    windows = torch.from_numpy(np.stack([crop.rows.T for crop in crops]))
    labels = torch.tensor([crop.labels[window // 2] for crop in crops])
    # No two sensors sit or are calibrated alike: vary each channel's gain, and blend them a little.
    channels = windows.shape[1]
    gain = torch.diag_embed(1 + GAIN_JITTER * _normal(rng, batch, channels))
    blend = MIX_JITTER * (6 / channels) ** 0.5 * _normal(rng, batch, channels, channels)
    return (gain + blend) @ windows, labels


def _random_runs(
    network: Network, recordings: list[Recording], rng: np.random.Generator
) -> list[Recording]:
    """Unbroken stretches of the recordings, within the round's allowance of windows."""
    data = network.recipe.data
    longest = data.window + data.hop * SEQUENCE_WINDOWS // 8
    runs = [
        recording[start : start + longest]
        for recording in recordings
        for start in range(0, len(recording) - data.window + 1, longest)
    ]
    return [runs[index] for index in rng.permutation(len(runs))][
        : max(8, SEQUENCE_WINDOWS * data.hop * len(runs) // sum(map(len, runs)))
    ]


@torch.no_grad()
def _encode(network: Network, recording: Recording) -> tuple[Tensor, Tensor]:
    windows, labels = recording.windows(network.recipe.data)
    latents = [network.encoder(chunk) for chunk in torch.tensor(windows).split(_CHUNK)]
    return torch.cat(latents), torch.tensor(labels)


def _join(runs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    latents, labels = zip(*runs, strict=True)
    return torch.cat(latents), torch.cat(labels)


def _label_loss(scores: Tensor, labels: Tensor) -> Tensor:
    total = functional.cross_entropy(
        scores, labels, ignore_index=UNLABELLED, reduction="sum", label_smoothing=0.05
    )
    return total / (labels != UNLABELLED).sum().clamp(min=1)


def _normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))
