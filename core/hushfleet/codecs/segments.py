"""A stretch of a device's signal as one value that describes itself, for the archive."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from hushfleet.codecs.blocks import MAX_ROWS, MAX_VALUES, ROWS, Codec, Model, Settings, model_for
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.formats import Document

# A segment is read whole, so its blocks need not be short. Each block costs a checksum and a fresh
# start in every channel, and gains a choice of filter. A quiet signal does best in one block, and a
# changing one in several.
_BLOCK_ROWS = (1024, MAX_ROWS)


class Segment(Document, frozen=True):
    KIND = "signal"
    VERSION = 2  # so that a reader which knows nothing of `block_rows` says to upgrade

    channels: tuple[str, ...]
    bounds: tuple[float, ...]
    model: bytes | None  # the digest of the one that it needs
    blocks: tuple[bytes, ...]
    block_rows: int = ROWS
    number: int | None = None  # in a device's archive, where a number left out is a loss
    clock_step: int = 0  # to add to its times, since they were taken before the clock was set

    @classmethod
    def of(
        cls,
        values: Floats,
        times: Ints,
        channels: Sequence[str],
        max_error: float | Sequence[float],
        model: Model | None = None,
        *,
        jit: bool = False,
    ) -> Self:
        """Take [row, channel], NaN where missing, and each row's time as a 64-bit integer."""
        if np.ndim(max_error) and np.shape(max_error) != (len(channels),):
            raise InputError(
                f"max_error is one number, or one for each of {len(channels)} channels"
            )
        if not 0 < len(values) == len(times) or len(values) * len(channels) > MAX_VALUES:
            raise InputError(f"a segment has a time for each row, and 1 to {MAX_VALUES:,} values")
        bounds = tuple(np.broadcast_to(max_error, len(channels)).astype(float).tolist())

        def in_blocks_of(rows: int) -> Self:
            codec = Codec(Settings(bounds, model, rows), jit=jit)
            parts = (slice(start, start + rows) for start in range(0, len(values), rows))
            blocks = tuple(codec.encode(values[part], times[part]) for part in parts)
            return cls(tuple(channels), bounds, model.digest() if model else None, blocks, rows)

        tries = map(in_blocks_of, sorted({min(rows, len(values)) for rows in _BLOCK_ROWS}))
        return min(tries, key=lambda segment: sum(map(len, segment.blocks)))

    def rows(self, model: Model | None = None, *, jit: bool = True) -> tuple[Floats, Ints]:
        """Return the values as [row, channel], and their times."""
        size = len(self.blocks) * self.block_rows * len(self.channels)
        if not 0 < size <= 2 * MAX_VALUES or len(self.bounds) != len(self.channels):
            raise IntegrityError("a segment declares a size that it cannot have")
        model = model_for(self.model, model, "the segment") if self.model else None
        codec = Codec(Settings(self.bounds, model, self.block_rows), jit=jit)
        blocks = list(map(codec.decode, self.blocks))
        times = [block.times for block in blocks if block.times is not None]
        if len(times) < len(blocks):
            raise IntegrityError("a segment has no times")
        values = np.concatenate([block.values for block in blocks])
        return values, np.concatenate(times) + self.clock_step
