"""Blocks of rows as bytes, each of which decodes on its own.

A block is a byte of flags, its number of rows if it is short, its sections, and a CRC. The
sections are the timestamps and the codes, where it has them, and then the values. All but the last
begin with their length. The checksum starts from the codec's fingerprint, so a block decodes only
with the codec that made it.
"""

import binascii
import hashlib
import math
import zlib
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from hushfleet.codecs import sketch
from hushfleet.codecs.predictor import PLAIN, Coder, Predictor
from hushfleet.codecs.sketch import Sketcher
from hushfleet.data.clock import NO_TIME
from hushfleet.support import formats
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.formats import Document, Verbatim, Versioned

Name = Literal["plain", "predictor"] | sketch.Name
ROWS = 256
MAX_ROWS, MAX_COLUMNS, MAX_VALUES = 2**16, 2**14, 2**22
BOUNDS = (1e-18, 1e18)

# The flags: two bits of version, then these, then four bits for the contender that won.
_VERSION, _TIMED, _SHORT = 1, 0x20, 0x10
_TINY = 64  # bytes that get a 16-bit checksum. Files and segments add one of 32 bits.
_SPLIT = 10**15  # a 64-bit integer is coded as two floats


class Learned(Versioned, frozen=True):
    sketcher: Sketcher
    codes: Predictor
    residuals: Predictor


class Model(Verbatim, Document, frozen=True):
    """What `learning.fit` found. It serves any bounds, and best those that it was fitted for."""

    KIND = "compression model"

    columns: tuple[str, ...]  # none for images
    predictor: Predictor
    learned: tuple[Learned, ...] = ()

    def __post_init__(self) -> None:
        count = len(self.columns)
        predictors = (self.predictor, *(each.residuals for each in self.learned))
        sketched = [column for each in self.learned for column in each.sketcher.columns]
        if (
            len(self.learned) > 14
            or any(p.centres.shape[0] not in (1, count) for p in predictors)
            or not all(0 <= column < count for column in sketched)
            or any(
                each.codes.centres.shape[0] not in (1, each.sketcher.code_shape(count, 1)[0])
                for each in self.learned
            )
        ):
            raise ValueError("its parts do not fit its columns")

    def digest(self) -> bytes:
        return hashlib.sha256(self.to_bytes()).digest()[:8]


class Settings(Document, frozen=True):
    """All that a reader needs beside a block."""

    KIND = "codec"

    bounds: tuple[float, ...]  # the largest error of each column; 0 keeps it exact
    model: Model | None = None
    rows: int = ROWS  # in a full block


@dataclass(frozen=True)
class Block:
    values: Floats  # [row, column]
    times: Ints | None
    codec: Name  # the one that won


class Codec:
    """Encodes with every contender, and keeps the shortest.

    With `jit=False` it never loads numba, and is about 200 times slower. The bytes are
    interchangeable. `only` leaves one contender, for comparisons.
    """

    def __init__(self, settings: Settings, *, jit: bool = True, only: Name | None = None) -> None:
        _check(settings)
        self.settings, self._jit = settings, jit
        bounds, model = settings.bounds, settings.model
        self._seed = _checksum_seed(settings)
        self._contenders = [_Contender("plain", Coder(PLAIN, bounds, jit))]
        if model:
            self._contenders.append(_Contender("predictor", Coder(model.predictor, bounds, jit)))
            self._contenders += [_Contender.of(each, bounds, jit) for each in model.learned]
        self._tried = [(i, c) for i, c in enumerate(self._contenders) if only in (None, c.name)]
        if not self._tried:
            raise InputError(
                f"the model has no {only} codec", f"Learn one with --fit and --codec {only}."
            )

    def encode(self, values: ArrayLike, times: Ints | None = None) -> bytes:
        """Take [row, column], NaN where missing, and a 64-bit integer time for each row."""
        try:
            block = np.array(np.transpose(values), np.float64, order="C")
        except (TypeError, ValueError):
            raise InputError("a block holds only numbers") from None
        columns, full = len(self.settings.bounds), self.settings.rows
        if block.ndim != 2 or len(block) != columns or not 0 < block.shape[1] <= full:
            raise InputError(
                f"a block has 1 to {full:,} rows of {columns} columns, not {block.shape[::-1]}"
            )
        rows = block.shape[1]
        flags, head = _VERSION << 6, b""
        if rows < full:
            flags, head = flags | _SHORT, _varint(rows)
        if times is not None:
            if np.shape(times) != (rows,) or np.asarray(times).dtype.kind != "i":
                raise InputError(f"the block needs {rows} times, as integers")
            flags, head = flags | _TIMED, head + _section(encode_integers(times, self._jit))
        tries = [(contender.encode(block), index) for index, contender in self._tried]
        body, winner = min(tries, key=lambda tried: len(tried[0]))
        data = bytes([flags | winner]) + head + body
        return data + self._checksum(data)

    def decode(self, data: bytes) -> Block:
        data, check = (data[:-2], data[-2:]) if len(data) <= _TINY + 2 else (data[:-4], data[-4:])
        if not data or self._checksum(data) != check:
            raise IntegrityError("a block is damaged, or was made with other settings or model")
        flags, rest, rows, times = data[0], data[1:], self.settings.rows, None
        if flags >> 6 != _VERSION:
            raise InputError(f"a block has format {flags >> 6}", "Upgrade Hushfleet.")
        if flags & _SHORT:
            rows, rest = _take_varint(rest)
        if not 0 < rows <= self.settings.rows or flags & 15 >= len(self._contenders):
            raise IntegrityError("a block declares a size or a codec that it cannot have")
        if flags & _TIMED:
            section, rest = _take_section(rest)
            times = decode_integers(section, rows, self._jit)
        winner = self._contenders[flags & 15]
        return Block(winner.decode(rest, len(self.settings.bounds), rows).T, times, winner.name)

    def _checksum(self, data: bytes) -> bytes:
        if len(data) <= _TINY:
            return binascii.crc_hqx(data, self._seed & 0xFFFF).to_bytes(2, "little")
        return zlib.crc32(data, self._seed).to_bytes(4, "little")


