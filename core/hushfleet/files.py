"""Writing files that are whole or absent, and reading settings."""

import difflib
import os
import re
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import msgspec.inspect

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
        raise InputError(f"{path}: {error}", _suggestion(str(error), kind)) from None


def _suggestion(fault: str, kind: type) -> str:
    """For a key that is misspelt, or in the wrong table."""
    if not (unknown := re.match(r"Object contains unknown field `(.*?)`", fault)):
        return ""
    known = list(_keys(msgspec.inspect.type_info(kind), ""))
    close = difflib.get_close_matches(unknown[1].lower(), [key for key, _ in known], 1)
    meant = [f"{key} in [{table}]" if table else key for key, table in known if key in close]
    return f"Did you mean {' or '.join(meant)}?" if meant else ""


def _keys(info: msgspec.inspect.Type, table: str) -> Iterator[tuple[str, str]]:
    for option in getattr(info, "types", [info]):
        for field in getattr(option, "fields", []):
            yield field.encode_name, table
            yield from _keys(field.type, f"{table}.{field.encode_name}".lstrip("."))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
