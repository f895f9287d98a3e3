"""Readings of a sensor network, as [frame, sensor]: one frame for each moment."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.metrics import mean_squared_error

from hushfleet.data.tables import read_table
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError
from hushfleet_lab.findings import Setup

MIN_FRAMES = 200
MAX_FRAMES = 100_000
MIN_SENSORS = 10
MAX_SENSORS = 256
_TRAINING = 0.8


@dataclass(frozen=True)
class Frames:
    training: Floats
    test: Floats


def find(setup: Setup) -> tuple[Path, Floats] | None:
    """Return the user's table and its readings, with a column for each sensor, or None."""
    if not (paths := setup.find("intel_lab/temperature_grid.txt", "temperature_grid.txt")):
        return None
    table = read_table(paths[0])
    names = [c.name for c in table.describe() if c.kind == "number" and c.missing < len(table)]
    if not (MIN_FRAMES <= len(table) <= MAX_FRAMES and MIN_SENSORS <= len(names) <= MAX_SENSORS):
        raise InputError(
            f"{paths[0]} has {len(table):,} rows and {len(names)} columns of readings",
            f"It needs a column for each of {MIN_SENSORS} to {MAX_SENSORS} sensors, and "
            f"{MIN_FRAMES} to {MAX_FRAMES:,} rows.",
        )
    return paths[0], table.numbers(names)


def split(readings: Floats) -> Frames:
    """Split frames into training and, from the last fifth, test.

    A missing reading becomes its sensor's mean in training.
    """
    cut = int(_TRAINING * len(readings))
    means = np.ma.masked_invalid(readings[:cut]).mean(0)
    filled = np.where(np.isnan(readings), means.filled(means.mean()), readings)
    if not (filled[:cut].var() > 0 and filled[cut:].var() > 0):
        raise InputError("the readings must vary, in the first four fifths and in the last")
    return Frames(filled[:cut], filled[cut:])


def quality(readings: Floats, again: Floats) -> float:
    """1 - MSE / variance: equation 6 of the VAE paper, and equation 28 of the CCE paper."""
    return float(1 - mean_squared_error(readings, again) / readings.var())
