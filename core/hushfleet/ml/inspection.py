"""Judging a stream's windows: can each be trusted, and is it normal?"""

import functools
from dataclasses import dataclass

import numpy as np

from hushfleet.data.schema import Scaling, Schema
from hushfleet.ml.normal import FALSE_ALARMS, AnomalyScorer, Baseline, FleetNormal
from hushfleet.ml.quality import Quality, QualityCheck
from hushfleet.support.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Inspection:
    """What was found in some windows."""

    quality: Ints  # [window], of `Quality`
    at_fault: Bools  # [window, channel]
    anomaly: Floats  # [window]: an alert begins above 1
    anomalous: Bools  # [window, channel]: the channels behind an anomaly's alert

    @property
    def alerts(self) -> Bools:
        return np.asarray((self.quality != Quality.OK) | self.anomalous.any(axis=1))

    @property
    def blamed(self) -> Bools:
        """[window, channel]: the channels at fault, or else those behind an anomaly."""
        return np.where((self.quality != Quality.OK)[:, None], self.at_fault, self.anomalous)


class Inspector:
    """Compares windows with the fleet's baseline, until it is given the device's own."""

    def __init__(
        self,
        schema: Schema,
        scaling: Scaling,
        normal: FleetNormal | None,
        false_alarms: float = FALSE_ALARMS,
    ) -> None:
        self._schema = schema
        self._false_alarms = false_alarms
        self._fleet_deviation = np.array(scaling.deviation)
        self._middles = [np.array(scaling.mean)]  # a reading is in range if it is near any of them
        self._check = QualityCheck(schema, normal.tolerances if normal else None)
        self._compare_with(Baseline.of_fleet(schema, scaling, normal))

    def adopt(self, baseline: Baseline) -> None:
        """Compare with this device's own baseline from now on."""
        self._compare_with(baseline)
        if not self._schema.label:  # no answer depends on its readings being like the fleet's
            self._middles[1:] = [np.array(baseline.detector.mean)]

    def inspect(
        self, rows: Floats, *, continues: bool, wrong_rate: bool = False, any_level: bool = False
    ) -> Inspection:
        """Judge the whole windows in unscaled [row, channel].

        With `continues`, they follow the last call's. With `any_level`, none is out of range.
        """
        with np.errstate(over="ignore"):
            offsets = functools.reduce(np.minimum, (np.abs(rows - each) for each in self._middles))
            distances = offsets / self._fleet_deviation
        if any_level:
            distances = distances.clip(max=0)  # which keeps the NaNs
        quality, at_fault = self._check.faults(rows, distances, continues=continues)
        if wrong_rate:
            quality[:] = Quality.WRONG_RATE
            at_fault[:] = True
        errors, anomalous = self._scorer.score(rows, ignored=at_fault if quality.any() else None)
        return Inspection(quality, at_fault, errors.max(axis=1) / self._threshold, anomalous)

    def _compare_with(self, baseline: Baseline) -> None:
        self._threshold = baseline.tail.threshold(self._false_alarms)
        self._scorer = AnomalyScorer(self._schema, baseline.detector, self._threshold)
