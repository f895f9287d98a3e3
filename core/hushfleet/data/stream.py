"""Readings from lines that arrive one by one, under the rules for files and without Polars."""

import contextlib
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from hushfleet.arrays import Floats, Ints
from hushfleet.data import clock, layout, notation
from hushfleet.data.names import find_columns, key
from hushfleet.data.options import DEFAULTS, ReadOptions
from hushfleet.data.tables import read_pieces
from hushfleet.errors import InputError

PATIENCE = 30  # lines that may wait for the table to become clear
_MAX_DEPTH = 8

Record = dict[str, str]  # cells, by the key of their column's name


@dataclass(frozen=True)
class Rows:
    values: Floats  # [row, channel], NaN where missing
    times: Ints | None  # microseconds since 1970 UTC, or clock.NO_TIME; None without a time column
    labels: list[str | None] | None = None  # if a label column was asked for, and is there

    def __len__(self) -> int:
        return len(self.values)


def read_rows(
    path: Path, channels: Sequence[str], options: ReadOptions = DEFAULTS, label: str | None = None
) -> Iterator[Rows]:
    """Read a finished file of any format, piece by piece. This loads Polars."""
    for table in read_pieces(path, options, size=2**18):
        labels = table.labels(label).to_list() if label and label in table else None
        yield Rows(table.numbers(channels), table.times(), labels)


