"""What a file of any length holds, from one pass over its pieces."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from hushfleet.data.names import find_columns
from hushfleet.data.options import DEFAULTS, ReadOptions
from hushfleet.data.tables import PIECE, Column, read_pieces
from hushfleet.data.timing import Timing


@dataclass(frozen=True)
class Summary:
    rows: int
    columns: list[Column]
    timing: Timing | None
    passed_over: list[str]

    @classmethod
    def of(cls, path: Path, options: ReadOptions = DEFAULTS) -> Self:
        rows, passed_over, times = 0, list[str](), [np.empty(0, np.int64)]
        parts = defaultdict[str, list[tuple[Column, int]]](list)
        for table in read_pieces(path, options, size=4 * PIECE):
            rows += len(table)
            passed_over += table.passed_over
            for column in table.describe():
                parts[column.name].append((column, len(table) - column.missing))
            if (found := table.times()) is not None:
                times.append(found)
        find_columns(options.missing_columns, parts)
        columns = [_joined(each, rows) for each in parts.values()]
        return cls(rows, columns, Timing.of(np.concatenate(times)), passed_over)


def _joined(parts: list[tuple[Column, int]], rows: int) -> Column:
    """From a column in each piece, with its count of values. One word makes it text."""
    filled = [column for column, count in parts if count] or [parts[0][0]]
    kind = max((column.kind for column in filled), key=("number", "time", "text").index)
    ends = [end for c in filled if c.kind == kind for end in (c.min, c.max) if end is not None]
    missing = rows - sum(count for _, count in parts)
    return Column(filled[0].name, kind, missing, min(ends, default=None), max(ends, default=None))
