"""A compressed file: a line that names the format, a header, frames of blocks, and an end.

Each record is its length, its bytes, and a CRC-32 that runs on from the record before. So a record
that is damaged, moved or missing is noticed, and a reader holds one frame at a time.
"""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, BinaryIO, TypeVar

import msgspec
import zstandard

from hushfleet.codecs.blocks import MAX_COLUMNS, MAX_ROWS, Model, Settings, model_for
from hushfleet.support import files, formats
from hushfleet.support.errors import InputError, IntegrityError, UpgradeNeeded

VERSION = 1
MAX_RECORD = 2**28
FRAME_VALUES = 2**19  # or one block, if that is larger
# Below this many values, Python has finished before numba has loaded.
JIT_VALUES = 20_000

_MAGIC = re.compile(rb"hushfleet compressed v(\d{1,4})\n")
_WORD = struct.Struct("<I")
T = TypeVar("T")


class Field(msgspec.Struct, frozen=True, array_like=True):
    """A table's column: one of the blocks', or else one that is kept exactly."""

    name: str
    place: Annotated[int, msgspec.Meta(ge=0)] | None = None
    native: tuple[str, ...] = ()  # a type other than text: ("int64",), or ("time", unit, zone)


class FileHeader(msgspec.Struct, frozen=True, array_like=True):
    bounds: Annotated[tuple[float, ...], msgspec.Meta(max_length=MAX_COLUMNS)]
    rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)]
    model: Model | bytes | None  # the model itself, or the digest of one that is kept apart
    fields: Annotated[tuple[Field, ...], msgspec.Meta(max_length=MAX_COLUMNS)] = ()  # of a table
    named: bool = True  # whether the table had a header

    def settings(self, model: Model | None, path: Path) -> Settings:
        """Return the blocks' settings, with the file's own model or else the one given."""
        own = self.model
        needed = model_for(own, model, str(path)) if isinstance(own, bytes) else own
        return Settings(self.bounds, needed, self.rows)


class ExactColumn(msgspec.Struct, frozen=True, array_like=True):
    """A frame's share of a column that is kept exactly."""

    pattern: str  # how its times are written; empty if it has none
    times: bytes
    text: bytes  # whatever the times do not reproduce


class Frame(msgspec.Struct, frozen=True, array_like=True):
    """Some rows of the file: their blocks of numbers, and the columns that are kept exactly."""

    rows: Annotated[int, msgspec.Meta(ge=1, le=FRAME_VALUES)]
    blocks: tuple[bytes, ...]
    exact: tuple[ExactColumn, ...] = ()


def write(file: BinaryIO, header: FileHeader, frames: Iterable[Frame]) -> None:
    file.write(f"hushfleet compressed v{VERSION}\n".encode())
    check = 0

    def record(data: bytes) -> None:
        nonlocal check
        check = zlib.crc32(data, check)
        file.writelines([_WORD.pack(len(data)), data, _WORD.pack(check)])

    model = msgspec.Raw(formats.encode(header.model))
    record(pack(msgspec.structs.replace(header, model=model)))
    for frame in frames:
        record(msgspec.msgpack.encode(frame))
    record(b"")


def read(path: Path) -> tuple[FileHeader, Iterator[Frame]]:
    """Return a file's header, and its frames, which are read as they are needed."""
    records = _records(path)
    header = _read_header(next(records, b""))
    return header, (_decode(record, Frame) for record in records)


def pack(value: object) -> bytes:
    """Return a value as MessagePack, compressed by Zstandard."""
    data = msgspec.msgpack.encode(value)
    if len(data) > MAX_RECORD:
        raise InputError("a block's text is over 256 MiB", "Choose a smaller --block.")
    return zstandard.compress(data, 6)


def unpack(data: bytes, kind: type[T]) -> T:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= MAX_RECORD:
            raise IntegrityError("the file declares a size that it cannot have")
        return _decode(zstandard.decompress(data), kind)
    except zstandard.ZstdError as error:
        raise IntegrityError(f"the file is damaged: {error}") from None


def output_file(path: Path, *, replace: bool) -> AbstractContextManager[Path]:
    """Give a draft to write, which becomes `path` only if the `with` block succeeds."""
    refuse_existing(path, replace)
    return files.drafted(path, replace=True)


def refuse_existing(path: Path, replace: bool) -> None:
    """Raise if a file is in the way. An empty one, such as `mktemp` makes, is not."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file", "Choose another path.")
    if path.exists() and not replace and path.stat().st_size:
        raise InputError(f"{path} already exists", "Choose another path, or pass --force.")


def _read_header(record: bytes) -> FileHeader:
    """A model inside the header is a stored value with versions of its own."""
    parts = unpack(record, list[msgspec.Raw])
    if len(parts) < 3:
        raise IntegrityError("the file is damaged: its header is cut short")
    header = _decode(msgspec.msgpack.encode([*parts[:2], None, *parts[3:]]), FileHeader)
    model = formats.decode(parts[2], Model | bytes | None)  # type: ignore[arg-type]
    return msgspec.structs.replace(header, model=model)


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise IntegrityError(f"the file is damaged: {error}") from None


def _records(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            if not (magic := _MAGIC.fullmatch(file.readline(40))):
                raise IntegrityError(f"{path} was not made by `hushfleet compress`")
            if int(magic[1]) != VERSION:
                raise UpgradeNeeded(
                    f"{path} has format {int(magic[1])}, and this Hushfleet reads {VERSION}"
                )
            check = 0
            while True:
                size = int.from_bytes(file.read(_WORD.size), "little")
                if size > 2 * MAX_RECORD:
                    raise IntegrityError(f"{path} is damaged: it declares {size:,} bytes at once")
                data = file.read(size)
                check = zlib.crc32(data, check)
                if file.read(_WORD.size) != _WORD.pack(check) or (not size and file.read(1)):
                    raise IntegrityError(f"{path} is damaged or cut short: a checksum is wrong")
                if not size:
                    return
                yield data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
