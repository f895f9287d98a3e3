"""Running the release's device stage on windows."""

from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from hushfleet.data.schema import CLIP
from hushfleet.ml.device_stage import DeviceStage
from hushfleet.release import Release
from hushfleet.support.arrays import Floats, Ints
from hushfleet_edge.sources.readings import Origin, Readings
from hushfleet_edge.sources.windows import Windower, Windows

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
    next_rows: Ints  # for each window, the row where the one after it starts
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
        self._windower = Windower(schema, release.rate)
        self._uncounted_rows = 0  # the last ones, whose bad values are not yet in `counts`

    def take_over_from(self, earlier: "WindowPredictor") -> None:
        """Carry on with the window numbers, and the unused rows, of the last release."""
        self._next_window = earlier._next_window
        self._windower.take_over_from(earlier._windower)

    def predict(self, readings: Readings) -> tuple[list[LocalAnswer], EncodedWindows | None]:
        """Return the answers and the latents of the windows that these readings complete."""
        windows = self._windower.cut(readings)
        if not windows:
            return [], None

        # Bad readings are mended and never dropped, since the cloud sees counts of windows.
        overlap = self._schema.window - self._schema.hop if windows.continues else 0
        self._uncounted_rows = len(windows.rows) - overlap
        scaled = self._release.scaling.apply(windows.rows, on_bad_values=self._count_bad_values)
        latents, scores, anomaly = self._run_stage(scaled, len(windows))
        encoded = EncodedWindows(
            origin=readings.origin,
            next_rows=windows.next_rows,
            latents=latents,
            times=windows.times,
            anomaly=anomaly,
        )
        return self._answers(windows, encoded, scores), encoded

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

    def _answers(
        self, windows: Windows, encoded: EncodedWindows, scores: Floats
    ) -> list[LocalAnswer]:
        first_window = self._next_window
        self._next_window += len(encoded)
        self._counts["windows"] += len(encoded)
        each = zip(
            windows.first_rows.tolist(),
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
                row=first_row + 1,
                label=label,
                confidence=confidence,
                anomaly=round(anomaly, 6),
                alert=anomaly > self._threshold,
            )
            for number, (first_row, time, (label, confidence), anomaly) in enumerate(
                each, first_window
            )
        ]
