"""The learned codecs, behind one interface: a block becomes codes, and codes become a sketch.

Only the way back must be the same on every processor. So a decoder multiplies whole numbers, whose
sums are exact in any order, while an encoder may be any float network.
"""

import functools
import math
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from hushfleet.codecs import autoencoders, vq
from hushfleet.codecs.stored import StoredArray
from hushfleet.data.schema import CLIP
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.formats import Versioned

Name = Literal["linear", "temporal", "vae", "vq"]
Side = Annotated[int, msgspec.Meta(ge=1, le=2**14)]

# 15 bits of weight, 23 of input and 14 of width stay below a float's 53.
_LARGEST_INPUT, _WIDEST = 2**23, 2**14
_HIDDEN_STEP = 2.0**-10


class DenseLayer(msgspec.Struct, frozen=True, array_like=True):
    """x @ weights * scale + bias"""

    weights: StoredArray
    scale: float
    bias: StoredArray

    def __post_init__(self) -> None:
        shape = self.weights.shape
        if len(shape) != 2 or not 0 < shape[0] <= _WIDEST or self.bias.shape != shape[1:]:
            raise ValueError("a layer has the wrong shape")

    @classmethod
    def rounded(cls, weights: Floats, bias: Floats) -> Self:
        scale = float(np.abs(weights).max() or 1) / (2**11 - 1)
        return cls(StoredArray.of(weights / scale, "<i2"), scale, StoredArray.of(bias, "<f4"))

    def floats(self) -> tuple[Floats, Floats]:
        return _floats(self.weights, self.scale), _floats(self.bias)


class Sketcher(Versioned, frozen=True):
    """Works on tiles of standardised values, `height` columns by `span` rows."""

    name: Name
    columns: tuple[int, ...]  # those that it sketches; none means all
    height: Side
    span: Side
    mean: StoredArray  # [column or 1, 1]
    spread: StoredArray
    encoder: tuple[DenseLayer, ...] | bytes  # bytes are a release's ONNX
    step: float  # of a latent
    decoder: tuple[DenseLayer, ...]  # for vq, one layer whose rows are the codewords

    def __post_init__(self) -> None:
        size = self.height * self.span
        chains = [(self.decoder, self.decoder[0].weights.shape[0] if self.decoder else 0)]
        if isinstance(self.encoder, tuple) and self.name != "vq":
            chains.append((self.encoder + self.decoder, size))
        for layers, inputs in chains:
            shapes = [layer.weights.shape for layer in layers]
            if [inputs, *(shape[1] for shape in shapes)] != [*(shape[0] for shape in shapes), size]:
                raise ValueError("a sketcher's layers do not fit together")
        if {self.mean.shape, self.spread.shape} != {(len(self.columns) or 1, 1)}:
            raise ValueError("a sketcher's scaling has the wrong shape")

    @property
    def codes_in_a_tile(self) -> int:
        return 1 if self.name == "vq" else self.decoder[0].weights.shape[0]

    def code_shape(self, columns: int, rows: int) -> tuple[int, int]:
        """[code, tile along time]"""
        bands = math.ceil((len(self.columns) or columns) / self.height)
        return bands * self.codes_in_a_tile, math.ceil(rows / self.span)

    def tiles(self, block: Floats) -> Floats:
        """[column, row] -> [tile, value]. Missing values and far outliers are the residual's."""
        part = block.take(self.columns, 0) if self.columns else block
        with np.errstate(over="ignore"):
            scaled = ((part - _floats(self.mean)) / _floats(self.spread)).clip(-CLIP, CLIP)
        return vq.tiles(np.where(scaled == scaled, scaled, 0), self.height, self.span)

    def codes(self, block: Floats) -> Floats:
        tiles = self.tiles(block)
        if self.name == "vq":
            codes = vq.nearest(tiles, self.decoder[0].floats()[0])[:, None].astype(float)
        else:
            codes = np.rint(self.latents(tiles) / self.step).clip(-_LARGEST_INPUT, _LARGEST_INPUT)
        along = math.ceil(block.shape[1] / self.span)
        return codes.reshape(-1, along, codes.shape[1]).swapaxes(1, 2).reshape(-1, along).copy()

    def latents(self, tiles: Floats) -> Floats:
        if isinstance(self.encoder, tuple):
            return autoencoders.forward(tuple(layer.floats() for layer in self.encoder), tiles)
        windows = tiles.reshape(-1, self.height, self.span).astype(np.float32)
        return np.asarray(_session(self.encoder).run(["latents"], {"windows": windows})[0], float)

    def sketch(self, codes: Floats, columns: int, rows: int) -> Floats:
        """The same bits on every processor."""
        each = self.codes_in_a_tile
        x = codes.reshape(-1, each, codes.shape[1]).swapaxes(1, 2).reshape(-1, each)
        if self.name == "vq":
            x = self.decoder[0].floats()[0].take(x[:, 0].astype(int), 0, mode="clip")
        else:
            step = self.step
            for index, layer in enumerate(self.decoder):
                if index:
                    x, step = np.maximum(x, 0) / _HIDDEN_STEP, _HIDDEN_STEP
                whole = np.rint(x).clip(-_LARGEST_INPUT, _LARGEST_INPUT) @ _floats(layer.weights)
                x = whole * (layer.scale * step) + _floats(layer.bias)
        part = vq.untile(x, self.height, self.span, (len(self.columns) or columns, rows))
        sketch = np.zeros((columns, rows))
        sketch[self.columns or slice(None), :] = part * _floats(self.spread) + _floats(self.mean)
        return sketch


def rounded(layers: autoencoders.Layers) -> tuple[DenseLayer, ...]:
    if max(len(weights) for weights, _ in layers) > _WIDEST:
        raise InputError(f"the autoencoder has a layer wider than {_WIDEST:,}")
    return tuple(DenseLayer.rounded(*layer) for layer in layers)


@functools.lru_cache(maxsize=64)
def _floats(stored: StoredArray, scale: float = 1) -> Floats:
    return np.asarray(stored.array() * scale)


@functools.lru_cache(maxsize=2)
def _session(onnx: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
    except Exception:  # its errors share no base class
        raise IntegrityError("the model's temporal encoder is damaged") from None
