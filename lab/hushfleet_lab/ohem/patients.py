"""Tables of patients: a row of measurements each, and a diagnosis of two kinds."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from sklearn.datasets import load_breast_cancer

from hushfleet.data.tables import read_table
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError

MAX_ROWS = 20_000
MAX_COLUMNS = 64
MIN_OF_EACH = 10


@dataclass(frozen=True)
class Patients:
    name: str
    rows: Floats  # [patient, measurement]
    labels: Ints  # 1 for the label that sorts last

    @classmethod
    def read(cls, path: Path) -> Self:
        """The last column is the diagnosis. Columns of text, such as names, are left out."""
        table = read_table(path)
        *columns, last = table.describe()
        names = [column.name for column in columns if column.kind == "number"]
        if not 2 <= len(names) <= MAX_COLUMNS or len(table) > MAX_ROWS:
            raise InputError(
                f"{path} has {len(table):,} rows and {len(names)} columns of measurements",
                f"It may have up to {MAX_ROWS:,} rows, and 2 to {MAX_COLUMNS} such columns.",
            )
        given = table.labels(last.name)
        kinds, labels = np.unique(given.drop_nulls().to_list(), return_inverse=True)
        patients = cls(path.stem, table.numbers(names)[given.is_not_null().to_numpy()], labels)
        if (
            len(kinds) != 2
            or np.bincount(patients.distinct().labels, minlength=2).min() < MIN_OF_EACH
        ):
            raise InputError(
                f"{path}: the last column, {last.name!r}, is not a diagnosis",
                f"It needs two values, each in at least {MIN_OF_EACH} distinct rows.",
            )
        return patients

    @classmethod
    def shipped(cls) -> Self:
        """The ten mean measurements of the Wisconsin biopsies. 1 is malignant."""
        rows, benign = load_breast_cancer(return_X_y=True)
        return cls("biopsies", rows[:, :10], 1 - benign)

    def distinct(self) -> Self:
        _, firsts = np.unique(np.nan_to_num(self.rows, nan=np.inf), axis=0, return_index=True)
        return replace(self, rows=self.rows[firsts], labels=self.labels[firsts])

    def versions(self) -> list[Self]:
        """The table without its duplicates and, if it has any, as it came."""
        distinct = self.distinct()
        leaky = replace(self, name=f"{self.name} with duplicates")
        return [distinct, leaky] if len(distinct.rows) < len(self.rows) else [distinct]
