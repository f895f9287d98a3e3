"""One device's share of a round: learning from its recordings, and answering for them."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from hushfleet.data.recordings import UNLABELLED, Recording
from hushfleet.ml.acc_dtcn.network import Network
from hushfleet.ml.config import TrainingConfig
from hushfleet.ml.metrics import Predictions
from hushfleet.ml.optimizer import Optimizer
from hushfleet.ml.sampler import AugmentingSampler

RECONSTRUCTION_WEIGHT = 0.5
WEIGHT_DECAY = 0.05
LABEL_SMOOTHING = 0.05
# The latents of subjects in the training data are cleaner than a new subject's, so they get noise.
LATENT_NOISE = 0.1
# While latents hold steady, the cloud should agree with the head. That leaves it to learn what only
# it can see, which is time. Left free, it redraws the classes around the training subjects.
STEADY_WEIGHT = 0.5
_STEADY_WINDOWS = 64
# Each round, the cloud stage learns from a few simulated subjects, each with a few runs of windows.
SUBJECTS = 3
RUNS = 8
RUN_WINDOWS = 40
# It sits out this share of the rounds: what it learnt while the latents still moved would be wrong.
CLOUD_WAIT = 0.65
CLOUD_RATE = 2.0  # times the learning rate
_CHUNK_ROWS = 16_384  # that are answered at once


def train_round(
    network: Network,
    recordings: list[Recording],
    number: int,
    rng: np.random.Generator,
    class_weights: Sequence[float] = (),
    *,
    in_fleet: float = 0,
    cloud_stage_only: bool = False,
) -> None:
    """Train in place on scaled recordings, for the round with this number (from 1)."""
    job_config = network.job_config
    settings = job_config.training
    sampler = AugmentingSampler(recordings, job_config.data, rng, in_fleet)
    weights = torch.tensor(class_weights) if class_weights else None
    steps = settings.steps
    if job_config.data.window == 1:  # a round takes at most one pass over a table
        steps = min(steps, math.ceil(len(sampler) / settings.batch))

    def device_loss() -> Tensor:
        windows, labels = sampler.batch(settings.batch)
        _, scores, errors = network(windows)
        return label_loss(scores, labels, weights) + RECONSTRUCTION_WEIGHT * torch.mean(errors)

    if not cloud_stage_only:
        device_stage = network.encoder, network.head, network.decoder
        _descend(device_stage, device_loss, steps, learning_rate(settings, number), settings)
        network.copy_head_to_cloud()
    waited = 0 if cloud_stage_only else int(CLOUD_WAIT * settings.rounds)
    if number <= waited or not job_config.data.label:
        return

    cloud_stage = list(network.cloud)
    rate = CLOUD_RATE * learning_rate(settings, number, waited)
    if cloud_stage_only:  # it has every round, and would overfit and outgrow the release's keys
        rate *= 1 - CLOUD_WAIT
    else:  # its last layer stays a copy of the head
        cloud_stage.pop()
    # A job that trains only the cloud stage does so because the head is out of date.
    loss = _cloud_loss(network, sampler, rng, weights, follow_head=not cloud_stage_only)
    _descend(cloud_stage, loss, steps, rate, settings)


def _cloud_loss(
    network: Network,
    sampler: AugmentingSampler,
    rng: np.random.Generator,
    class_weights: Tensor | None,
    *,
    follow_head: bool,
) -> Callable[[], Tensor]:
    """Encode a few simulated subjects, and return a function that gives the loss on one of them."""
    table = network.job_config.data.window == 1
    subjects = []
    with torch.no_grad():
        for _ in range(SUBJECTS):
            cut = [sampler.batch(RUNS * RUN_WINDOWS)] if table else sampler.runs(RUNS, RUN_WINDOWS)
            subjects.append([(network.encoder(windows), labels) for windows, labels in cut])

    def loss() -> Tensor:
        runs = subjects[rng.integers(SUBJECTS)]
        shuffled = [runs[index] for index in rng.permutation(len(runs))]
        latents, labels = map(torch.cat, zip(*shuffled, strict=True))
        if not table:
            latents = (latents + LATENT_NOISE * sampler.normal(*latents.shape)).clamp(-1, 1)
        on_labels = label_loss(network.cloud_scores(latents), labels, class_weights)
        if not follow_head:
            return on_labels
        some = latents[rng.integers(len(latents), size=_STEADY_WINDOWS)]
        steady = network.cloud_scores_if_steady(some)
        return on_labels + STEADY_WEIGHT * torch.mean((steady - network.head(some).detach()) ** 2)

    return loss


def _descend(
    parts: Iterable[nn.Module],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    settings: TrainingConfig,
) -> None:
    """Take steps of gradient descent on these parts, with each gradient clipped to length 1."""
    parameters = [parameter for part in parts for parameter in part.parameters()]
    optimizer = Optimizer(parameters, rate, WEIGHT_DECAY, settings)
    for _ in range(steps):
        gradient = parameters_to_vector(torch.autograd.grad(loss(), parameters))
        optimizer.step(gradient / gradient.norm().clamp(min=1))


def learning_rate(settings: TrainingConfig, number: int, waited: int = 0) -> float:
    """Return a round's rate, on a cosine schedule over the rounds after the first `waited`."""
    progress = (number - waited - 1) / (settings.rounds - waited)
    return settings.learning_rate * (1 + math.cos(math.pi * progress)) / 2


def label_loss(scores: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Return the mean loss of the windows that have a label, or zero if none has."""
    losses, known = label_losses(scores, labels)
    if class_weights is not None and not labels.is_floating_point():
        losses = losses * class_weights[labels]
    return (losses * known).sum() / known.sum().clamp(min=1)


def label_losses(
    scores: Tensor, labels: Tensor, smoothing: float = LABEL_SMOOTHING
) -> tuple[Tensor, Tensor]:
    """Return each window's loss, and which windows have a label. The others' losses are junk."""
    if labels.is_floating_point():
        miss = (scores[:, 0] - labels.nan_to_num()).abs()
        return torch.where(miss < 1, miss**2, 2 * miss - 1), ~labels.isnan()  # Huber's
    neg_log_p = -scores.log_softmax(1)
    at_truth = neg_log_p.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (1 - smoothing) * at_truth + smoothing * neg_log_p.mean(1), labels != UNLABELLED


@torch.no_grad()
def answer(network: Network, recordings: list[Recording]) -> Predictions:
    """Run scaled recordings through the whole model, as one stream."""
    schema = network.job_config.data
    windows, labels = zip(*(r.windows(schema) for r in recordings), strict=True)
    chunks = torch.from_numpy(np.concatenate(windows)).split(_CHUNK_ROWS // schema.window)
    latents, scores, _ = map(torch.cat, zip(*map(network, chunks), strict=True))
    cloud = network.cloud_scores(latents)
    return Predictions(np.concatenate(labels), latents.numpy(), scores.numpy(), cloud.numpy())
