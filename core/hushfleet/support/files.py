"""Writing files that are whole or absent, and reading settings."""

import difflib
import json
import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import msgspec
import msgspec.inspect

from hushfleet.support.errors import AlreadyExists, InputError, StorageError

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

DRAFT_PREFIX = ".draft-"  # of the scratch folder that a kill may leave behind


class TomlTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A table in a TOML file. A misspelt key is an error, and not a default."""


def write(path: Path, data: bytes, *, replace: bool = False) -> None:
    """Write a file atomically and durably. An existing one is refused, unless `replace`."""
    with drafted(path, replace=replace) as draft:
        draft.write_bytes(data)


@contextmanager
def drafted(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a scratch file of mode 0600, which atomically becomes `path` if the block succeeds."""
    try:
        if not replace:
            refuse_existing(path)
        make_folder(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as scratch:
            draft = Path(scratch, path.name)
            draft.touch(0o600)
            yield draft
            sync(draft)
            _put_in_place(draft, path, replace=replace)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


def _put_in_place(draft: Path, path: Path, *, replace: bool) -> None:
    if sys.platform == "win32":  # where a plain rename refuses an existing name by itself
        try:
            (draft.replace if replace else draft.rename)(path)
        except FileExistsError:
            refuse_existing(path)
            raise
    else:
        with _opened(path.parent, os.O_RDONLY) as folder:
            # A hard link would refuse an existing name by itself, but USB sticks have none.
            fcntl.flock(folder, fcntl.LOCK_EX)
            if not replace:
                refuse_existing(path)
            draft.replace(path)
            os.fsync(folder)


def make_folder(path: Path) -> None:
    """Make a folder and its parents, and sync them so that a power cut loses none."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, are on the disk."""
    on_windows = sys.platform == "win32"  # which syncs only what is open to write, and no folder
    if not (on_windows and path.is_dir()):
        with _opened(path, os.O_RDWR if on_windows else os.O_RDONLY) as descriptor:
            os.fsync(descriptor)


def sync_contents(descriptor: int) -> None:
    """Wait until an open file's bytes are on the disk. On Linux, its times need not be."""
    if sys.platform == "linux":
        os.fdatasync(descriptor)
    else:
        os.fsync(descriptor)


def allocate(file: IO[bytes], size: int) -> None:
    """Lengthen a file to this size with blocks of its own, so that writes there need no room."""
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        position = file.tell()
        file.write(bytes(max(0, size - file.seek(0, os.SEEK_END))))
        file.seek(position)


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise AlreadyExists(f"{path} already exists", "Move it, or choose another path.")


def read_settings(path: Path, kind: type[T]) -> T:
    """Read a TOML file. Paths in it are relative to the file."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return convert_settings(tables, kind, source=str(path), folder=path.parent)


def convert_settings(tables: object, kind: type[T], *, source: str, folder: Path = Path()) -> T:
    """Check settings that have a TOML file's structure. Errors name their `source`."""

    def in_folder(_: type, value: str) -> Path:
        return folder / Path(value).expanduser()

    try:
        return msgspec.convert(tables, kind, dec_hook=in_folder)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{source}: {error}", _suggestion(str(error), kind)) from None


def _suggestion(fault: str, kind: type) -> str:
    """Suggest the key that was meant, for one that is misspelt or in the wrong table.

    For a wrong choice, list the right ones.
    """
    if wrong := re.match(r"Invalid enum value .*\.(\w+)`$", fault):
        return f"It can be {' or '.join(_choices(msgspec.inspect.type_info(kind), wrong[1]))}."
    if not (unknown := re.match(r"Object contains unknown field `(.*?)`", fault)):
        return ""
    known = list(_keys(msgspec.inspect.type_info(kind), ""))
    close = difflib.get_close_matches(unknown[1].lower(), [key for key, _ in known], 1)
    meant = [f"{key} in [{table}]" if table else key for key, table in known if key in close]
    return f"Did you mean {' or '.join(meant)}?" if meant else ""


def _choices(info: msgspec.inspect.Type, key: str, name: str = "") -> dict[str, None]:
    """Return, once each, the values that this key takes in a class of settings."""
    found = dict[str, None]()
    for option in getattr(info, "types", [info]):
        if name == key:
            found |= dict.fromkeys(map(json.dumps, getattr(option, "values", ())))
        for field in getattr(option, "fields", []):
            found |= _choices(field.type, key, field.encode_name)
    return found


def _keys(info: msgspec.inspect.Type, table: str) -> Iterator[tuple[str, str]]:
    """Yield each key that a class of settings takes, with the name of its table."""
    for option in getattr(info, "types", [info]):
        for field in getattr(option, "fields", []):
            yield field.encode_name, table
            yield from _keys(field.type, f"{table}.{field.encode_name}".lstrip("."))


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
