"""Keeping bytes on an SD card that may fill up, be damaged, or lose power in any write."""

import contextlib
import fcntl
import logging
import os
import shutil
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hushfleet.support import files
from hushfleet.support.errors import InputError, StorageError
from hushfleet_edge.health import warn

MEMORY_BYTES = 16 * 2**20  # that a spool may hold while the disk refuses them
_FRAME = struct.Struct("<4sII")  # the format, the length, a CRC-32
_FORMAT = b"hfs1"
_BLOCK = 4096
_ROOM = 64 * 2**10  # reserved in an A/B file, for its value to grow into

log = logging.getLogger(__name__)


def claim(folder: Path) -> IO[str]:
    """Lock a state folder until the result is closed. Two agents would number records alike."""
    try:
        files.make_folder(folder)
        lock = (folder / "lock").open("a")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise InputError(f"another agent is using {folder}", "Stop it first.") from None
    except OSError as error:
        raise StorageError(f"cannot use {folder}: {error.strerror}") from None
    _clear_drafts(folder)
    return lock


def is_claimed(folder: Path) -> bool:
    """Return whether an agent is running with this state folder."""
    try:
        with (folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def on_disk(size: int) -> int:
    """Return the space that a file of this size takes, in whole blocks."""
    return -(-size // _BLOCK) * _BLOCK


@dataclass(frozen=True)
class ABFile:
    """One value in two files, overwritten in place, one after the other.

    One of them is whole at every moment. Their room is reserved, so a full disk does not stop a
    write, as it would stop one to a new file.
    """

    path: Path

    @property
    def copies(self) -> tuple[Path, Path]:
        return self.path, self.path.with_suffix(".copy")

    @property
    def lost(self) -> bool:
        """Whether it was written once, and neither copy is whole."""
        return any(path.exists() for path in self.copies) and not self.read()

    def read(self) -> bytes | None:
        """Return the value, or None if neither copy is whole."""
        return _read(self.copies[0]) or _read(self.copies[1])

    def write(self, data: bytes) -> None:
        """Make the value durable in both copies, or raise StorageError."""
        frame = framed(data)
        # The copy that `read` would use goes last.
        for path in reversed(self.copies) if _read(self.path) else self.copies:
            try:
                if not path.exists():  # whole from the start, so that an empty one means damage
                    files.write(path, frame + bytes(_ROOM))
                    continue
                with path.open("r+b") as file:
                    if os.fstat(file.fileno()).st_size < len(frame):
                        files.allocate(file, len(frame) + _ROOM)
                    file.write(frame)
                    file.flush()
                    files.sync_contents(file.fileno())
            except OSError as error:
                raise StorageError(f"cannot write {path}: {error.strerror}") from error

    def mend(self) -> None:
        """Make the copies agree again."""
        first, second = map(_read, self.copies)
        if first != second:
            log.info("restoring the second copy of %s", self.path)
            try:
                self.write(first or second or b"")
            except StorageError as error:
                warn(error)


class Spool:
    """Numbered values, each written once to a file of its own, or held in memory if it cannot be.

    Damage to a file costs one value.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._memory = dict[int, bytes]()
        self.sizes = dict[int, int]()  # bytes on disk by number, oldest first
        self.total = 0

    def listed(self) -> list[int]:
        """Return the numbers that have a file now. This needs no `open`."""
        return sorted(int(path.name) for path in self._folder.glob("[0-9]*") if path.name.isdigit())

    def open(self) -> None:
        """Take stock of the folder, before writing to it."""
        _clear_drafts(self._folder)
        self.sizes = {n: on_disk(self._path(n).stat().st_size) for n in self.listed()}
        self.total = sum(self.sizes.values())

    def put(self, number: int, data: bytes) -> None:
        try:
            files.write(self._path(number), framed(data), replace=True)
        except StorageError as error:
            self._memory[number] = data
            # The warning names no file, so that the log has it once and not for each value.
            cause = getattr(error.__cause__, "strerror", None) or error.__cause__
            hint = (
                "Free some space. Until then new records wait in memory, and a restart loses them."
            )
            warn(StorageError(f"cannot write in {self._folder}: {cause}", hint))
        self._count(number, len(data))

    def adopt(self, number: int, written: Path) -> int:
        """Take in a file that `write_framed` made in this folder, and return its value's size."""
        try:
            length = written.replace(self._path(number)).stat().st_size - _FRAME.size
            files.sync(self._folder)
        except OSError as error:
            raise StorageError(f"cannot write in {self._folder}: {error.strerror}") from error
        self._count(number, length)
        return length

    def _count(self, number: int, length: int) -> None:
        size = on_disk(length + _FRAME.size)
        self.total += size - self.sizes.get(number, 0)
        self.sizes[number] = size

    def get(self, number: int) -> bytes | None:
        """Return a value, or None if it is damaged or gone."""
        return self._memory.get(number) or _read(self._path(number))

    def piece(self, number: int, offset: int, length: int) -> bytes:
        """Return part of a large value, unchecked. It is short or empty if it cannot be read."""
        if held := self._memory.get(number):
            return held[offset : offset + length]
        with contextlib.suppress(OSError), self._path(number).open("rb") as file:
            file.seek(_FRAME.size + offset)
            return file.read(length)
        return b""

    def remove(self, number: int) -> None:
        self.total -= self.sizes.pop(number, 0)
        if not self._memory.pop(number, None):
            with contextlib.suppress(OSError):
                self._path(number).unlink()

    def trim(self, limit: float) -> int:
        """Remove the oldest values until the rest fit, but never the newest. Return how many."""
        before = len(self.sizes)
        while len(self._memory) > 1 and sum(map(len, self._memory.values())) > MEMORY_BYTES:
            self.remove(next(iter(self._memory)))
        while len(self.sizes) > 1 and self.total > limit:
            self.remove(next(iter(self.sizes)))
        return before - len(self.sizes)

    def retry_writes(self) -> None:
        """Move what memory holds to the disk, as far as it has room again."""
        with contextlib.suppress(StorageError):
            for number, data in list(self._memory.items()):
                files.write(self._path(number), framed(data), replace=True)
                del self._memory[number]

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:012}"


def _clear_drafts(folder: Path) -> None:
    """Remove the scratch folders of writes that were cut short."""
    for scratch in folder.glob(f"{files.DRAFT_PREFIX}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def sync_data(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk. Its times need not be."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        files.sync_contents(descriptor)
    finally:
        os.close(descriptor)


def framed(data: bytes) -> bytes:
    return _FRAME.pack(_FORMAT, len(data), zlib.crc32(data)) + data


def write_framed(path: Path, pieces: Iterable[bytes]) -> None:
    """Write one value for a spool to `adopt`, without holding all of it in memory."""
    length = check = 0
    with files.drafted(path, replace=True) as draft, draft.open("wb") as file:
        file.seek(_FRAME.size)
        for piece in pieces:
            length += file.write(piece)
            check = zlib.crc32(piece, check)
        file.seek(0)
        file.write(_FRAME.pack(_FORMAT, length, check))


def frames(path: Path) -> Iterator[bytes]:
    """Yield the framed values in a file, up to the first that is torn or damaged."""
    with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while True:
            form, length, check = _FRAME.unpack(file.read(_FRAME.size))
            data = file.read(min(length, size))
            if (form, length, check) != (_FORMAT, len(data), zlib.crc32(data)):
                return
            yield data


def _read(path: Path) -> bytes | None:
    """Return the value in a framed file, or None if the file is missing or damaged."""
    return next(frames(path), None)
