"""Writing files that are whole or absent, and reading settings."""

import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from hushfleet.errors import InputError

T = TypeVar("T")

DRAFT_PREFIX = ".draft-"  # of the scratch folder that a kill may leave behind


def write(path: Path, data: bytes, *, replace: bool = False) -> None:
    with drafted(path, replace=replace) as draft:
        draft.write_bytes(data)


@contextmanager
def drafted(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """A scratch file that becomes `path` if all goes well: atomically, durably, with mode 0600."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            yield draft
            _sync(draft)
            (os.replace if replace else os.link)(draft, path)
        _sync(path.parent)
    except FileExistsError:
        raise InputError(f"{path} already exists", "Move it, or choose another path.") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