def encode_integers(values: Ints, jit: bool) -> bytes:
    """Exactly. NO_TIME costs little."""
    parts = np.array(np.divmod(np.asarray(values, np.int64), _SPLIT), np.float64)
    parts[:, np.equal(values, NO_TIME)] = np.nan
    return Coder(PLAIN, (0, 0), jit).encode(parts)


def decode_integers(data: bytes, rows: int, jit: bool) -> Ints:
    parts = Coder(PLAIN, (0, 0), jit).decode(data, rows)
    high, low = np.nan_to_num(parts).clip(-_SPLIT, _SPLIT).astype(np.int64)
    return np.where(np.isnan(parts[0]), NO_TIME, high * _SPLIT + low)


@dataclass(frozen=True)
class _Contender:
    name: Name
    values: Coder
    learned: tuple[Sketcher, Coder] | None = None

    @staticmethod
    def of(learned: Learned, bounds: tuple[float, ...], jit: bool) -> "_Contender":
        sketcher = learned.sketcher
        codes = Coder(learned.codes, np.zeros(sketcher.code_shape(len(bounds), 1)[0]), jit)
        return _Contender(sketcher.name, Coder(learned.residuals, bounds, jit), (sketcher, codes))

    def encode(self, block: Floats) -> bytes:
        if not self.learned:
            return self.values.encode(block)
        sketcher, coder = self.learned
        codes = sketcher.codes(block)
        residuals = self.values.encode(block, sketcher.sketch(codes, *block.shape))
        return _section(coder.encode(codes)) + residuals

    def decode(self, data: bytes, columns: int, rows: int) -> Floats:
        if not self.learned:
            return self.values.decode(data, rows)
        sketcher, coder = self.learned
        section, rest = _take_section(data)
        codes = coder.decode(section, sketcher.code_shape(columns, rows)[1])
        if not (np.abs(codes) < 2**31).all():
            raise IntegrityError("a block has codes that it cannot have")
        return self.values.decode(rest, rows, sketcher.sketch(codes, columns, rows))


def check_bounds(bounds: tuple[float, ...]) -> None:
    for bound in bounds:
        if bound and not (math.isfinite(bound) and BOUNDS[0] <= bound <= BOUNDS[1]):
            raise InputError(f"an error bound is 0, or from 1e-18 to 1e18, and not {bound:g}")


def _checksum_seed(settings: Settings) -> int:
    """Where a block's checksum starts, so that decoding under other settings is noticed.

    Blocks are stored apart from their settings, so what is hashed here can never change.
    """
    model = msgspec.Raw(formats.encode(settings.model))
    body = formats.encode({"bounds": settings.bounds, "model": model, "rows": settings.rows})
    return zlib.crc32(hashlib.sha256(formats.frame("codec", 1, body)).digest())


def _check(settings: Settings) -> None:
    columns, model = len(settings.bounds), settings.model
    check_bounds(settings.bounds)
    if not 0 < settings.rows <= MAX_ROWS or columns > MAX_COLUMNS:
        raise InputError(f"a block has 1 to {MAX_ROWS:,} rows, and up to {MAX_COLUMNS:,} columns")
    if settings.rows * columns > MAX_VALUES:
        raise InputError(
            f"a block holds up to {MAX_VALUES:,} values",
            f"Set the block to at most {MAX_VALUES // columns:,} rows.",
        )
    if model and model.columns and len(model.columns) != columns:
        raise InputError(f"the model has {len(model.columns)} columns, but there are {columns}")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _take_varint(data: bytes) -> tuple[int, bytes]:
    value = 0
    for index, byte in enumerate(data[:4]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, data[index + 1 :]
    raise IntegrityError("a block declares a size that it cannot have")


def _section(data: bytes) -> bytes:
    return _varint(len(data)) + data


def _take_section(data: bytes) -> tuple[bytes, bytes]:
    size, rest = _take_varint(data)
    if size > len(rest):
        raise IntegrityError("a block declares a size that it cannot have")
    return rest[:size], rest[size:]
