"""A membership-inference test: can a model's loss on an example tell that it trained on it?

The attack is the loss threshold of Yeom et al. (2018). It is a lower bound on what leaks.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from sklearn.metrics import auc, roc_curve

from hushfleet.data.recordings import Recording, hold_out, labelled
from hushfleet.data.schema import Schema
from hushfleet.federation import pooled
from hushfleet.job import RoundReport, TrainedModel
from hushfleet.ml import dp_sgd, export, metrics, training
from hushfleet.ml.config import JobConfig
from hushfleet.support.errors import InputError

DEFAULT_EPSILON = 3.0
_PIECE_WINDOWS, _FEWEST = 8, 20


@dataclass(frozen=True)
class AttackResult:
    epsilon: float | None
    members: int
    member_accuracy: float | None  # R² in a regression
    stranger_accuracy: float | None
    attack_auc: float  # 0.5 is a guess
    attack_advantage: float  # the best threshold's true less false positive rate
    found_at_1_percent: float  # the share of members found when 1% of strangers are accused


def audit(
    job_config: JobConfig,
    recordings: list[Recording],
    report: Callable[[RoundReport], None],
    epsilon: float | None = None,
) -> list[AttackResult]:
    """Train on a random half of the data, without and with differential privacy, and attack."""
    members, strangers = _halves(recordings, job_config.data)
    data = replace(
        job_config.data, ranges=_ranges(recordings, job_config.data) | job_config.data.ranges
    )
    settings = replace(job_config.training, validation=0)
    findings = []
    for each in (None, epsilon or job_config.privacy.epsilon or DEFAULT_EPSILON):
        privacy = replace(job_config.privacy, epsilon=each, budget=None)
        model = pooled.train(
            JobConfig(data, job_config.model, settings, privacy), {"pool": members}, report
        )
        findings.append(attack(model, members, strangers))
    return findings


@torch.no_grad()
def attack(
    model: TrainedModel, members: list[Recording], strangers: list[Recording]
) -> AttackResult:
    network, schema = export.network_from(model.job_config, model.weights), model.job_config.data
    losses, accuracies = [], []
    for group in (members, strangers):
        scaled = [recording.scaled(model.scaling) for recording in group]
        windows, labels = dp_sgd.separate_windows(scaled, schema.window)
        scores = torch.cat([network(chunk)[1] for chunk in windows.split(512)])
        known = labelled(labels.numpy())
        losses.append(training.label_losses(scores, labels, smoothing=0)[0].numpy()[known])
        tallies = metrics.tally(schema, training.answer(network, scaled))
        accuracies.append(metrics.scores(metrics.brief(tallies))[0])
    truth = np.repeat([1, 0], [len(loss) for loss in losses])
    false, true, _ = roc_curve(truth, -np.concatenate(losses))
    return AttackResult(
        model.job_config.privacy.epsilon,
        len(losses[0]),
        accuracies[0],
        accuracies[1],
        float(auc(false, true)),
        float((true - false).max()),
        float(true[false <= 0.01].max()),
    )


def _halves(recordings: list[Recording], schema: Schema) -> tuple[list[Recording], list[Recording]]:
    if schema.window == 1:
        halves = hold_out(recordings, schema, 0.5)
    else:
        size = _PIECE_WINDOWS * schema.window
        cut = [
            r[i : i + size] for r in recordings for i in range(0, len(r) - schema.window + 1, size)
        ]
        pieces = [cut[index] for index in np.random.default_rng(0).permutation(len(cut))]
        halves = pieces[::2], pieces[1::2]
    if (
        min(sum(labelled(r.labels).sum() for r in half) for half in halves)
        < _FEWEST * schema.window
    ):
        raise InputError(f"an audit needs at least {2 * _FEWEST} labelled examples")
    return halves


def _ranges(recordings: list[Recording], schema: Schema) -> dict[str, tuple[float, float]]:
    """Stand-ins for ranges that the job does not declare. Both halves shape them alike."""
    columns = np.concatenate([np.c_[r.rows, r.labels] for r in recordings]).T
    ranges = {}
    for name, column in zip(schema.scaled_columns, columns, strict=False):
        values = column[np.isfinite(column)]
        low, high = np.percentile(values if len(values) else [0], [2, 98]).tolist()
        ranges[name] = low, high if high > low else low + 1
    return ranges
