"""The one reader of users' files. Polars loads when the first file is read."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from hushfleet.data import notation, timestamps
from hushfleet.data.names import find_columns, key
from hushfleet.data.options import DEFAULTS, Ambiguous, ReadOptions, setting
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError

if TYPE_CHECKING:
    import polars as pl

    from hushfleet.data.delimited import Cells

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat", ".jsonl", ".ndjson")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".xlsx", ".npy")
PIECE = 2**20  # characters
MAX_BYTES = 2**30  # of a whole table, in memory


@dataclass(frozen=True)
class Column:
    """What `Table.describe` says of one column."""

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
    repeated_hour: timestamps.RepeatedHour | None = None  # which the pieces of a file share

    def __len__(self) -> int:
        return self.frame.height

    def __contains__(self, name: str) -> bool:
        return key(name) in map(key, self.frame.columns)

    def describe(self) -> list[Column]:
        timed = self.time_columns()
        times = self.times()
        known = np.empty(0, np.int64) if times is None else times[times != timestamps.NO_TIME]
        ends = (known.min(), known.max()) if len(known) else ()
        first, last = [timestamps.EPOCH + timedelta(microseconds=int(e)) for e in ends] or (
            None,
            None,
        )

        def one(column: pl.Series) -> Column:
            if column.name in timed:
                return Column(
                    name=column.name, kind="time", missing=column.null_count(), min=first, max=last
                )
            if not column.dtype.is_numeric():
                return Column(
                    name=column.name, kind="text", missing=column.null_count(), min=None, max=None
                )
            finite = column.filter(column.is_finite())
            low, high = cast(tuple[float | None, float | None], (finite.min(), finite.max()))
            return Column(
                name=column.name,
                kind="number",
                missing=len(column) - len(finite),
                min=low,
                max=high,
            )

        return [one(column) for column in self.frame]

    def numbers(self, names: Sequence[str]) -> Floats:
        """Return [row, name], with NaN for a value that is missing or infinite."""
        rows = np.empty((len(names), len(self)))
        for index, column in enumerate(self._columns(names)):
            if not column.dtype.is_numeric():
                raise self.not_a_number(column.name)
            rows[index] = column.to_numpy()
        rows[np.isinf(rows)] = np.nan
        return rows.T

    def not_a_number(self, name: str) -> InputError:
        """The error that points to the first word in a column."""
        missing = notation.Missing.of(self.options, name)
        mark = self.options.decimal or "."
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
        return self._columns([name])[0]

    def time_columns(self) -> tuple[str, ...]:
        """Return the columns that hold the time: none, one, or a date and a time of day."""
        return self._time_reader.columns if self._time_reader else ()

    def times(self) -> Ints | None:
        """Each row's microseconds since 1970 UTC, or NO_TIME. None without a time column."""
        return self._times

    def _columns(self, names: Sequence[str]) -> list[pl.Series]:
        with _prefixing_errors(f"{self.path}: "):
            return [self.frame[name] for name in find_columns(names, self.frame.columns)]

    @cached_property
    def _times(self) -> Ints | None:
        from hushfleet.data import columns

        if not self._time_reader:
            return None
        with _prefixing_errors(f"{self.path}: "):
            counts = columns.microseconds(self.frame, self._time_reader, self.options)
        times = counts.fill_null(timestamps.NO_TIME).to_numpy()
        repeated_hour = self.repeated_hour or timestamps.RepeatedHour(self.options.time_zone)
        return repeated_hour.resolve(times) if self._time_reader.local else times

    @cached_property
    def _time_reader(self) -> timestamps.TimeReader | None:
        from hushfleet.data import columns

        mark = self.options.decimal or "."
        examples = {
            c.name: columns.example(c).replace(".", mark if c.dtype.is_numeric() else ".")
            for c in self.frame
        }
        with _prefixing_errors(f"{self.path}: "):
            return timestamps.find_time_reader(examples, self.options)


def read_table(path: Path, options: ReadOptions = DEFAULTS) -> Table:
    """Read a whole file. Its name tells Parquet, xlsx, .npy and gzip; anything else is text."""
    import polars as pl

    def read(text: Collection[str]) -> Iterator[Table]:
        room = float(MAX_BYTES)
        for piece in read_pieces(path, options, size=4 * PIECE, text=text):
            room -= piece.frame.estimated_size()
            if room < 0:
                raise InputError(f"{path} holds more than 1 GiB", "Split it into recordings.")
            yield piece

    pieces = list(read(text=()))
    if len(pieces) == 1:
        return pieces[0]
    filled = [column for piece in pieces for column in piece.frame if column.count()]
    words = {column.name for column in filled if column.dtype == pl.String}
    if words & {column.name for column in filled if column.dtype != pl.String} and path.is_file():
        pieces = list(read(text=words))
    widest = max((piece.frame for piece in pieces), key=lambda frame: frame.width)
    frame = pl.concat([widest.clear(), *(piece.frame for piece in pieces)], how="diagonal_relaxed")
    passed_over = tuple(row for piece in pieces for row in piece.passed_over)
    return Table(path, frame, pieces[-1].options, 0, passed_over)


def read_pieces(
    path: Path,
    options: ReadOptions = DEFAULTS,
    *,
    size: int = PIECE,
    verbatim: bool = False,
    text: Collection[str] = (),
) -> Iterator[Table]:
    """Read a file of any length in flat memory, about `size` characters at a time.

    The columns named in `text` are text. With `verbatim`, so are codes such as 007, and text stays
    as it was written, spaces and NA included.
    """
    from hushfleet.data import columns, containers

    def learned_options(
        learn: Callable[[Cells, ReadOptions], ReadOptions], cells: Cells
    ) -> ReadOptions:
        """Return the options with what these cells show, looking ahead if they are unclear."""
        try:
            return learn(cells, options)
        except Ambiguous:
            for later in containers.pieces(path, given, size) if path.is_file() else ():
                with contextlib.suppress(Ambiguous):
                    if (learned := learn(later, options)) != options:
                        return learned
            raise

    given = options
    first_row = 0
    dated = not verbatim
    blank: set[str] | None = None
    repeated_hour = timestamps.RepeatedHour(options.time_zone)
    with _prefixing_errors(f"cannot read {path}: "):
        for cells in containers.pieces(path, given, size):
            options = learned_options(columns.with_decimal, cells)
            try:
                options = learned_options(columns.with_date_order, cells) if dated else options
            except Ambiguous:  # unclear dates matter only to a caller of Table.times
                dated = False
            frame = columns.typed(cells, options, verbatim, text)
            empty = {name for name in cells.unnamed if not cells.frame[name].count()}
            blank = empty if blank is None else blank & empty
            if frame.width == len(blank):
                raise InputError("it has no columns")
            yield Table(
                path, frame.drop(blank), options, first_row, cells.passed_over, repeated_hour
            )
            first_row += frame.height


@contextlib.contextmanager
def _prefixing_errors(prefix: str) -> Iterator[None]:
    """Turn a failure to read into an InputError that begins with the prefix."""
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
        raise InputError(f"{path} does not exist", "Correct the path.")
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
    """Whether the name is a data file's, and not hidden, a readme or a licence."""
    hidden = any(part.startswith((".", "~$")) for part in path.parts)
    name = path.name.lower()
    known = name.endswith(SUFFIXES) or name.removesuffix(".gz").endswith(TEXT_SUFFIXES)
    return known and not hidden and not name.startswith(("readme", "licen"))