class LineParser:
    """Turns delimited text or JSON Lines into rows, as they come.

    A stream cannot be corrected and read again. So once its table is found, a line that does not
    fit is dropped, a word among the readings is missing, and `counts` has both. InputError means
    that a setting must change.
    """

    def __init__(
        self, channels: Sequence[str], options: ReadOptions = DEFAULTS, label: str | None = None
    ) -> None:
        self.counts = Counter[str]()  # damaged_lines, unreadable_values, unreadable_times
        self._channels, self._options = channels, options
        self._keys = [key(name) for name in channels]
        self._label = label and key(label)
        self._missing = {
            name: notation.Missing.of(options, name) for name in (*self._keys, self._label or "")
        }
        self._skip = options.skip or 0
        self._rest = b""
        self._waiting = list[str]()
        self._found = self._labelled = False
        self._separator = ""  # stays empty for JSON
        self._header = list[str]()
        self._names = list[str]()
        self._clock: clock.Clock | None = None

    def feed(self, data: bytes) -> Rows:
        """Take any bytes. A line counts once it has ended."""
        *lines, rest = (
            (self._rest + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        )
        self._rest = rest[: layout.MAX_LINE + 1]
        return self.parse(line.decode("utf-8-sig", "replace") for line in lines)

    def finish(self) -> Rows:
        """At the end of the input: take its last line, and raise if no table was found."""
        rest, self._rest = self._rest, b""
        return self.parse([rest.decode("utf-8-sig", "replace")], final=True)

    def parse(self, lines: Iterable[str], *, final: bool = False) -> Rows:
        """Take whole lines, or messages."""
        fresh = []
        for line in lines:
            if self._skip:
                self._skip -= 1
            elif len(line) > layout.MAX_LINE:
                self.counts["damaged_lines"] += 1
            elif not layout.is_blank(line):
                fresh.append(line.rstrip("\r\n"))
        if not self._found:
            fresh = self._begin(fresh, final)
        return self._rows([record for line in fresh if (record := self._record(line))])

    def _begin(self, fresh: list[str], final: bool) -> list[str]:
        """Hold lines back until they show the table. Then return those that are data."""
        lines, self._waiting = self._waiting + fresh, []
        try:
            start = self._find(lines[: layout.SAMPLE_LINES]) if lines else None
        except InputError:
            if final or len(lines) >= PATIENCE:
                raise
            start = None
        if start is None:
            self._waiting = [] if final else lines[-layout.SAMPLE_LINES :]
            return []
        self._found = True
        return lines[start:]

    def _find(self, lines: list[str]) -> int | None:
        start, self._separator = 0, ""
        if not lines[-1].lstrip().startswith("{"):
            self._separator = layout.find_separator(lines, self._options)
            rows = [layout.split(line, self._separator) for line in lines]
            found = layout.find_layout(rows, self._options)
            start, self._header = found.start, found.header
            self._names = [key(name) for name in found.numbered()]
        counts = self.counts.copy()
        records = [record for line in lines[start:] if (record := self._record(line))]
        self.counts = counts
        examples = {name: cell for record in records for name, cell in record.items() if cell}
        names = self._names if self._separator else list({n: 0 for r in records for n in r})
        find_columns(self._channels, names)
        if not any(notation.is_number(examples.get(name, "")) for name in self._keys):
            if len(lines) < PATIENCE:
                return None
            raise InputError(f"the first {len(lines)} lines hold no reading")
        self._learn_mark(records)
        self._clock = clock.find_clock(dict.fromkeys(names, "") | examples, self._options)
        self._labelled = self._label in names
        return start

    def _record(self, line: str) -> Record | None:
        try:
            if not self._separator:
                return dict(_fields(layout.json_object(line), self._options))
            cells = layout.split(line, self._separator, len(self._names))
        except InputError:
            cells = []
        if cells and cells == self._header:  # the sensor has started again
            return None
        width = len(self._names)
        fits = cells and not any(cells[width:]) and (len(cells) >= width or self._is_padding(cells))
        if not fits or layout.FOOTER.fullmatch(cells[0]):
            self.counts["damaged_lines"] += 1
            return None
        return dict(zip(self._names, cells, strict=False))

    def _is_padding(self, cells: list[str]) -> bool:
        """Whether all that a short line lacks are the header's empty cells."""
        return bool(self._header) and not any(self._header[len(cells) :])

    def _learn_mark(self, records: list[Record]) -> None:
        if self._separator and not self._options.decimal:
            cells = (record.get(name, "") for record in records for name in self._keys)
            mark = notation.decimal_mark(filter(notation.is_number, cells), self._separator)
            self._options = msgspec.structs.replace(self._options, decimal=mark)

    def _rows(self, records: list[Record]) -> Rows:
        with contextlib.suppress(InputError):  # line noise, which the counts will show
            self._learn_mark(records)
        values = [self._reading(record, name) for record in records for name in self._keys]
        labels = None
        if self._labelled:
            labels = [self._class(record, self._label or "") for record in records]
        return Rows(np.reshape(values, (-1, len(self._keys))), self._times(records), labels)

    def _class(self, record: Record, name: str) -> str | None:
        """As in Table.labels."""
        cell = record.get(name, "")
        value = self._missing[name].reading(cell, self._options.decimal or ".")
        if value is None:
            return unicodedata.normalize("NFC", cell)
        return None if math.isnan(value) else repr(value).removesuffix(".0")

    def _reading(self, record: Record, name: str) -> float:
        cell, mark = record.get(name, ""), self._options.decimal
        value = self._missing[name].reading(cell, mark or ".") if mark or "," not in cell else None
        if value is None:
            self.counts["unreadable_values"] += 1
        return math.nan if value is None else value

    def _times(self, records: list[Record]) -> Ints | None:
        if not self._clock:
            return None
        cells = [
            " ".join(record.get(name, "") for name in self._clock.columns) for record in records
        ]
        if self._options.day_first is None and not self._clock.unit:
            self._options = msgspec.structs.replace(self._options, day_first=clock.day_first(cells))
        times = [self._clock.read(cell, self._options) for cell in cells]
        if unread := times.count(None):
            self.counts["unreadable_times"] += unread
        return np.array([clock.NO_TIME if time is None else time for time in times], np.int64)


def _fields(
    value: dict[str, object], options: ReadOptions, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """A JSON object's values as cells. The field x of an object acc is the column acc.x."""
    for name, field in value.items():
        column = prefix + key(name)
        if isinstance(field, dict) and column.count(".") < _MAX_DEPTH:
            yield from _fields(field, options, f"{column}.")
        elif isinstance(field, float):
            yield column, repr(field).replace(".", options.decimal or ".")
        else:
            yield column, "" if field is None else str(field).strip()
