"""Compressing a data file, and writing it out again, a piece at a time."""

import gzip
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self, cast

import numpy as np
import polars as pl

from hushfleet.arrays import Floats
from hushfleet.codecs import container, exact, learning
from hushfleet.codecs.blocks import ROWS, Codec, Model, Name, Settings
from hushfleet.codecs.container import FRAME_VALUES, JIT_VALUES, Field, Frame, Header
from hushfleet.codecs.job import Report, worth_embedding
from hushfleet.codecs.regression import fit_predictor
from hushfleet.data import clock, notation
from hushfleet.data.options import DEFAULTS, ReadOptions
from hushfleet.data.tables import PIECE, Table, read_pieces
from hushfleet.errors import InputError, IntegrityError


@dataclass(frozen=True)
class Percent:
    """Of a column's standard deviation."""

    value: float


Bound = float | Percent


@dataclass(frozen=True)
class Bounds:
    """`overall` is for the numeric columns that are not named, except clocks, which stay exact."""

    overall: Bound = 0.0
    named: Mapping[str, Bound] = field(default_factory=dict)

    def relative(self) -> bool:
        return any(isinstance(bound, Percent) for bound in (self.overall, *self.named.values()))


class _Surprise(Exception):
    """A later piece has columns, or kinds of column, that the first did not."""


