"""The one reader of users' files. Polars loads when the first file is read."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from hushfleet.arrays import Floats, Ints
from hushfleet.data import clock, notation
from hushfleet.data.options import DEFAULTS, Ambiguous, ReadOptions, setting
from hushfleet.errors import InputError

if TYPE_CHECKING:
    import polars as pl

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".xlsx", ".npy")
PIECE = 2**20  # characters


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "time", "text"]
    missing: int
    min: float | datetime | None
    max: float | datetime | None


@dataclass(frozen=True)
class Table:
    """A file's rows. Columns match by name in any case; without a header they are 1, 2, 3..."""

    path: Path
    frame: pl.DataFrame  # times stay as the file has them
    options: ReadOptions = DEFAULTS  # with what the file has shown filled in
    first_row: int = 0  # of a piece, in its file
    passed_over: tuple[str, ...] = ()  # titles, units and totals

    def __len__(self) -> int:
        return self.frame.height

    def describe(self) -> list[Column]:
        for name in filter(None, self.options.missing_by_column()):
            self.column(name)  # a misspelt one would have no effect
        timed, times = self.time_columns(), self.times()
        known = np.empty(0, np.int64) if times is None else times[times != clock.NO_TIME]
        ends = (known.min(), known.max()) if len(known) else ()
        first, last = [clock.EPOCH + timedelta(microseconds=int(e)) for e in ends] or (None, None)

        def one(column: pl.Series) -> Column:
            if column.name in timed:
                return Column(column.name, "time", column.null_count(), first, last)
            if not column.dtype.is_numeric():
                return Column(column.name, "text", column.null_count(), None, None)
            finite = column.filter(column.is_finite())
            low, high = cast(tuple[float | None, float | None], (finite.min(), finite.max()))
            return Column(column.name, "number", len(column) - len(finite), low, high)

        return [one(column) for column in self.frame]

    def numbers(self, names: Sequence[str]) -> Floats:
        """Return [row, name], with NaN for a value that is missing or infinite."""
        rows = np.empty((len(names), len(self)))
        for index, column in enumerate(map(self.column, names)):
            if not column.dtype.is_numeric():
                raise self.not_a_number(column.name)
            rows[index] = column.to_numpy()
        rows[np.isinf(rows)] = np.nan
        return rows.T

    def not_a_number(self, name: str) -> InputError:
        """The error that points to the first word in a column."""
        missing, mark = notation.Missing.of(self.options, name), self.options.decimal or "."
        cells = enumerate(self.column(name).cast(str), self.first_row + 1)
        words = ((row, cell) for row, cell in cells if cell and missing.reading(cell, mark) is None)
        row, cell = next(words, (self.first_row + 1, ""))
        return InputError(
            f"{self.path}: column {name!r} has {cell[:80]!r} in data row {row}, which is not a "
            "number",
            f"Correct it. If it stands for no value: {setting('missing', 'it')}",
        )

    def labels(self, name: str) -> pl.Series:
        """Return a column as text, so that 1 and 1.0 are the same label."""
        column = self.column(name)
        if column.dtype.is_numeric():
            return column.cast(str).str.strip_suffix(".0")
        return column.cast(str).str.normalize("NFC")

    def column(self, name: str) -> pl.Series:
        with _blaming(f"{self.path}: "):
            return self.frame[clock.find_column(name, self.frame.columns)]

    def time_columns(self) -> tuple[str, ...]:
        """None, one, or a date and a time of day."""
        found = self._clock()
        return found.columns if found else ()

    def times(self) -> Ints | None:
        """Each row's microseconds since 1970 UTC, or NO_TIME. None without a time column."""
        from hushfleet.data import columns

        if not (found := self._clock()):
            return None
        with _blaming(f"{self.path}: "):
            options = columns.with_date_order(self.frame[list(found.columns)], self.options)
            counts = columns.microseconds(self.frame, found, options)
        return counts.fill_null(clock.NO_TIME).to_numpy()

    def _clock(self) -> clock.Clock | None:
        from hushfleet.data import columns

        mark = self.options.decimal or "."
        examples = {
            c.name: columns.example(c).replace(".", mark if c.dtype.is_numeric() else ".")
            for c in self.frame
        }
        with _blaming(f"{self.path}: "):
            return clock.find_clock(examples, self.options)


def read_table(path: Path, options: ReadOptions = DEFAULTS) -> Table:
    """Read a whole file. Its name tells Parquet, xlsx, .npy and gzip; anything else is text."""
    from hushfleet.data.delimited import MAX_CHARACTERS

    [table] = read_pieces(path, options, size=MAX_CHARACTERS)
    return table


def read_pieces(
    path: Path,
    options: ReadOptions = DEFAULTS,
    *,
    size: int = PIECE,
    verbatim: bool = False,
    text: Collection[str] = (),
) -> Iterator[Table]:
    """Read a file of any length in flat memory, about `size` characters at a time.

    With `verbatim`, text stays as it was written, spaces and NA included. Codes such as 007 are
    then text, and so are the columns named in `text`.
    """
    from hushfleet.data import columns, containers

    def look_ahead() -> ReadOptions:
        """What one piece leaves unclear, a later one may show."""
        shown = options
        for cells in containers.pieces(path, given, size):
            with contextlib.suppress(Ambiguous):
                shown = columns.with_decimal(cells, shown)
            with contextlib.suppress(Ambiguous):
                shown = columns.with_date_order(cells.frame, shown)
        return shown

    given, looked, first_row = options, size >= 2**30 or not path.is_file(), 0
    blank: set[str] | None = None
    with _blaming(f"cannot read {path}: "):
        for cells in containers.pieces(path, given, size):
            try:
                options = columns.with_decimal(cells, options)
                options = columns.with_date_order(cells.frame, options)
            except Ambiguous:  # unclear dates matter only to a caller of Table.times
                options, looked = options if looked else look_ahead(), True
                options = columns.with_decimal(cells, options)
            frame = columns.typed(cells, options, verbatim, text)
            empty = {name for name in cells.unnamed if not cells.frame[name].count()}
            blank = empty if blank is None else blank & empty
            if frame.width == len(blank):
                raise InputError("it has no columns")
            yield Table(path, frame.drop(blank), options, first_row, cells.passed_over)
            first_row += frame.height


@contextlib.contextmanager
def _blaming(prefix: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(f"{prefix}it is not UTF-8 text", "Save it as CSV UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{prefix}{getattr(error, 'strerror', 0) or error}") from None
    except InputError as error:
        raise InputError(prefix + error.fault, error.hint) from None


def find_tables(path: Path) -> list[Path]:
    """Return the file itself, or the data files at any depth in a folder, by name."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    found = sorted(file for file in path.rglob("*") if is_table(file.relative_to(path)))
    if not found:
        raise InputError(
            f"{path} holds no data files",
            f"Their names end in {', '.join(SUFFIXES)}. Text may be gzipped.",
        )
    return found


def is_table(path: Path) -> bool:
    hidden = any(part.startswith((".", "~$")) for part in path.parts)
    name = path.name.lower()
    known = name.endswith(SUFFIXES) or name.removesuffix(".gz").endswith(TEXT_SUFFIXES)
    return known and not hidden and not name.startswith(("readme", "licen"))
