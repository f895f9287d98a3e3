"""A stretch of a device's signal as one value that describes itself, for the archive."""

import zlib
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from hushfleet.codecs.blocks import MAX_ROWS, MAX_VALUES, ROWS, Codec, Model, Settings, model_for
from hushfleet.codecs.kernel.prediction import TOKENS
from hushfleet.codecs.predictor import CONTEXTS, PLAIN
from hushfleet.codecs.regression import fit_counts
from hushfleet.codecs.stored import StoredArray
from hushfleet.support.arrays import Floats, Ints
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.formats import Document

# A segment is read whole, so its blocks need not be short. Each block costs a checksum and a fresh
# start in every channel, and gains a choice of filter. A quiet signal does best in one block, and a
# changing one in several.
_BLOCK_ROWS = (1024, MAX_ROWS)
# Frequencies that are learned from a segment take about 500 bytes of it. They repay that only on a
# long and quiet signal, whose residuals are least like what the plain tables expect.
_LEARNING_VALUES, _LEARNING_BITS = 8192, 2.5
_RARE_CONTEXT = 64  # a context with fewer residuals is not worth its bytes


class Segment(Document, frozen=True):
    KIND = "signal"
    VERSION = 2  # so that a reader which knows nothing of `block_rows` says to upgrade

    channels: tuple[str, ...]
    bounds: tuple[float, ...]
    model: bytes | None  # the digest of the one that it needs
    blocks: tuple[bytes, ...]
    block_rows: int = ROWS
    counts: bytes = b""  # of a predictor that was learned from its own values, deflated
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
    ) -> "Segment":
        """Take [row, channel], NaN where missing, and each row's time as a 64-bit integer."""
        if np.ndim(max_error) and np.shape(max_error) != (len(channels),):
            raise InputError(
                f"max_error is one number, or one for each of {len(channels)} channels"
            )
        if not 0 < len(values) == len(times) or len(values) * len(channels) > MAX_VALUES:
            raise InputError(f"a segment has a time for each row, and 1 to {MAX_VALUES:,} values")
        bounds = tuple(np.broadcast_to(max_error, len(channels)).astype(float).tolist())
        digest = model.digest() if model else None

        def coded(blank: Segment) -> Segment:
            codec, rows = blank._codec(model, jit), blank.block_rows
            parts = (slice(start, start + rows) for start in range(0, len(values), rows))
            return replace(blank, blocks=tuple(codec.encode(values[p], times[p]) for p in parts))

        lengths = sorted({min(rows, len(values)) for rows in _BLOCK_ROWS})
        blanks = (cls(tuple(channels), bounds, digest, (), block_rows=rows) for rows in lengths)
        best = min(map(coded, blanks), key=_size)
        count = len(values) * len(channels)
        if not model and count >= _LEARNING_VALUES and 8 * _size(best) < _LEARNING_BITS * count:
            counts = _learned_counts(values, bounds, best.block_rows, jit)
            best = min(best, coded(replace(best, counts=counts)), key=_size)
        return best

    def rows(self, model: Model | None = None, *, jit: bool = True) -> tuple[Floats, Ints]:
        """Return the values as [row, channel], and their times."""
        size = len(self.blocks) * self.block_rows * len(self.channels)
        if not 0 < size <= 2 * MAX_VALUES or len(self.bounds) != len(self.channels):
            raise IntegrityError("a segment declares a size that it cannot have")
        model = model_for(self.model, model, "the segment") if self.model else None
        blocks = list(map(self._codec(model, jit).decode, self.blocks))
        times = [block.times for block in blocks if block.times is not None]
        if len(times) < len(blocks):
            raise IntegrityError("a segment has no times")
        values = np.concatenate([block.values for block in blocks])
        return values, np.concatenate(times) + self.clock_step

    def _codec(self, model: Model | None, jit: bool) -> Codec:
        if not self.counts:
            return Codec(Settings(self.bounds, model, self.block_rows), jit=jit)
        try:
            data = zlib.decompressobj().decompress(self.counts, CONTEXTS * TOKENS)
            counts = StoredArray("u1", (CONTEXTS, TOKENS), data)
        except (zlib.error, ValueError):
            raise IntegrityError("a segment's predictor is damaged") from None
        own = Model(columns=(), predictor=replace(PLAIN, counts=counts))
        return Codec(Settings(self.bounds, own, self.block_rows), jit=jit, only="predictor")


def _learned_counts(values: Floats, bounds: tuple[float, ...], rows: int, jit: bool) -> bytes:
    parts = (values[start : start + rows] for start in range(0, len(values), rows))
    blocks = [np.array(np.transpose(part), np.float64, order="C") for part in parts]
    roots = fit_counts(PLAIN, blocks, np.array(bounds), jit=jit).array()
    roots[np.square(roots).sum(1) < _RARE_CONTEXT] = 0
    return zlib.compress(StoredArray.of(roots, "u1").data, level=9)


def _size(segment: Segment) -> int:
    return len(segment.counts) + sum(map(len, segment.blocks))
