"""A membership-inference test: can a model's loss on an example tell that it trained on it?

The attack is the loss threshold of Yeom et al. (2018). It is a lower bound on what leaks.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from sklearn import metrics

from hushfleet.data.recordings import Recording, hold_out, labelled
from hushfleet.data.schema import Schema
from hushfleet.errors import InputError
from hushfleet.federation import pooled
from hushfleet.federation.job import Model, RoundReport
from hushfleet.models import export, measures, private, training
from hushfleet.models.settings import Recipe

DEFAULT_EPSILON = 3.0
_PIECE_WINDOWS, _FEWEST = 8, 20


@dataclass(frozen=True)
class Finding:
    epsilon: float | None
    members: int
    member_accuracy: float | None  # R² in a regression
    stranger_accuracy: float | None
    attack_auc: float  # 0.5 is a guess
    attack_advantage: float  # the best threshold's true less false positive rate
    found_at_1_percent: float  # the share of members found when 1% of strangers are accused


def audit(
    recipe: Recipe,
    recordings: list[Recording],
    report: Callable[[RoundReport], None],
    epsilon: float | None = None,
) -> list[Finding]:
    """Train on a random half of the data, without and with differential privacy, and attack."""
    members, strangers = _halves(recordings, recipe.data)
    data = replace(recipe.data, ranges=_ranges(recordings, recipe.data) | recipe.data.ranges)
    settings = replace(recipe.training, validation=0)
    findings = []
    for each in (None, epsilon or recipe.privacy.epsilon or DEFAULT_EPSILON):
        privacy = replace(recipe.privacy, epsilon=each, budget=None)
        model = pooled.train(
            Recipe(data, recipe.model, settings, privacy), {"pool": members}, report
        )
        findings.append(attack(model, members, strangers))
    return findings


@torch.no_grad()
def attack(model: Model, members: list[Recording], strangers: list[Recording]) -> Finding:
    network, schema = export.network_from(model.recipe, model.weights), model.recipe.data
    losses, accuracies = [], []
    for group in (members, strangers):
        scaled = [recording.scaled(model.scaling) for recording in group]
        windows, labels = private.separate_windows(scaled, schema.window)
        scores = torch.cat([network(chunk)[1] for chunk in windows.split(512)])
        known = labelled(labels.numpy())
        losses.append(training.label_losses(scores, labels, smoothing=0)[0].numpy()[known])
        tallies = measures.tally(schema, training.answer(network, scaled))
        accuracies.append(measures.scores(measures.brief(tallies))[0])
    truth = np.repeat([1, 0], [len(loss) for loss in losses])
    false, true, _ = metrics.roc_curve(truth, -np.concatenate(losses))
    return Finding(
        model.recipe.privacy.epsilon,
        len(losses[0]),
        accuracies[0],
        accuracies[1],
        float(metrics.auc(false, true)),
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
