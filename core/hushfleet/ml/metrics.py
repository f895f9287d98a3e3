"""How good answers are. Each device tallies its own, and metrics come from the tallies' sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from hushfleet.data.schema import Scaling, Schema
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.formats import Versioned

Tallies = dict[str, NDArray[Any]]

_PROBABILITY_EDGES = 1 / (1 + np.exp(-np.linspace(-8, 8, 127)))


@dataclass(frozen=True)
class Predictions:
    """Both stages' answers to each window of a stream, computed in plaintext."""

    labels: NDArray[Any]  # class numbers, or the values of a regression
    latents: Floats
    edge_scores: Floats
    cloud_scores: Floats


class Metrics(Versioned, frozen=True):
    """How good one stage's answers are.

    With two classes, the second is the positive one. With more, figures are means over classes.
    """

    figures: dict[str, float | None]
    confusion: list[list[int]] = msgspec.field(default_factory=list)  # [true][answered class]
    # False and true positive rates, by class.
    roc: dict[str, list[tuple[float, float]]] = msgspec.field(default_factory=dict)

    @property
    def score(self) -> float:
        """Accuracy, or R² in a regression."""
        return self.figures["accuracy" if self.confusion else "r2"] or 0


class Validation(Versioned, frozen=True):
    """Both stages' metrics on the held-out windows."""

    windows: int
    edge: Metrics
    cloud: Metrics

    @property
    def score(self) -> float:
        return (self.edge.score + self.cloud.score) / 2


def tally(schema: Schema, answers: Predictions | None) -> Tallies:
    """Return counts that can be summed across devices, for the device stage and the cloud stage.

    Their shapes depend only on the schema. With no answers they are zeros.
    """
    labels = answers.labels if answers else np.empty(0, np.int64)
    known = ~np.isnan(labels) if schema.regression else labels >= 0
    blank = np.empty((2, 0, schema.outputs))
    both = np.stack([answers.edge_scores, answers.cloud_scores]) if answers else blank
    labels = labels[known]
    both = _bounded(both[:, known])  # [stage, window, output]
    if schema.regression:
        truth = _bounded(labels)
        shared = [len(truth), truth.sum(), truth @ truth]
        misses = both[..., 0] - truth
        return {"sums": np.array([[*shared, m @ m, np.abs(m).sum()] for m in misses])}
    return {
        "confusion": np.stack([_confusion(labels, scores) for scores in both]),
        "ranks": np.stack([_ranks(labels, scores) for scores in both]),
    }


def brief(tallies: Tallies) -> Floats:
    """Return only what `scores` needs of the tallies.

    This is summed in every round. Cohorts differ between rounds, so it should reveal little.
    """
    if "sums" in tallies:
        return tallies["sums"][:, :4]
    return np.array([[counts.sum(), counts.trace()] for counts in tallies["confusion"]], float)


def scores(summed: Floats) -> list[float | None]:
    """Return the device's and the cloud's accuracy or R², from a sum of `brief`."""
    return [_r2(*row) if len(row) == 4 else _ratio(row[1], row[0]) for row in summed.tolist()]


def validation(schema: Schema, scaling: Scaling, total: Mapping[str, Any]) -> Validation | None:
    """Return the metrics of summed tallies, or None if no window had a label."""
    if schema.regression:
        windows = round(total["sums"][0, 0])
        stages = (_regression(sums, scaling.label_deviation) for sums in total["sums"].tolist())
    else:
        windows = int(total["confusion"][0].sum())
        pairs = zip(total["confusion"], total["ranks"], strict=True)
        stages = (_classification(schema, counts, ranks) for counts, ranks in pairs)
    if not windows:
        return None
    edge, cloud = stages
    return Validation(windows=windows, edge=edge, cloud=cloud)


def _confusion(labels: Ints, scores: Floats) -> Ints:
    """Count labelled windows by [true class, answered class]."""
    counts = np.zeros((scores.shape[1],) * 2, np.int64)
    known = labels >= 0
    np.add.at(counts, (labels[known], scores[known].argmax(1)), 1)
    return counts


def _bounded(values: NDArray[Any]) -> Floats:
    """Make values finite and clip them, so that tallies fit a secure sum whatever the model."""
    return np.nan_to_num(values.astype(np.float64)).clip(-1e9, 1e9)


def _ranks(labels: Ints, scores: Floats) -> Ints:
    """Count windows by [class, whether it is the true one, the probability given to it]."""
    odds = np.exp(scores - scores.max(1, keepdims=True))
    classes = np.arange(scores.shape[1])
    bins = np.searchsorted(_PROBABILITY_EDGES, odds / odds.sum(1, keepdims=True))
    counts = np.zeros((len(classes), 2, len(_PROBABILITY_EDGES) + 1), np.int64)
    np.add.at(counts, (classes, (labels[:, None] == classes).astype(np.int64), bins), 1)
    return counts


def _classification(schema: Schema, counts: Ints, ranks: Ints) -> Metrics:
    each = []
    curves = {}
    total = int(counts.sum())
    present = np.flatnonzero(counts.sum(1) + counts.sum(0))
    for index in [1] if len(counts) == 2 else present:
        tp = int(counts[index, index])
        fn = int(counts[index].sum()) - tp
        fp = int(counts[:, index].sum()) - tp
        tn = total - tp - fn - fp
        area = None
        if tp + fn and tn + fp:
            above = np.pad(ranks[index, :, ::-1].cumsum(1), ((0, 0), (1, 0)))
            false, true = np.unique(above / above[:, -1:], axis=1)
            area = float(np.trapezoid(true, false))
            curves[schema.class_names[index]] = [*zip(false.tolist(), true.tolist(), strict=True)]
        spread = math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        each.append(
            {
                "sensitivity": _ratio(tp, tp + fn),
                "specificity": _ratio(tn, tn + fp),
                "precision": _ratio(tp, tp + fp),
                "npv": _ratio(tn, tn + fn),
                "fpr": _ratio(fp, fp + tn),
                "fnr": _ratio(fn, fn + tp),
                "fdr": _ratio(fp, fp + tp),
                "f1": _ratio(2 * tp, 2 * tp + fp + fn),
                "mcc": _ratio(tp * tn - fp * fn, spread) or 0.0,
                "roc_auc": area,
            }
        )
    figures = {"accuracy": _ratio(int(counts.trace()), total)}
    for name in each[0]:
        defined = [value for one in each if (value := one[name]) is not None]
        figures[name] = _ratio(sum(defined), len(defined))
    return Metrics(figures, counts.tolist(), curves)


def _regression(sums: list[float], unit: float) -> Metrics:
    count, total, squares, squared_error, absolute_error = sums
    return Metrics(
        {
            "r2": _r2(count, total, squares, squared_error),
            "rmse": unit * math.sqrt(squared_error / count),
            "mae": unit * absolute_error / count,
        }
    )


def _r2(count: float, total: float, squares: float, squared_error: float) -> float | None:
    variation = squares - total**2 / max(count, 1)
    return 1 - squared_error / variation if variation > 0 else None


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
