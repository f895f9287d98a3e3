"""Cells of one size, so that what leaves a device shows nothing of how well it compressed.

Blocks follow each other, each after its length, and run on from one cell into the next. A cell
starts with its number and with where its first block begins, so a lost cell costs only the blocks
that touched it. Cells hold plaintext: encrypt each one, and send them at a steady rate.
"""

import secrets
import struct
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hushfleet.support.errors import InputError, IntegrityError, UpgradeNeeded

CELL_BYTES = 4096
CELL_NUMBERS = 2**32  # after which they wrap around
_VERSION = 1
_HEAD = struct.Struct("<BIH")  # version, number, where the first block begins
_LENGTH = struct.Struct("<I")  # of a block; 0 pads the rest of the cell
_NONE_BEGINS = 0xFFFF
_MAX_BLOCK = 2**26


class Packer:
    """Blocks go in when they are ready, and a cell comes out whenever one is due."""

    def __init__(self, cell_bytes: int = CELL_BYTES, backlog_bytes: int = 2**24) -> None:
        self._room = _room(cell_bytes)
        self._limit = min(backlog_bytes, _MAX_BLOCK)
        self._waiting = deque[bytes]()
        self._begun = b""
        # After a restart, numbers must not seem to continue a block that was cut off.
        self._number = secrets.randbelow(CELL_NUMBERS)
        self.backlog_bytes = 0
        self.dropped_blocks = 0  # the oldest go when the backlog is full
        self.block_bytes = 0  # sent, without padding
        self.padded_bytes = 0

    def add(self, block: bytes) -> None:
        """Queue a block. If the backlog is then too large, the oldest blocks are dropped."""
        if not block:
            raise InputError("an empty block cannot be sent")
        self._waiting.append(block)
        self.backlog_bytes += len(block)
        while self._waiting and self.backlog_bytes > self._limit:
            self.backlog_bytes -= len(self._waiting.popleft())
            self.dropped_blocks += 1

    @property
    def idle(self) -> bool:
        """Whether the next cell would be a dummy."""
        return not (self._waiting or self._begun)

    def cell(self) -> bytes:
        """Return the next cell, padded with zeros if there is too little to fill it."""
        body = bytearray(self._begun)
        first = _NONE_BEGINS
        while self._waiting and len(body) + _LENGTH.size <= self._room:
            block = self._waiting.popleft()
            first = min(first, len(body))
            body += _LENGTH.pack(len(block)) + block
            self.backlog_bytes -= len(block)
            self.block_bytes += len(block)
        self._begun = bytes(body[self._room :])
        self._number = (self._number + 1) % CELL_NUMBERS
        self.padded_bytes += _HEAD.size + self._room
        head = _HEAD.pack(_VERSION, self._number, first)
        return head + body[: self._room].ljust(self._room, b"\0")


class Unpacker:
    """Gets the blocks back from cells in their order. Any cell may be absent, or repeated."""

    def __init__(self) -> None:
        self.breaks = 0  # places where cells were missing, or the device had started again
        self._number: int | None = None
        self._block = bytearray()
        self._size = 0

    def blocks(self, cells: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each block that these cells complete."""
        for cell in cells:
            number, at = _read_head(cell)
            if number == self._number:
                continue
            if self._number is not None and number != (self._number + 1) % CELL_NUMBERS:
                self.breaks += 1
                self._size = 0
            self._number = number
            body = cell[_HEAD.size :]
            yield from self._take(body)
            while at + _LENGTH.size <= len(body) and (size := _LENGTH.unpack_from(body, at)[0]):
                if size > _MAX_BLOCK:
                    raise IntegrityError(f"a cell declares a block of {size:,} bytes")
                self._block = bytearray()
                self._size = size
                at += _LENGTH.size + size
                yield from self._take(body[at - size : at])

    def _take(self, data: bytes) -> Iterator[bytes]:
        """Add to the block that is being gathered, and yield it if it is now whole."""
        if self._size:
            self._block += data[: self._size - len(self._block)]
            if len(self._block) == self._size:
                self._size = 0
                yield bytes(self._block)


def number_of(cell: bytes) -> int:
    """A cell's number. Each Packer counts on from a random one."""
    return _read_head(cell)[0]


def suggest_interval(
    block_sizes: Sequence[int],
    block_seconds: float,
    max_delay: float = 3600,
    cell_bytes: int = CELL_BYTES,
) -> float:
    """The seconds between cells at which these blocks would all have left within `max_delay`.

    The rate also leaves a tenth to spare over the sample's mean, so a backlog always drains.
    """
    if not len(block_sizes) or not (0 < block_seconds < np.inf and 0 < max_delay < np.inf):
        raise InputError("a rate needs sample blocks, and times above 0")
    work = (np.array(block_sizes) + 2 * _LENGTH.size) / _room(cell_bytes)  # in cells

    def longest_wait(interval: float) -> float:
        """Lindley's recursion in closed form, and one interval until the next cell is due."""
        excess = np.concatenate([[0], np.cumsum(work * interval - block_seconds)])
        backlog = excess[1:] - np.minimum.accumulate(excess)[:-1] + block_seconds
        return float(backlog.max()) + interval

    low = 0.0
    high = min(block_seconds / work.mean() / 1.1, max_delay)
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (middle, high) if longest_wait(middle) <= max_delay else (low, middle)
    return low


def _read_head(cell: bytes) -> tuple[int, int]:
    """Return a cell's number, and where its first block begins."""
    if len(cell) <= _HEAD.size:
        raise IntegrityError("a cell is cut short")
    version, number, first = _HEAD.unpack_from(cell)
    if version != _VERSION:
        raise UpgradeNeeded(f"a cell has format {version}")
    return number, first


def _room(cell_bytes: int) -> int:
    """Return the bytes that a cell of this size has for blocks."""
    if not 64 <= cell_bytes <= _NONE_BEGINS:
        raise InputError(f"a cell has 64 to {_NONE_BEGINS:,} bytes, not {cell_bytes:,}")
    return cell_bytes - _HEAD.size
