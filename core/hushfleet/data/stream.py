"""Readings from lines that arrive one by one, under the rules for files and without Polars."""

import codecs
import contextlib
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from hushfleet.data import layout, notation, timestamps, timing
from hushfleet.data.lines import OR_WINDOWS, Fields, json_fields, json_object, plain
from hushfleet.data.names import find_columns, key
from hushfleet.data.options import DEFAULTS, Mark, ReadOptions
from hushfleet.data.tables import read_pieces
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError

MAX_WAITING_LINES = 30  # lines that may wait for the table to become clear
_MANY = 16  # cells, from which NumPy reads a column faster than Python does
_SHAPES = str.maketrans("23456789", "11111111")
_OPTIONAL = re.compile(r"(?i)(comment|note|remark)s?|")
_PLAIN = re.compile(r"[-+.0-9eE\n]*")
_ISO = re.compile(r"(?:[12]\d{3}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?Z?\n)*+", re.ASCII)

Columns = Callable[[str], list[str]]  # the key of a name -> the column's cells


@dataclass(frozen=True)
class Rows:
    values: Floats  # [row, channel], NaN where missing
    times: (
        Ints | None
    )  # microseconds since 1970 UTC, or timestamps.NO_TIME; None without a time column
    labels: list[str | None] | None = None  # if a label column was asked for, and is there
    elapsed: Ints | None = None  # in place of times: microseconds on a clock that has no date

    def __len__(self) -> int:
        return len(self.values)

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        """Join the parts. Times or labels that only some have are missing in the rest."""
        parts = [part for part in parts if part] or parts[-1:]
        if len(parts) == 1:
            return parts[0]

        def clock(each: list[Ints | None]) -> Ints | None:
            if all(times is None for times in each):
                return None
            unknown = (np.full(len(part), timestamps.NO_TIME) for part in parts)
            return np.concatenate(
                [u if t is None else t for t, u in zip(each, unknown, strict=True)]
            )

        labels = [label for part in parts for label in part.labels or [None] * len(part)]
        return Rows(
            values=np.concatenate([part.values for part in parts]),
            times=clock([part.times for part in parts]),
            elapsed=clock([part.elapsed for part in parts]),
            labels=labels if any(part.labels for part in parts) else None,
        )


def read_rows(
    path: Path, channels: Sequence[str], options: ReadOptions = DEFAULTS, label: str | None = None
) -> Iterator[Rows]:
    """Read a finished file of any format, piece by piece. This loads Polars."""
    for table in read_pieces(path, options, size=2**18):
        labels = table.labels(label).to_list() if label and label in table else None
        times = table.times()
        yield Rows(table.numbers(channels), times, labels, table.clock() if times is None else None)


