"""Writing files that are whole or absent, and reading settings."""

import os
import tempfile
import tomllib
from pathlib import Path
from typing import TypeVar

import msgspec

from hushfleet.errors import InputError

T = TypeVar("T")


def write(path: Path, data: bytes, *, replace: bool = False) -> None:
    """Write atomically and durably, with mode 0600."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            descriptor, draft = tempfile.mkstemp(dir=scratch)
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            (os.replace if replace else os.link)(draft, path)
        folder = os.open(path.parent, os.O_RDONLY)
        os.fsync(folder)
        os.close(folder)
    except FileExistsError:
        raise InputError(f"{path} already exists", "Move it, or choose another path.") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_settings(path: Path, kind: type[T]) -> T:
    """Read a TOML file. Paths in it are relative to the file."""

    def beside(_: type, value: str) -> Path:
        return path.parent / Path(value).expanduser()

    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return msgspec.convert(table, kind, dec_hook=beside)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {error}") from None
