"""Stored documents: a line that names the kind and version, typed MessagePack, and a CRC-32."""

import re
import zlib
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from hushfleet.errors import InputError, IntegrityError

_HEADER = re.compile(rb"hushfleet ([a-z -]{1,40}) v(\d{1,4})\n")


class Document(msgspec.Struct, frozen=True):
    """A value that is saved or sent. Subclasses name their KIND."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_bytes(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        return b"".join([f"hushfleet {self.KIND} v{self.VERSION}\n".encode(), body, _check(body)])

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "the data") -> Self:
        header = isinstance(data, bytes | bytearray | memoryview) and _HEADER.match(data)
        if not header:
            raise IntegrityError(f"{source} is not a Hushfleet {cls.KIND}")
        kind, version = header[1].decode(), int(header[2])
        if kind != cls.KIND:
            raise InputError(f"{source} is a Hushfleet {kind}, but a {cls.KIND} is needed")
        if version != cls.VERSION:
            raise InputError(
                f"{source} has format {version}, and this Hushfleet reads {cls.VERSION}",
                "Upgrade Hushfleet.",
            )
        body = memoryview(data)[header.end() : -4]
        if _check(body) != data[-4:]:
            raise IntegrityError(f"{source} is a damaged {cls.KIND}: its checksum is wrong")
        try:
            return msgspec.msgpack.decode(body, type=cls)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise IntegrityError(f"{source} is a damaged {cls.KIND}: {error}") from None

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the {cls.KIND} {path}: {error.strerror}") from None
        return cls.from_bytes(data, str(path))

    def __repr__(self) -> str:
        """Documents hold keys and megabytes, and neither belongs in a log."""
        return f"<hushfleet {self.KIND}>"


def _check(body: bytes | memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(4)
