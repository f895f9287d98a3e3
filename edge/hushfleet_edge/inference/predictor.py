"""Cutting readings into windows, and running the release's device stage on them."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from hushfleet.data.schema import CLIP
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.release import Release
from hushfleet.support.arrays import Floats
from hushfleet_edge.sources.readings import Origin, Readings

_BATCH_VALUES = 2**15  # readings in one call of the model: its activations then stay in cache


class LocalAnswer(msgspec.Struct, frozen=True, gc=False):
    """The device's own answer for one window."""

    window: int  # the number that a reader sees on the cloud's answer
    time: float  # of the window's last row, in seconds since 1970
    source: str
    row: int  # of the window's first reading, from 1
    label: str | float  # a class, or a regression's value
    confidence: float | None  # None for a regression
    anomaly: float  # the autoencoder's error
    alert: bool  # whether that is above the release's threshold


@dataclass(frozen=True)
class EncodedWindows:
    """What the cloud is to get of some consecutive windows."""

    origin: Origin
    next_rows: range  # for each window, the row where the one after it starts
    latents: Floats  # [window, latent]
    times: Floats  # seconds since 1970
    anomaly: Floats

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, part: slice) -> "EncodedWindows":
        return EncodedWindows(
            origin=self.origin,
            next_rows=self.next_rows[part],
            latents=self.latents[part],
            times=self.times[part],
            anomaly=self.anomaly[part],
        )


class WindowPredictor:
    """Answers each window as soon as its last row is here."""

    def __init__(
        self, release: Release, stage: DeviceStage, counts: Counter[str], first_window: int = 0
    ) -> None:
        self._release = release
        self._stage = stage
        self._counts = counts
        self._next_window = first_window
        self._schema = schema = release.job_config.data
        self._threshold = release.anomaly_threshold or np.inf
        self._batch_size = max(1, _BATCH_VALUES // (schema.window * len(schema.channels)))
        # [window, step] -> row, for one batch
        self._steps = np.arange(self._batch_size)[:, None] * schema.hop + np.arange(schema.window)
        self._tail: Floats = np.empty((0, len(schema.channels)))  # rows that a window still needs
        self._uncounted_rows = 0  # the last ones, whose bad values are not yet in `counts`

    def take_over_from(self, earlier: "WindowPredictor") -> None:
        """Carry on with the window numbers, and the unused rows, of the last release."""
        self._next_window = earlier._next_window
        if earlier._schema.channels == self._schema.channels:
            self._tail = earlier._tail[max(0, len(earlier._tail) - self._schema.window + 1) :]

    def predict(self, readings: Readings) -> tuple[list[LocalAnswer], EncodedWindows | None]:
        """Return the answers and the latents of the windows that these readings complete."""
        window, hop = self._schema.window, self._schema.hop
        held = len(self._tail) if readings.continues else 0
        rows = readings.columns(self._schema.channels)
        self._uncounted_rows = min(self._uncounted_rows, held) + len(rows)
        if held:
            rows = np.concatenate([self._tail, rows])
        count = max(0, (len(rows) - window) // hop + 1)
        self._tail = rows[count * hop :]
        if not count:
            return [], None

        # Bad readings are mended and never dropped, since the cloud sees counts of windows.
        scaled = self._release.scaling.apply(rows, on_bad_values=self._count_bad_values)
        self._uncounted_rows = 0
        latents, scores, anomaly = self._run_stage(scaled, count)
        first_row = readings.first_row - held
        encoded = EncodedWindows(
            origin=readings.origin,
            next_rows=range(first_row + hop, first_row + hop * (count + 1), hop),
            latents=latents,
            times=readings.times[window - 1 - held :: hop] / 1e6,
            anomaly=anomaly,
        )
        return self._answers(encoded, scores), encoded

    def _count_bad_values(self, standardised: Floats) -> None:
        new = standardised[-self._uncounted_rows :]
        self._counts["missing_values"] += int(np.isnan(new).sum())
        self._counts["out_of_range_values"] += int((np.abs(new) > CLIP).sum())

    def _run_stage(self, scaled: Floats, count: int) -> tuple[Floats, Floats, Floats]:
        """Return the latents, scores and anomaly scores of the first `count` windows."""
        outputs = []
        for first in range(0, count, self._batch_size):
            windows = scaled[first * self._schema.hop :].take(self._steps[: count - first], axis=0)
            outputs.append(self._stage(windows.swapaxes(1, 2)))
        if len(outputs) == 1:
            return outputs[0]
        latents, scores, anomaly = map(np.concatenate, zip(*outputs, strict=True))
        return latents, scores, anomaly

    def _answers(self, encoded: EncodedWindows, scores: Floats) -> list[LocalAnswer]:
        first_window = self._next_window
        self._next_window += len(encoded)
        self._counts["windows"] += len(encoded)
        hop = self._schema.hop
        each = zip(
            encoded.next_rows,
            encoded.times.tolist(),
            self._release.verdicts(scores),
            encoded.anomaly.tolist(),
            strict=True,
        )
        return [
            LocalAnswer(
                window=number,
                time=time,
                source=encoded.origin.name,
                row=next_row - hop + 1,
                label=label,
                confidence=confidence,
                anomaly=round(anomaly, 6),
                alert=anomaly > self._threshold,
            )
            for number, (next_row, time, (label, confidence), anomaly) in enumerate(
                each, first_window
            )
        ]