@dataclass(frozen=True)
class Source:
    """A file, and what is known of its columns."""

    path: Path
    options: ReadOptions
    columns: dict[str, tuple[str, ...] | None]  # None for numbers, or else the native type
    deviations: dict[str, float]
    values: int  # at least

    @classmethod
    def survey(cls, path: Path, options: ReadOptions = DEFAULTS, pieces: int | None = None) -> Self:
        """Read the first pieces, or all."""
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file", "Name one data file or image.")
        kinds, moments, values = dict[str, set[tuple[str, ...] | None]](), dict[str, Floats](), 0
        for table in itertools.islice(read_pieces(path, options, verbatim=True), pieces):
            values += len(table) * table.frame.width
            for column in table.frame:
                seen = kinds.setdefault(column.name, set())
                if column.count():
                    seen.add(None if column.dtype.is_float() else exact.native_type(column))
                if column.dtype.is_float():
                    before = moments.get(column.name, np.zeros(3))
                    moments[column.name] = _pooled(before, column.to_numpy())
        columns = {name: () if len(s) > 1 else next(iter(s), None) for name, s in kinds.items()}
        deviations = {name: math.sqrt(m[2] / max(m[0], 1)) for name, m in moments.items()}
        return cls(path, options, columns, deviations, values)

    def numeric(self, model: Model | None = None) -> tuple[str, ...]:
        """The columns of the blocks, in the model's order."""
        names = tuple(name for name, native in self.columns.items() if native is None)
        if model is None:
            return names
        if sorted(map(notation.key, names)) != sorted(map(notation.key, model.columns)):
            raise InputError(
                f"the model is for {', '.join(model.columns[:20]) or 'images'}, but the numbers "
                f"in {self.path} are {', '.join(names[:20]) or 'none'}",
                "Learn a model from a file with these columns, or use none.",
            )
        by_key = {notation.key(name): name for name in names}
        return tuple(by_key[notation.key(name)] for name in model.columns)

    def bounds(self, asked: Bounds, names: Iterable[str]) -> tuple[float, ...]:
        named = {clock.find_column(n, list(self.columns)): b for n, b in asked.named.items()}
        for name in filter(None, self.options.missing_by_column()):
            clock.find_column(name, list(self.columns))  # a misspelt one would have no effect
        for name in named:
            if self.columns[name] is not None:
                raise InputError(f"column {name!r} is not all numbers, so it takes no bound")
        time = self.options.time
        clocks = set(map(notation.key, self.options.time_columns))

        def one(name: str) -> float:
            guessed = time is None and clock.NAME.fullmatch(name) and name != "T"  # a temperature
            bound = named.get(
                name, 0.0 if guessed or notation.key(name) in clocks else asked.overall
            )
            if isinstance(bound, Percent):
                bound = bound.value / 100 * self.deviations[name]
                return bound if 1e-18 <= abs(bound) <= 1e18 else 0.0
            return bound

        return tuple(map(one, names))

    def frames(self, rows: int, passed_over: list[str] | None = None) -> Iterator[pl.DataFrame]:
        """The table in frames that hold a whole number of blocks."""
        step = max(FRAME_VALUES // len(self.columns) // rows, 1) * rows
        text = [name for name, native in self.columns.items() if native == ()]
        held, count = list[pl.DataFrame](), 0
        for table in read_pieces(self.path, self.options, verbatim=True, text=text):
            if passed_over is not None:
                passed_over += table.passed_over
            held.append(self._conformed(table))
            if (count := count + len(table)) >= step:
                whole, count = pl.concat(held, how="vertical_relaxed"), count % step
                yield from whole[: whole.height - count].iter_slices(step)
                held = [whole[whole.height - count :]]
        if count:
            yield pl.concat(held, how="vertical_relaxed")

    def blocks(self, rows: int = ROWS) -> Iterator[Floats]:
        names = self.numeric()
        if not names:
            raise InputError(f"{self.path} has no column of numbers")
        for frame in self.frames(rows):
            yield from learning.cut(_numbers(frame, names), rows)

    def _conformed(self, table: Table) -> pl.DataFrame:
        for column in table.frame:
            kind = None if column.dtype.is_float() else exact.native_type(column)
            if column.name not in self.columns or (
                column.count() and kind != self.columns[column.name]
            ):
                raise _Surprise
        present = {column.name: column for column in table.frame if column.count()}
        blank = pl.Series([None] * len(table))
        return pl.DataFrame({name: present.get(name, blank) for name in self.columns})


def compress(
    path: Path,
    out: Path,
    bounds: Bounds,
    *,
    model: Model | None = None,
    rows: int = ROWS,
    only: Name | None = None,
    options: ReadOptions = DEFAULTS,
    replace: bool = False,
) -> Report:
    """Without a model, a predictor is learned from the file, and kept in it if that pays."""
    with container.drafted(out, replace=replace) as draft:
        try:
            source = Source.survey(path, options, None if bounds.relative() else 1)
            return _compress(source, draft, bounds, model, rows, only)
        except _Surprise:
            pass
        try:
            return _compress(Source.survey(path, options), draft, bounds, model, rows, only)
        except _Surprise:
            raise InputError(f"{path} changed while it was being read") from None


def _compress(
    source: Source, out: Path, bounds: Bounds, model: Model | None, rows: int, only: Name | None
) -> Report:
    names = source.numeric(model)
    others = [name for name, native in source.columns.items() if native is not None]
    limits, jit = source.bounds(bounds, names), source.values >= JIT_VALUES
    Codec(Settings(limits, model, rows), jit=False)  # refuses bad settings before any work
    report = Report(names, limits, np.zeros(len(names)), exact_columns=others)
    frames = source.frames(rows, report.passed_over)
    first = list(itertools.islice(frames, 1))
    own = None
    if first and names and not model and (only == "predictor" or (jit and not only)):
        own = _own_model(
            source, _numbers(first[0], names), Settings(limits, None, rows), bool(only)
        )
    codec = Codec(Settings(limits, model or own, rows), jit=jit, only=only)

    def encoded(frame: pl.DataFrame) -> Frame:
        blocks = report.encode(codec, _numbers(frame, names))
        return Frame(frame.height, blocks, tuple(exact.encode(frame[n], jit) for n in others))

    places = {name: place for place, name in enumerate(names)}
    header = Header(
        limits,
        rows,
        model.digest() if model else own,
        tuple(Field(name, places.get(name), kind or ()) for name, kind in source.columns.items()),
        bool(source.options.header) or not all(map(str.isdecimal, source.columns)),
    )
    with out.open("wb") as file:
        container.write(file, header, map(encoded, itertools.chain(first, frames)))
        report.file_bytes = file.tell()
    return report


def _own_model(source: Source, first: Floats, settings: Settings, forced: bool) -> Model | None:
    blocks = learning.cut(first, settings.rows)
    turned = [block.T.copy() for block in learning.sample(blocks, 2**17)]
    model = Model(source.numeric(), fit_predictor(turned, np.array(settings.bounds)))
    repeats = max(source.path.stat().st_size / (8 * PIECE), 1)  # a frame is a few pieces of text
    return model if forced else worth_embedding(settings, [model], blocks, repeats)


def read(path: Path, model: Model | None = None) -> Iterator[pl.DataFrame]:
    """The table in a compressed file, frame by frame. There is always at least one."""
    header, frames = container.read(path)
    settings, fields = header.settings(model, path), header.fields
    others = [each for each in fields if each.place is None]
    places = sorted(each.place for each in fields if each.place is not None)
    if places != list(range(len(header.bounds))) or len({f.name for f in fields}) < len(fields):
        raise IntegrityError(f"{path} is damaged: its columns do not fit its blocks")
    codec = None
    for frame in frames:
        size = frame.rows * len(fields)
        if (
            len(frame.blocks) != math.ceil(frame.rows / header.rows)
            or len(frame.exact) != len(others)
            or (size > FRAME_VALUES and len(frame.blocks) > 1)
        ):
            raise IntegrityError(f"{path} declares a size that it cannot have")
        jit = size >= 2 * JIT_VALUES or codec is not None
        codec = Codec(settings, jit=jit)
        values = np.concatenate([codec.decode(block).values for block in frame.blocks])
        if len(values) != frame.rows:
            raise IntegrityError(f"{path} declares a size that it cannot have")
        kept = {
            each.name: exact.decode(part, frame.rows, each.native, jit)
            for each, part in zip(others, frame.exact, strict=True)
        }
        yield pl.DataFrame(
            {f.name: kept[f.name] if f.place is None else values[:, f.place] for f in fields},
            nan_to_null=True,
        )
    if codec is None:
        yield pl.DataFrame(
            schema={f.name: pl.String if f in others else pl.Float64 for f in fields}
        )


def decompress(path: Path, out: Path, model: Model | None = None, *, replace: bool = False) -> int:
    """Write CSV, or what the name asks for: .tsv, .jsonl, any of those + .gz, or .parquet."""
    name, frames, rows = out.name.lower(), read(path, model), 0
    kind = Path(name.removesuffix(".gz")).suffix
    if kind in (".xlsx", ".npy", ".png"):
        raise InputError(f"{path} holds a table, which cannot be written as {kind}", "Use .csv.")
    named = container.read(path)[0].named
    with container.drafted(out, replace=replace) as draft:
        if kind == ".parquet":
            parts = list[Path]()
            for frame in frames:
                parts.append(draft.with_name(f"part-{len(parts)}"))
                frame.write_ipc(parts[-1])
                rows += frame.height
            pl.scan_ipc(parts, glob=False).sink_parquet(draft)
            return rows
        with (gzip.open if name.endswith(".gz") else open)(draft, "wb") as file:
            for frame in frames:
                _write_text(frame, cast(IO[bytes], file), kind, named and not rows)
                rows += frame.height
    return rows


def _write_text(frame: pl.DataFrame, file: IO[bytes], kind: str, header: bool) -> None:
    def is_whole(column: pl.Series) -> bool:
        return column.dtype.is_float() and ((column % 1 == 0) & (column.abs() < 2**53)).all()

    frame = frame.with_columns(column.cast(pl.Int64) for column in frame if is_whole(column))
    if kind in (".jsonl", ".ndjson"):
        file.write(frame.write_ndjson().encode())
        return
    empty = frame.select(pl.all_horizontal(pl.all().is_null()).any()).item()
    text = frame.write_csv(
        include_header=header,
        separator="\t" if kind == ".tsv" else ",",
        null_value="NaN" if empty else "",  # readers pass over a row of empty cells
    )
    file.write(text.encode())


def _numbers(frame: pl.DataFrame, names: tuple[str, ...]) -> Floats:
    columns = [frame[name].cast(pl.Float64).to_numpy() for name in names]
    return np.reshape(columns, (len(names), frame.height)).T


def _pooled(moments: Floats, values: Floats) -> Floats:
    """Count, mean and sum of squared deviations, with more values added (Chan's formula)."""
    if not len(values := values[np.abs(values) < 1e100]):
        return moments
    count, shift = moments[0] + len(values), values.mean() - moments[1]
    squares = moments[2] + len(values) * (values.var() + shift**2 * moments[0] / count)
    return np.array([count, moments[1] + shift * len(values) / count, squares])
