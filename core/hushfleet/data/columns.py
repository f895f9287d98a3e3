"""The rules of `notation` and `clock`, applied to whole columns.

Polars converts the common spellings. Whatever it leaves goes through the rule for one cell.
"""

from collections.abc import Callable, Collection, Iterator

import msgspec
import polars as pl

from hushfleet.data import clock, layout, notation
from hushfleet.data.delimited import Cells
from hushfleet.data.notation import FRACTION, GROUPED, NUMBER, Missing
from hushfleet.data.options import ReadOptions
from hushfleet.errors import InputError

_GLANCE = 64  # cells that are enough to tell a column of words


def with_decimal(cells: Cells, options: ReadOptions) -> ReadOptions:
    """Fill in the decimal mark, if these cells show it."""
    if options.decimal:
        return options
    mark = notation.decimal_mark(_marked(cells.frame, Missing.of(options)), cells.separator)
    return msgspec.structs.replace(options, decimal=mark)


def with_date_order(frame: pl.DataFrame, options: ReadOptions) -> ReadOptions:
    """Fill in whether the day comes first, if these cells show it."""
    if options.day_first is not None:
        return options
    dated = [c for c in frame if c.dtype == pl.String and clock.is_date(example(c))]
    days = (c.filter(c.str.extract(clock.YEAR_LAST).is_first_distinct()) for c in dated)
    order = clock.day_first(cell for column in days for cell in column.drop_nulls())
    return msgspec.structs.replace(options, day_first=order)


def typed(
    cells: Cells, options: ReadOptions, verbatim: bool, kept: Collection[str]
) -> pl.DataFrame:
    """Make numbers of the columns that hold only numbers, and nulls of missing values."""
    layout.refuse_twins(cells.frame.columns)

    def as_written(column: pl.Series) -> pl.Series:
        return (column if cells.padded is None else cells.padded[column.name]).cast(pl.String)

    def one(column: pl.Series) -> pl.Series:
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise InputError(
                f"column {column.name!r} holds {column.dtype}", "Give each value its own column."
            )
        if column.dtype == pl.Duration:
            column = column.dt.total_microseconds() / 1e6
        if column.dtype == pl.Datetime:
            return column
        if column.name in kept:
            return as_written(column)
        missing = Missing.of(options, column.name)
        if not column.dtype.is_numeric():
            text = column.cast(pl.String)
            numbers = _numbers(text, options, missing)
            if verbatim and (numbers is None or text.str.contains(r"^0\d+$").any()):
                return as_written(column)
            if numbers is None:
                return _present(text, missing)
            column = numbers
        if not (column.dtype.is_integer() and (column.cast(pl.Float64).abs() >= 2**53).any()):
            column = column.cast(pl.Float64).fill_nan(None)
        if missing.numbers:
            column = column.set(column.cast(pl.Float64).is_in(list(missing.numbers)), None)
        return column

    return pl.DataFrame([one(column).alias(column.name.strip()) for column in cells.frame])


def example(column: pl.Series) -> str:
    """A typical cell, as text."""
    present = column.drop_nulls()
    return str(present[len(present) // 2]) if len(present) else ""


def microseconds(frame: pl.DataFrame, found: clock.Clock, options: ReadOptions) -> pl.Series:
    """Null where the time is missing. Raises at the first cell that is not a time."""
    column = frame[found.columns[0]]
    if found.unit and found.unit != "excel" and column.dtype.is_numeric():
        counts = (column.cast(pl.Float64) * clock.MICROSECONDS[found.unit]).round()
        return counts.set(~(counts.abs() < 2**55), None).cast(pl.Int64)
    if len(found.columns) == 2:  # a spreadsheet gives a date a midnight, and a time a day in 1899
        days = column.cast(pl.String).str.replace(r"[ T]00:00:00(\.0+)?$", "")
        column = days + " " + frame[found.columns[1]].cast(pl.String)
    if column.dtype.is_numeric():
        options = msgspec.structs.replace(options, decimal=".")
    moments = column
    if column.dtype != pl.Datetime:
        column = column.cast(pl.String)
        plain = column.str.replace("T", " ", literal=True)
        plain = plain.set(~plain.str.contains(r"^\d{4}-"), None)
        moments = plain.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
    if getattr(moments.dtype, "time_zone", None) is None:
        zone = options.time_zone
        moments = moments.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")
    counts = _completed(
        moments.dt.epoch("us"), column.cast(pl.String), lambda cell: found.read(cell, options)
    )
    if (unread := counts.is_null() & column.is_not_null()).any():
        row = unread.arg_true()[0]
        raise InputError(
            f"column {found.columns[0]!r} has {column[row]!r}, which is not a time",
            "Correct it, or leave the cell empty.",
        )
    return counts


def _numbers(text: pl.Series, options: ReadOptions, missing: Missing) -> pl.Series | None:
    mark = options.decimal or "."
    if any(missing.reading(cell, mark) is None for cell in text.head(_GLANCE).drop_nulls()):
        return None
    plain = text if mark == "." else text.str.replace_many([",", "."], [".", "!"])
    numbers = plain.cast(pl.Float64, strict=False)
    if numbers.count() < text.count():
        text = _present(text, missing)
        numbers = _completed(numbers, text, lambda cell: notation.number(cell, mark))
        if (numbers.is_null() & text.is_not_null()).any():
            return None
    if (numbers.abs() >= 2**53).any():  # such as nanoseconds, which a float would round
        whole = text.cast(pl.Int64, strict=False)
        return whole if whole.count() == text.count() else numbers
    return numbers


def _completed(done: pl.Series, text: pl.Series, read: Callable[[str], float | None]) -> pl.Series:
    rest = (done.is_null() & text.is_not_null()).arg_true()
    if not len(rest):
        return done
    return done.scatter(rest, pl.Series([read(cell) for cell in text[rest]], dtype=done.dtype))


def _present(text: pl.Series, missing: Missing) -> pl.Series:
    return text.set(text.str.to_lowercase().is_in(list(missing.words)), None)


def _marked(frame: pl.DataFrame, missing: Missing) -> Iterator[str]:
    """From each column of numbers, an example of each way in which it uses a mark."""
    for column in frame:
        if column.dtype != pl.String:
            continue
        first = [c for c in column.head(_GLANCE).drop_nulls() if c.lower() not in missing.words]
        if 2 * sum(map(notation.is_number, first)) < len(first):
            continue
        for mark, fraction in FRACTION.items():
            shown = [c for c in first if mark in c and notation.is_number(c)]
            cells = pl.Series(shown, dtype=pl.String)
            if cells.str.contains(GROUPED).all():
                cells = column.filter(column.str.contains(mark, literal=True))
            if len(cells):
                cells = cells.filter(
                    cells.str.contains(fraction) & cells.str.contains(f"^{NUMBER}$")
                )
                grouped = cells.str.contains(GROUPED)
                yield from (*cells.filter(grouped).head(1), *cells.filter(~grouped).head(1))
