"""The one reader of users' files."""

import gzip
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import polars as pl

from hushfleet.arrays import Floats
from hushfleet.data import delimited
from hushfleet.errors import InputError

MAX_CHARACTERS = 2**30
SUFFIXES = (".csv", ".tsv", ".txt", ".data", ".dat")


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "text"]
    missing: int
    min: float | None
    max: float | None


@dataclass(frozen=True)
class Table:
    """A file's rows. Columns match by name in any case; without a header they are 1, 2, 3..."""

    path: Path
    frame: pl.DataFrame

    def __len__(self) -> int:
        return self.frame.height

    def describe(self) -> list[Column]:
        def one(column: pl.Series) -> Column:
            if not column.dtype.is_numeric():
                return Column(column.name, "text", column.null_count(), None, None)
            finite = column.filter(column.is_finite())
            low, high = cast(tuple[float | None, float | None], (finite.min(), finite.max()))
            return Column(column.name, "number", len(column) - len(finite), low, high)

        return [one(column) for column in self.frame]

    def numbers(self, names: Sequence[str]) -> Floats:
        """Return [row, name], with NaN for a value that is missing or infinite."""
        columns = [self.column(name) for name in names]
        for column in columns:
            if not column.dtype.is_numeric():
                unread = column.str.replace(",", ".").cast(pl.Float64, strict=False).is_null()
                row = (unread & column.is_not_null()).arg_max() or 0
                raise InputError(
                    f"{self.path}: column {column.name!r} has {column[row]!r} in data row "
                    f"{row + 1}, which is not a number",
                    "Correct it, or leave the cell empty.",
                )
        return pl.DataFrame(columns).select(pl.when(pl.all().is_finite()).then(pl.all())).to_numpy()

    def labels(self, name: str) -> pl.Series:
        """Return a column as text, so that 1 and 1.0 are the same label."""
        column = self.column(name)
        if column.dtype.is_numeric():
            return column.cast(pl.String).str.strip_suffix(".0")
        return column.str.normalize("NFC")

    def column(self, name: str) -> pl.Series:
        for column in self.frame:
            if column.name.casefold() == name.casefold():
                return column
        raise InputError(
            f"{self.path} has no column {name!r}",
            f"Its columns are: {', '.join(self.frame.columns[:50])}.",
        )


def read_table(path: Path) -> Table:
    """Read delimited UTF-8 text, gzipped if its name ends in .gz."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise InputError("it holds more than 1 GiB of text", "Split it into recordings.")
        if "\0" in text:
            raise UnicodeError
        return Table(path, delimited.parse(text))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text", "Save it as CSV UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: {error.fault}", error.hint) from None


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
            f"Their names end in {', '.join(SUFFIXES)}, or that + .gz.",
        )
    return found


def is_table(path: Path) -> bool:
    hidden = any(part.startswith((".", "~$")) for part in path.parts)
    name = path.name.lower().removesuffix(".gz")
    return name.endswith(SUFFIXES) and not hidden and not name.startswith(("readme", "licen"))
