"""What counts as normal running, for a fleet and for one device, and scoring windows against it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from hushfleet.codecs.anomaly import MAX_WIDTH, WINDOW, Detector, Monitor
from hushfleet.codecs.stored import StoredArray
from hushfleet.data.schema import Scaling, Schema
from hushfleet.ml import quality
from hushfleet.ml.quality import Tolerances
from hushfleet.support.arrays import Arrays, Bools, Floats
from hushfleet.support.formats import Document, Versioned

# The share of normal windows that may raise an alert, unless the user sets another.
FALSE_ALARMS = 0.002

_TAIL_SHARE = 0.05  # of the normal scores, from which the rarer ones are extrapolated
_SCORE_EDGES = np.geomspace(1e-2, 1e3, 401)
_WINDOWS_AT_ONCE = 256


class ScoreTail(Versioned, frozen=True):
    """The highest normal scores, as an exponential tail: the method of peaks over a threshold."""

    start: float  # the score that _TAIL_SHARE of normal windows exceed
    scale: float  # and their mean excess over it

    @classmethod
    def fit(cls, scores: Floats, counts: Floats | None = None) -> Self:
        """Fit it to normal scores, each of which may stand for several windows."""
        weights = np.ones(len(scores)) if counts is None else counts
        start = np.quantile(scores, 1 - _TAIL_SHARE, weights=weights, method="inverted_cdf")
        excess = np.average(np.maximum(scores - start, 0), weights=weights) / _TAIL_SHARE
        return cls(start=max(float(start), _SCORE_EDGES[0].item()), scale=float(excess))

    def threshold(self, false_alarms: float) -> float:
        """Return the score that this share of normal windows exceeds."""
        return self.start + self.scale * math.log(_TAIL_SHARE / false_alarms)


# For a model that tallied nothing. Its alerts begin at about five deviations.
_ASSUMED_TAIL = ScoreTail(start=3, scale=0.6)
# A short baseline misses what is rare. So its tail is drawn toward this one, whose default
# threshold is just above the detector's own limits, as if so many spans had shown it.
_PRIOR_TAIL = ScoreTail(start=0.735, scale=0.1)
_PRIOR_SPANS = 200


class FleetNormal(Versioned, frozen=True):
    """How the fleet's sensors behaved in training."""

    tolerances: Tolerances
    tail: ScoreTail  # of the detector in `Baseline.of_fleet`

    @classmethod
    def from_tallies(cls, total: Mapping[str, Any], schema: Schema) -> Self | None:
        """Build it from the sum of the sites' `tally`. Return None if they had no windows."""
        if not total["anomaly_scores"].any():
            return None
        return cls(
            tolerances=Tolerances.from_tallies(total, schema),
            tail=ScoreTail.fit(_SCORE_EDGES, counts=total["anomaly_scores"]),
        )


def tally(schema: Schema, scaling: Scaling, recordings: list[Floats]) -> Arrays:
    """Count, in a site's unscaled [row, channel], all that `FleetNormal` is made from."""
    scorer = AnomalyScorer(schema, Baseline.of_fleet(schema, scaling, None).detector, threshold=1)
    scores = np.zeros(len(_SCORE_EDGES), np.int64)
    for rows in recordings:
        errors, _ = scorer.score(rows)
        np.add.at(scores, np.searchsorted(_SCORE_EDGES[:-1], errors.max(axis=1)), 1)
    standardised = [scaling.standardise(rows) for rows in recordings]
    return quality.tally(schema, standardised) | {"anomaly_scores": scores}


class Baseline(Document, frozen=True):
    """A detector, with the scores that it gives to normal running."""

    KIND = "baseline"

    channels: tuple[str, ...]
    detector: Detector
    tail: ScoreTail

    @classmethod
    def of_fleet(cls, schema: Schema, scaling: Scaling, normal: FleetNormal | None) -> Self:
        """Return one that compares each channel's level and spread with the whole fleet's."""
        width = len(schema.channels)
        span = _span(schema)
        detector = Detector(
            window=span,
            mean=scaling.mean,
            deviation=scaling.deviation,
            basis=StoredArray.of(np.empty((width * span, 0)), "<f4"),
            shape_limit=(1.0,) * width,
            level_limit=(1.0,) * width,
            drift=0,
        )
        return cls(schema.channels, detector, normal.tail if normal else _ASSUMED_TAIL)

    @classmethod
    def of_device(cls, schema: Schema, rows: Floats) -> Self:
        """Learn one from a device's own normal [row, channel]: `fewest_rows` or more."""
        detector = Detector.fit(rows, window=_span(schema))
        errors, _ = AnomalyScorer(schema, detector, threshold=1).score(rows)
        seen = ScoreTail.fit(errors.max(axis=1))
        weights = len(rows) / detector.window, _PRIOR_SPANS
        tail = ScoreTail(
            start=float(np.average([seen.start, _PRIOR_TAIL.start], weights=weights)),
            scale=float(np.average([seen.scale, _PRIOR_TAIL.scale], weights=weights)),
        )
        return cls(schema.channels, detector, tail)

    def fits(self, schema: Schema) -> bool:
        """Return whether it can score the windows of a release with this schema."""
        return self.channels == schema.channels and self.detector.window <= schema.window


def fewest_rows(schema: Schema) -> int:
    """Return the rows that a device's own baseline needs at the least."""
    return max(8 * WINDOW, 2 * schema.window)


class AnomalyScorer:
    """Runs a detector on a model's windows.

    The detector reads short spans, whatever the model's window. A window takes the worst of the
    spans that end among its new rows.
    """

    def __init__(self, schema: Schema, detector: Detector, threshold: float) -> None:
        self._schema = schema
        self._monitor = Monitor(detector, threshold)
        stride = max(1, detector.window // 2)
        ends = np.arange(schema.window, schema.window - schema.hop, -stride)
        starts = np.unique(np.maximum(ends - detector.window, 0))
        self._spans = starts[:, None] + np.arange(detector.window)  # [span, step] -> row

    def score(self, rows: Floats, ignored: Bools | None = None) -> tuple[Floats, Bools]:
        """Return the errors of the windows in unscaled rows, and which of them are behind an alert.

        Both are [window, channel], as is `ignored`, which marks the channels that are at fault.
        """
        hop = self._schema.hop
        starts = np.arange(0, len(rows) - self._schema.window + 1, hop)
        errors = np.empty((len(starts), rows.shape[1]))
        alerting = np.empty(errors.shape, bool)
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            some = slice(first, first + _WINDOWS_AT_ONCE)
            # Taken by channel, each span's steps lie together in memory.
            spans = rows.T.take(starts[some, None, None] + self._spans, axis=1).transpose(
                1, 2, 0, 3
            )
            errors[some], alerting[some] = self._monitor.assess(
                spans, rows_apart=hop, ignored=None if ignored is None else ignored[some]
            )
        return errors, alerting


def _span(schema: Schema) -> int:
    """Return how many rows the detector reads at once."""
    return min(WINDOW, schema.window, MAX_WIDTH // len(schema.channels))
