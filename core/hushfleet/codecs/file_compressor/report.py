"""What compressing a table and an image share: the choice of model, and the check of the result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from hushfleet.codecs.blocks import Codec, CodecName, Model, Settings
from hushfleet.codecs.file_compressor import container
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import IntegrityError


@dataclass
class CompressionReport:
    """What was measured, by decoding each block as it was made."""

    columns: Sequence[str]
    bounds: Sequence[float]
    errors: Floats  # the largest in each column
    rows: int = 0
    values: int = 0
    wins: Counter[CodecName] = field(default_factory=Counter)
    block_bytes: int = 0
    file_bytes: int = 0
    exact_columns: Sequence[str] = ()
    passed_over: list[str] = field(default_factory=list)

    def encode(self, codec: Codec, rows: Floats) -> tuple[bytes, ...]:
        """Return the rows as blocks, once each is seen to decode within its bounds. Count them."""
        size = codec.settings.rows
        blocks = tuple(codec.encode(rows[at : at + size]) for at in range(0, len(rows), size))
        decoded = list(map(codec.decode, blocks))
        back = np.concatenate([block.values for block in decoded])
        with np.errstate(invalid="ignore"):
            same = (back == rows) | (np.isnan(back) & np.isnan(rows))
            self.errors = np.maximum(self.errors, np.where(same, 0, np.abs(back - rows)).max(0))
        if not (self.errors <= self.bounds).all():
            raise IntegrityError("a block did not come back within its bound, so nothing was kept")
        self.wins.update(block.codec for block in decoded)
        self.rows += len(rows)
        self.values += rows.size
        self.block_bytes += sum(map(len, blocks))
        return blocks


def worth_embedding(
    settings: Settings, models: Sequence[Model], blocks: Sequence[Floats], repeats: float = 1
) -> Model | None:
    """Return the model that makes the smallest file, its own size included, or None.

    The blocks are a sample, and the whole file is `repeats` times as large.
    """

    def size(model: Model | None) -> float:
        codec = Codec(replace(settings, model=model))
        return len(container.pack(model)) + repeats * sum(len(codec.encode(b)) for b in blocks)

    return min([None, *models], key=size)
