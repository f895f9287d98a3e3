"""Finding the table in a text file: its separator, its header and its way of writing numbers."""

import csv
import itertools
import re
from collections import Counter

import polars as pl

from hushfleet.errors import InputError

MAX_COLUMNS = 10_000
MISSING = ["", "?", "-", "na", "n/a", "#n/a", "nan", "null"]

_SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+\u2212]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")


def parse(text: str) -> pl.DataFrame:
    """Return a column of numbers or of text for each one in the file that is not blank."""
    lines = (line for line in re.finditer(r".+", text) if line[0].strip(" \t,;|"))
    sample = list(itertools.islice(lines, _SAMPLE_LINES))
    if not sample:
        raise InputError("it is empty")
    separator = _separator([line[0] for line in sample])
    rows = [_split(line[0], separator) for line in sample]
    start = _first_row(rows)
    width = max(map(len, rows[start:]))
    if width > MAX_COLUMNS:
        raise InputError(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}")

    cells = _cells(text[sample[start].start() :], separator, width)
    if _is_header(rows[start], rows[start + 1 :]):
        names, cells = cells.row(0), cells[1:]
        _refuse_overhang(cells, len(rows[start]), separator)
    else:
        names = (None,) * width
    cells = cells.select(pl.when(~pl.all().str.to_lowercase().is_in(MISSING)).then(pl.all()))
    columns = [
        column.alias(name or str(number))
        for number, (name, column) in enumerate(zip(names, cells, strict=True), 1)
        if name or column.count()
    ]
    [(name, uses)] = Counter(c.name.casefold() for c in columns).most_common(1) or [("", 0)]
    if uses > 1:
        raise InputError(f"{uses} columns are named {name!r}", "Rename all but one.")
    return _with_numbers(pl.DataFrame(columns))


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        line = line.replace("\t", " ").strip()
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"it is not a table: {error}") from None
    return [cell.strip() for cell in row]


def _separator(lines: list[str]) -> str:
    """The first separator that splits most lines. Commas and spaces also occur inside values."""
    for separator in "\t;|, ":
        split = [len(_split(line, separator)) > 1 for line in lines]
        if sum(split) > len(lines) / 2:
            return separator
    return ";"


def _first_row(rows: list[list[str]]) -> int:
    """Pass over titles: rows of words that fill no more than half of the table's width."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    return next(
        index
        for index, row in enumerate(rows)
        if _NUMBER.fullmatch(row[0]) or (filled[index] > usual / 2 and row[0] != "sep=")
    )


def _is_header(first: list[str], rest: list[list[str]]) -> bool:
    """A first row is data only if it has numbers, and no word above a column of numbers."""
    for index, cell in enumerate(first):
        if cell.lower() not in MISSING and not _NUMBER.fullmatch(cell):
            below = [_NUMBER.fullmatch(row[index]) for row in rest if index < len(row)]
            if sum(map(bool, below)) > len(below) / 2:
                return True
    return not any(map(_NUMBER.fullmatch, first))


def _cells(text: str, separator: str, width: int) -> pl.DataFrame:
    if separator == " ":
        tidy = pl.Series([text]).str.replace_all(r"[ \t]+", " ").str.replace_all(r"(?m)^ | $", "")
        text = tidy[0]
    # Polars takes the table's width from its first line, so that line is one of our own.
    names = separator.join(f"c{index}" for index in range(width))
    try:
        cells = pl.read_csv(f"{names}\n{text}".encode(), separator=separator, infer_schema=False)
    except pl.exceptions.PolarsError as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"its rows do not form one table ({cause})",
            "Look for a row with too many values, or a quote that is not closed.",
        ) from None
    cells = cells.select(pl.all().str.strip_chars().replace("", None))
    return cells.filter(pl.any_horizontal(pl.all().is_not_null()))


def _refuse_overhang(cells: pl.DataFrame, named: int, separator: str) -> None:
    for column in cells.get_columns()[named:]:
        if column.count():
            raise InputError(
                f"data row {column.is_not_null().arg_true()[0] + 1} has more values than "
                f"the header's {named}",
                f"Put quotes around values that contain {separator!r}.",
            )


def _with_numbers(cells: pl.DataFrame) -> pl.DataFrame:
    """Convert the columns that hold only numbers. One file has one decimal mark."""
    converted = {c.name: c.cast(pl.Float64, strict=False) for c in cells}
    failed = [c for c in cells if converted[c.name].count() < c.count()]
    if any(map(_looks_numeric, failed)):
        numeric = [c.str.replace("\u2212", "-") for c in cells if _looks_numeric(c)]
        mark, grouping = _marks(pl.concat(numeric).drop_nulls())
        for column in numeric:
            plain = column.str.replace_all(grouping, "", literal=True).str.replace(mark, ".")
            sound = ~column.str.contains(grouping, literal=True) | column.str.contains(
                rf"^[-+]?[1-9]\d{{0,2}}(\{grouping}\d{{3}})+({mark}\d*)?$"
            )
            if sound.all():
                converted[column.name] = plain.cast(pl.Float64, strict=False)
    return cells.with_columns(
        converted[c.name] for c in cells if converted[c.name].count() == c.count()
    )


def _looks_numeric(column: pl.Series) -> bool:
    return column.str.contains(f"^{_NUMBER.pattern}$").all()


def _marks(values: pl.Series) -> tuple[str, str]:
    """Return a pattern for the decimal mark, and the character that groups thousands."""

    def telling(mark: str) -> pl.Series:
        ends_with_fraction = values.str.contains(rf"^[^{mark}]*[{mark}]\d*([eE].*)?$")
        could_be_thousands = values.str.contains(rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
        return values.filter(ends_with_fraction & ~could_be_thousands)

    commas, points = telling(","), telling(".")
    if len(commas) and len(points):
        raise InputError(
            f"it mixes decimal commas ({commas[0]}) and points ({points[0]})", "Use one of them."
        )
    if len(commas):
        return ",", "."
    unclear = values.filter(values.str.contains(",", literal=True))
    if len(unclear) and not len(points):
        raise InputError(
            f"the comma in {unclear[0]} could mark decimals or thousands",
            "Save the file with decimal points and no thousands separator.",
        )
    return r"\.", ","
