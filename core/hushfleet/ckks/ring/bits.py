"""Arrays of numbers, packed with no spare bits."""

import numpy as np

from hushfleet.support.arrays import Words


def packed_size(count: int, bits: int) -> int:
    return -(-count // 8) * _stored(bits)


def pack(values: Words, bits: int) -> bytes:
    size = packed_size(len(values), bits)
    buffer = bytearray(size + 8)
    for phase, (words, shift) in enumerate(_phases(buffer, len(values), bits)):
        column = values[phase::8]
        words[: len(column)] |= column << shift
    return bytes(buffer[:size])


def unpack(data: bytes | memoryview, count: int, bits: int) -> Words:
    values = np.empty((-(-count // 8), 8), np.uint64)
    for phase, (words, shift) in enumerate(_phases(b"".join([data, bytes(8)]), count, bits)):
        np.right_shift(words, shift, out=values[:, phase])
    values &= np.uint64(2 ** _stored(bits) - 1)
    return values.ravel()[:count]


def _stored(bits: int) -> int:
    """Return the bits that a value really takes.

    Each value must lie within one 8-byte word of its own, which rules out 59 and below 8.
    """
    return 60 if bits == 59 else max(bits, 8)


def _phases(buffer: bytes | bytearray, count: int, bits: int) -> list[tuple[Words, np.uint64]]:
    """Eight values fill `bits` bytes. For each of the eight: the words that hold it, and where."""
    bits = _stored(bits)
    starts = (divmod(phase * bits, 8) for phase in range(8))
    return [
        (np.ndarray(-(-count // 8), "<u8", buffer, byte, (bits,)), np.uint64(bit))
        for byte, bit in starts
    ]
