"""Hushfleet's stored documents: a line that names the kind and version, then typed MessagePack."""

import re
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
        return f"hushfleet {self.KIND} v{self.VERSION}\n".encode() + msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes, source: str = "the data") -> Self:
        header = _HEADER.match(data)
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
        try:
            return msgspec.msgpack.decode(memoryview(data)[header.end() :], type=cls)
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
