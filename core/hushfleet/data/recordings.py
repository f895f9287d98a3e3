"""Labelled recordings, for training and scoring."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from hushfleet.arrays import Floats, Ints
from hushfleet.data.schema import Scaling, Schema
from hushfleet.data.tables import read_table
from hushfleet.errors import InputError

UNLABELLED = -1


@dataclass(frozen=True)
class Recording:
    rows: Floats  # [row, channel]
    labels: Ints  # [row], an index into the schema's classes

    @classmethod
    def read(cls, path: Path, schema: Schema) -> Self:
        table = read_table(path)
        labels = table.labels(schema.label)
        known = {name.casefold(): index for index, name in enumerate(schema.class_names)}
        found = {label: known.get(label.casefold()) for label in labels.drop_nulls().unique()}
        if strangers := sorted(label for label, index in found.items() if index is None):
            raise InputError(
                f"{path} has the label {strangers[0]!r}, which is not among the classes",
                "Correct the file, or add the class to the job.",
            )
        indices = labels.replace_strict(found, default=UNLABELLED, return_dtype=pl.Int64)
        return cls(table.numbers(schema.channels), indices.to_numpy())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Ints) -> "Recording":
        return Recording(self.rows[rows], self.labels[rows])

    def scaled(self, scaling: Scaling) -> "Recording":
        return Recording(scaling.apply(self.rows), self.labels)

    def windows(self, schema: Schema) -> tuple[Floats, Ints]:
        """Return the windows, each with the label of its middle row."""
        windows = schema.windows(self.rows)
        return windows, self.labels[schema.window // 2 :: schema.hop][: len(windows)]


def hold_out(
    recordings: list[Recording], schema: Schema, share: float
) -> tuple[list[Recording], list[Recording]]:
    """Split into training and validation, so that no reading is in both."""
    if schema.window == 1:
        return _hold_out_rows(recordings, share)
    training, validation = list[Recording](), list[Recording]()
    for recording in recordings:
        # The end of each labelled stretch, so that validation sees every class.
        changes = np.flatnonzero(np.diff(recording.labels)) + 1
        held = np.zeros(len(recording), bool)
        for start, end in zip([0, *changes], [*changes, len(recording)], strict=True):
            if (count := int((end - start) * share)) >= schema.window:
                held[end - count : end] = True
        if not held.any():
            held[len(held) - int(len(held) * share) :] = True
        edges = np.flatnonzero(np.diff(held)) + 1
        for start, end in zip([0, *edges], [*edges, len(recording)], strict=True):
            if end - start >= schema.window:
                (validation if held[start] else training).append(recording[start:end])
    return training, validation


def _hold_out_rows(
    tables: list[Recording], share: float
) -> tuple[list[Recording], list[Recording]]:
    """Copies of a row stay on one side, or validation would reward memory."""
    rows = np.concatenate([table.rows for table in tables])
    table = Recording(rows, np.concatenate([table.labels for table in tables]))
    distinct, kind = np.unique(np.nan_to_num(rows, nan=np.inf), axis=0, return_inverse=True)
    held = (np.random.default_rng(0).permutation(len(distinct)) < len(distinct) * share - 1)[kind]
    training, validation = table[np.flatnonzero(~held)], table[np.flatnonzero(held)]
    return [training] if len(training) else [], [validation] if len(validation) else []