class LineParser:
    """Turns delimited text or JSON Lines into rows, as they come.

    A stream cannot be corrected and read again. So once its table is found, a line that does not
    fit is dropped, a word among the readings is missing, and `counts` has both. InputError means
    that a setting must change. A new header starts a new table, in which a channel may be absent.
    """

    def __init__(
        self, channels: Sequence[str], options: ReadOptions = DEFAULTS, label: str | None = None
    ) -> None:
        self.counts = Counter[
            str
        ]()  # damaged_lines, unreadable_values, unreadable_times, new_headers
        self.new_header = ""  # the last line that replaced the first header
        self._channels = channels
        self._options = options
        self._keys = [key(name) for name in channels]
        # Each pattern begins with its name, which is far faster to search for.
        words = (re.escape(name) for name in self._keys if not notation.is_number(name))
        self._named = [re.compile(rf"{word}(?<!\w{word})(?!\w)") for word in words]
        self._known_names = {*self._keys, *map(key, options.columns)}  # and each header's
        self._label = label and key(label)
        self._missing = {
            name: notation.Missing.of(options, name) for name in (*self._keys, self._label or "")
        }
        self._skip = options.skip or 0
        self._rest = b""  # a line that has not ended yet
        self._waiting = list[str]()  # lines that are held until the table is found
        self._found = False
        self._labelled = False
        self._unsure = False  # whether a later decimal comma could change what was read
        self._separator = ""  # stays empty for JSON
        self._rewritten = False
        self._fewest_cells = 0  # in a whole line
        self._header = list[str]()
        self._names = list[str]()
        self._places = dict[str, int]()
        self._time_reader: timestamps.TimeReader | None = None
        self._first_elapsed = np.empty(0, np.int64)  # which show whether that is a clock
        self._repeated_hour = timestamps.RepeatedHour(options.time_zone)

    @property
    def faithful(self) -> bool:
        """Whether the rows so far are what a file of these lines gives, however it goes on."""
        return not self.counts and not self._unsure

    def feed(self, data: bytes) -> Rows:
        """Take any bytes, and return the rows of the lines that they complete."""
        data = (self._rest + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        whole, ended, rest = data.rpartition(b"\n")
        self._rest = rest[: layout.MAX_LINE + 1]
        if not self._found and data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError("it is UTF-16, which only a finished file may be", "Send UTF-8.")
        text = whole.decode("utf-8-sig", OR_WINDOWS).replace("\n\ufeff", "\n")
        return self.parse(text.split("\n") if ended else ())

    def finish(self) -> Rows:
        """At the end of the input: take its last line, and raise if no table was found."""
        rest = self._rest
        self._rest = b""
        return self.parse([rest.decode("utf-8-sig", OR_WINDOWS)], final=True)

    def parse(self, lines: Iterable[str], *, final: bool = False) -> Rows:
        """Take whole lines or messages, and return their rows. `final` says that no more follow."""
        fresh = []
        for line in lines:
            if self._skip:
                self._skip -= 1
            elif len(line) > layout.MAX_LINE:
                self.counts["damaged_lines"] += 1
            elif not layout.is_blank(line):
                fresh.append(line.rstrip("\r\n"))
        parts = []
        while True:
            end = self._next_header(fresh)
            table = fresh[:end]
            if not self._found:
                table = self._begin(table, final and end == len(fresh))
            if self._rewritten:
                table = list(map(plain, table))
            parts.append(self._rows(self._grid(table) or self._columns(table)))
            if end == len(fresh):
                return Rows.joined(parts)
            header, *fresh = fresh[end:]
            self._take_header(header)

    def parse_fields(self, fields: Fields) -> Rows:
        """Return the row of a message that is split already. The first shows where the time is."""
        if not self._found:
            self._time_reader = timestamps.find_time_reader(fields, self._options)
            self._labelled = self._label in fields
            self._found = True
        return self._rows(lambda name: [fields.get(name, "")])

    def start_table(self, header: str) -> None:
        """Read the next lines under this header, whatever came before."""
        self.new_header = header
        self._options = msgspec.structs.replace(self._options, header=True, skip=0, columns=())
        self._skip = 0
        self._found = False
        self._waiting = [header]

    def _next_header(self, lines: list[str]) -> int:
        """Return the index of the first line that names the columns anew, or else their count."""
        if self._found and not self._separator:
            return len(lines)
        if not self._names_a_channel("\n".join(lines)):
            return len(lines)
        headers = (index for index, line in enumerate(lines) if self._is_header(line))
        if not (self._found or self._options.columns or any(map(self._is_header, self._waiting))):
            next(headers, None)  # the first header, which `_begin` will find
        return next(headers, len(lines))

    def _names_a_channel(self, text: str) -> bool:
        folded = text.casefold()
        return any(name.search(folded) for name in self._named)

    def _is_header(self, line: str) -> bool:
        """Whether the line holds no value, and names the channels or mostly known columns."""
        if not self._names_a_channel(line):
            return False
        known = self._known_names
        for separator in self._options.separator or layout.SEPARATORS:
            with contextlib.suppress(InputError):
                cells = layout.split(plain(line).removeprefix("# "), separator)
                names = set(map(key, cells)) - {""}
                if separator == " " != self._separator:  # most likely a remark
                    fits = names <= known
                else:
                    fits = names >= {*self._keys} or 2 * len(names & known) > len(names) > 1
                if fits and not any(map(layout.is_value, names)):
                    known |= names
                    return len(names) > 1 or len(self._keys) == 1
        return False

    def _take_header(self, line: str) -> None:
        """Start a new table, unless the first is still to be found or the sensor only restarted."""
        if not self._found and not self.new_header:
            self._waiting.append(line)
        elif not (self._found and layout.split(plain(line), self._separator) == self._header):
            self.counts["new_headers"] += 1
            self.start_table(line)

    def _grid(self, lines: list[str]) -> Columns | None:
        """Split many lines in one go, if each is a plain row of the table."""
        separator = self._separator
        width = len(self._names)
        if len(lines) < _MANY or not separator:
            return None
        text = separator.join(lines)
        if '"' in text:
            return None
        if {line.count(separator) for line in lines} != {width - 1}:
            return None
        cells = text.split(separator)

        def columns(name: str) -> list[str]:
            if name not in self._places:
                return [""] * len(lines)
            return list(map(str.strip, cells[self._places[name] :: width]))

        first = set(columns(self._names[0]))
        if first & {*self._header[:1]} or any(map(layout.FOOTER.fullmatch, first)):
            return None
        return columns

    def _columns(self, lines: list[str]) -> Columns:
        """Split the lines one by one, and drop those that do not fit the table."""
        parsed = [fields for line in lines if (fields := self._fields_of(line))]
        return lambda name: [fields.get(name, "") for fields in parsed]

    def _begin(self, fresh: list[str], final: bool) -> list[str]:
        """Hold lines back until they show the table. Then return those that are data."""
        lines = self._waiting + fresh
        self._waiting = []
        try:
            start = self._find(lines[: layout.SAMPLE_LINES]) if lines else None
        except InputError:
            if final or len(lines) >= MAX_WAITING_LINES:
                raise
            start = None
        if start is None:
            self._waiting = [] if final else lines[-layout.SAMPLE_LINES :]
            return []
        self._found = True
        return lines[start:]

    def _find(self, lines: list[str]) -> int | None:
        """Learn the table's layout. Return its first line of data, or None if that is unclear."""
        found = layout.find_table(lines, self._options)
        start = found.start
        self._separator = found.separator
        self._rewritten = found.rewritten
        self._header = found.header
        self._names = [key(name) for name in found.numbered()]
        self._known_names.update(self._names)
        self._places = {name: place for place, name in enumerate(self._names)}
        # A line may leave out the header's empty cells, and a last column of comments.
        needed = [n for n, name in enumerate(found.names, 1) if not _OPTIONAL.fullmatch(name)]
        self._fewest_cells = max(needed, default=0) if found.header else len(self._names)
        lines = list(map(plain, lines)) if found.rewritten else lines
        counts = self.counts.copy()
        parsed = [fields for line in lines[start:] if (fields := self._fields_of(line))]
        self.counts = counts
        examples = {name: cell for fields in parsed for name, cell in fields.items() if cell}
        names = self._names if self._separator else list({n: 0 for r in parsed for n in r})
        if not self.new_header:
            find_columns(self._channels, names)
        if not any(notation.is_number(examples.get(name, "")) for name in self._keys):
            if len(lines) < MAX_WAITING_LINES:
                return None
            raise InputError(f"the first {len(lines)} lines hold no reading")
        self._learn_decimal_mark(
            [[fields.get(name, "") for fields in parsed] for name in self._keys]
        )
        self._time_reader = timestamps.find_clock(
            dict.fromkeys(names, "") | examples, self._options
        )
        self._labelled = self._label in names
        return start

    def _fields_of(self, line: str) -> Fields | None:
        """Return a line's cells by column, or None for a damaged line or a repeated header."""
        try:
            if not self._separator:
                return json_fields(json_object(line), self._options)
            cells = layout.split(line, self._separator, len(self._names))
        except InputError:
            cells = []
        if cells and cells == self._header:  # the sensor has started again
            return None
        width = len(self._names)
        fits = cells and not any(cells[width:]) and len(cells) >= self._fewest_cells
        if not fits or layout.FOOTER.fullmatch(cells[0]):
            self.counts["damaged_lines"] += 1
            return None
        return dict(zip(self._names, cells, strict=False))

    def _learn_decimal_mark(self, readings: list[list[str]]) -> None:
        if self._separator and not self._options.decimal:
            cells = [cell for column in readings for cell in column]
            shapes = map(str.translate, cells, itertools.repeat(_SHAPES))  # one of each will do
            numbers = filter(notation.is_number, dict(zip(shapes, cells, strict=True)).values())
            mark = notation.decimal_mark(numbers, self._separator)
            self._options = msgspec.structs.replace(self._options, decimal=mark)

    def _rows(self, columns: Columns) -> Rows:
        readings = list(map(columns, self._keys))
        with contextlib.suppress(InputError):  # line noise, which the counts will show
            self._learn_decimal_mark(readings)
        if not self._options.decimal and self._separator not in ("", ","):  # 1.234 may be 1234
            self._unsure |= any("." in cell for cells in readings for cell in cells)
        values = np.array(list(map(self._readings, readings, self._keys)), float).T
        labels = list(map(self._label_of, columns(self._label or ""))) if self._labelled else None
        times = self._times(columns)
        if times is not None and self._time_reader and self._time_reader.local:
            times = self._repeated_hour.resolve(times)
        if times is not None and self._time_reader and self._time_reader.elapsed:
            if len(self._first_elapsed) <= 2 * timing.BURST_ROWS:
                self._first_elapsed = np.concatenate([self._first_elapsed, times])
                if not timing.is_clock(self._first_elapsed):
                    self._time_reader = times = None
            return Rows(values, None, labels, elapsed=times)
        return Rows(values, times, labels)

    def _label_of(self, cell: str) -> str | None:
        """Return a cell as a label, by the same rules as `Table.labels`."""
        value = self._missing[self._label or ""].reading(cell, self._options.decimal or ".")
        if value is None:
            return unicodedata.normalize("NFC", cell)
        return None if math.isnan(value) else repr(value).removesuffix(".0")

    def _readings(self, cells: list[str], name: str) -> Floats | list[float]:
        missing = self._missing[name]
        mark = self._options.decimal
        if (numbers := _plain_numbers(cells, mark)) is not None:
            numbers[np.isinf(numbers) | np.isin(numbers, list(missing.numbers))] = np.nan
            return numbers
        values = [missing.reading(c, mark or ".") if mark or "," not in c else None for c in cells]
        if None in values:
            switches = (notation.SWITCH.get(cell.lower()) for cell in cells)
            values = [s if v is None else v for v, s in zip(values, switches, strict=True)]
        if unread := values.count(None):
            self.counts["unreadable_values"] += unread
        return [math.nan if value is None else value for value in values]

    def _times(self, columns: Columns) -> Ints | None:
        if not self._time_reader:
            return None
        cells = list(map(" ".join, zip(*map(columns, self._time_reader.columns), strict=True)))
        if (at_once := _plain_times(cells, self._time_reader, self._options)) is not None:
            return at_once
        if self._options.day_first is None and not self._time_reader.unit:
            self._options = msgspec.structs.replace(
                self._options, day_first=timestamps.day_first(cells)
            )
        times = [self._time_reader.read(cell, self._options) for cell in cells]
        if unread := times.count(None):
            self.counts["unreadable_times"] += unread
        return np.array([timestamps.NO_TIME if time is None else time for time in times], np.int64)


def _plain_numbers(cells: list[str], mark: Mark | None) -> Floats | None:
    """Parse many cells at once. Return None unless all are numbers as a program writes them."""
    if len(cells) < _MANY:
        return None
    text = "\n".join(cells)
    if mark == ",":
        text = text.replace(".", "?").replace(",", ".")
        cells = text.split("\n")
    with contextlib.suppress(ValueError):
        return np.array(cells, float) if _PLAIN.fullmatch(text) else None
    return None


def _plain_times(
    cells: list[str], reader: timestamps.TimeReader, options: ReadOptions
) -> Ints | None:
    """Parse many times at once. Return None unless all are counts, or ISO 8601 in UTC."""
    unit = reader.unit
    if len(cells) < _MANY or unit == "excel":
        return None
    if unit:
        counts = _plain_numbers(cells, options.decimal)
        size = timestamps.MICROSECONDS[unit]
        if counts is None or not np.abs(counts).max() < 2**54 / size:
            return None
        return (counts * size).round().astype(np.int64)
    text = "\n".join(cells) + "\n"
    with contextlib.suppress(ValueError):
        zone = reader.zone or options.time_zone
        if _ISO.fullmatch(text) and (zone == "UTC" or text.count("Z") == len(cells)):
            return np.array(text.replace("Z", "").splitlines(), "datetime64[us]").view(np.int64)
    return None
