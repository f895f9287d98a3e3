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
from hushfleet.job import RoundReport, Start, TrainedModel
from hushfleet.ml import dp_sgd, export, tasks, training
from hushfleet.ml.config import JobConfig
from hushfleet.ml.preparation import prepared
from hushfleet.support.errors import InputError

DEFAULT_EPSILON = 3.0
_PIECE_WINDOWS = 8  # recordings are dealt to the halves in pieces of this many windows
_FEWEST_EXAMPLES = 20  # in each half


@dataclass(frozen=True)
class AttackResult:
    """How well the attack did on one model. Members are the examples that it trained on."""

    epsilon: float | None
    members: int
    member_accuracy: float | None  # R² in a regression
    stranger_accuracy: float | None  # on non-members
    attack_auc: float  # 0.5 is a guess
    attack_advantage: float  # the best threshold's true less false positive rate
    found_at_1_percent: float  # the share of members found when 1% of non-members are accused


def audit(
    job_config: JobConfig,
    recordings: list[Recording],
    report: Callable[[RoundReport], None],
    epsilon: float | None,
    start_of: Callable[[JobConfig], tuple[JobConfig, Start]],
) -> list[AttackResult]:
    """Train on a random half of the data, without and with differential privacy, and attack.

    `start_of` completes a job's settings, and gives what the job starts from.
    """
    members, non_members = _halves(recordings, job_config.data)
    ranges = _ranges(recordings, job_config.data) | job_config.data.ranges
    data = replace(job_config.data, ranges=ranges)
    settings = replace(job_config.training, validation=0)
    findings = []
    for each in (None, epsilon or job_config.privacy.epsilon or DEFAULT_EPSILON):
        privacy = replace(job_config.privacy, epsilon=each, budget=None)
        config, start = start_of(replace(job_config, data=data, training=settings, privacy=privacy))
        model = pooled.train(config, {"pool": members}, report, start=start)
        findings.append(attack(model, members, non_members))
    return findings


@torch.no_grad()
def attack(
    model: TrainedModel, members: list[Recording], non_members: list[Recording]
) -> AttackResult:
    """Measure how well a threshold on the loss tells the two groups apart."""
    network = export.network_from(model.job_config, model.weights)
    schema = model.job_config.data
    task = tasks.of(schema)
    losses = []
    accuracies = []
    for group in (members, non_members):
        scaled = prepared(group, model.scaling, schema)
        windows, labels = dp_sgd.separate_windows(scaled, schema)
        scores = torch.cat([network(chunk)[1] for chunk in windows.split(512)])
        known = labelled(labels.numpy())
        losses.append(training.label_losses(scores, labels, smoothing=0)[0].numpy()[known])
        tallies = task.tally(training.answer(network, scaled))
        accuracies.append(task.scores(task.brief(tallies))[0])
    truth = np.repeat([1, 0], [len(loss) for loss in losses])
    false, true, _ = roc_curve(truth, -np.concatenate(losses))
    return AttackResult(
        epsilon=model.job_config.privacy.epsilon,
        members=len(losses[0]),
        member_accuracy=accuracies[0],
        stranger_accuracy=accuracies[1],
        attack_auc=float(auc(false, true)),
        attack_advantage=float((true - false).max()),
        found_at_1_percent=float(true[false <= 0.01].max()),
    )


def _halves(recordings: list[Recording], schema: Schema) -> tuple[list[Recording], list[Recording]]:
    if schema.is_table:
        halves = hold_out(recordings, schema, 0.5)
    else:
        size = _PIECE_WINDOWS * schema.window
        cut = [
            r[i : i + size] for r in recordings for i in range(0, len(r) - schema.window + 1, size)
        ]
        pieces = [cut[index] for index in np.random.default_rng(0).permutation(len(cut))]
        halves = pieces[::2], pieces[1::2]
    has_target = (lambda labels: np.ones(len(labels))) if schema.forecast else labelled
    labelled_rows = [sum(has_target(r.labels).sum() for r in half) for half in halves]
    if min(labelled_rows) < _FEWEST_EXAMPLES * schema.window:
        raise InputError(f"an audit needs at least {2 * _FEWEST_EXAMPLES} labelled examples")
    return halves


def _ranges(recordings: list[Recording], schema: Schema) -> dict[str, tuple[float, float]]:
    """Estimate each column's range. Both halves are used, so that neither is favoured."""
    columns = np.concatenate([np.c_[r.rows, r.labels] for r in recordings]).T
    ranges = {}
    for name, column in zip(schema.scaled_columns, columns, strict=False):
        values = column[np.isfinite(column)]
        low, high = np.percentile(values if len(values) else [0], [2, 98]).tolist()
        ranges[name] = low, high if high > low else low + 1
    if schema.forecast:
        ranges[schema.label] = ranges[schema.forecast.channel]
    return ranges
