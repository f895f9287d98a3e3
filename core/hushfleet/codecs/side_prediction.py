"""The learned codecs, behind one interface: a block becomes codes, and codes a side prediction.

The side prediction estimates the block. The coder subtracts it, and codes what is left.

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

LearnedName = Literal["linear", "temporal", "vae", "vq"]
TileSide = Annotated[int, msgspec.Meta(ge=1, le=2**14)]

# 15 bits of weight, 23 of input and 14 of width stay below a float's 53.
_LARGEST_INPUT = 2**23
_WIDEST = 2**14
_HIDDEN_STEP = 2.0**-10


class DenseLayer(msgspec.Struct, frozen=True, array_like=True):
    """The map x @ weights * scale + bias, whose weights are whole numbers."""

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


class SidePredictor(Versioned, frozen=True):
    """Turns a block into codes, and codes into an estimate of the block.

    It works on tiles of standardised values, `height` columns by `span` rows.
    """

    name: LearnedName
    columns: tuple[int, ...]  # those that it predicts; none means all
    height: TileSide
    span: TileSide
    mean: StoredArray  # [column or 1, 1]
    deviation: StoredArray = msgspec.field(name="spread")
    encoder: tuple[DenseLayer, ...] | bytes  # bytes are ONNX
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
                raise ValueError("a side predictor's layers do not fit together")
        if {self.mean.shape, self.deviation.shape} != {(len(self.columns) or 1, 1)}:
            raise ValueError("a side predictor's scaling has the wrong shape")

    @property
    def codes_in_a_tile(self) -> int:
        return 1 if self.name == "vq" else self.decoder[0].weights.shape[0]

    def code_shape(self, columns: int, rows: int) -> tuple[int, int]:
        """Return the shape of a block's codes, as [code, tile along time]."""
        bands = math.ceil((len(self.columns) or columns) / self.height)
        return bands * self.codes_in_a_tile, math.ceil(rows / self.span)

    def tiles(self, block: Floats) -> Floats:
        """Cut [column, row] into standardised [tile, value].

        Missing values become the mean and far outliers are clipped. The residual restores both.
        """
        part = block.take(self.columns, 0) if self.columns else block
        with np.errstate(over="ignore"):
            scaled = ((part - _floats(self.mean)) / _floats(self.deviation)).clip(-CLIP, CLIP)
        return vq.tiles(np.where(scaled == scaled, scaled, 0), self.height, self.span)

    def codes(self, block: Floats) -> Floats:
        """Return the whole numbers that stand for a block of [column, row]."""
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

    def predict(self, codes: Floats, columns: int, rows: int) -> Floats:
        """Return the side prediction as [column, row], with the same bits on every processor."""
        each = self.codes_in_a_tile
        x = codes.reshape(-1, each, codes.shape[1]).swapaxes(1, 2).reshape(-1, each)
        if self.name == "vq":
            x = self.decoder[0].floats()[0].take(x[:, 0].astype(int), 0, mode="clip")
        else:
            step = self.step
            for index, layer in enumerate(self.decoder):
                if index:
                    x = np.maximum(x, 0) / _HIDDEN_STEP
                    step = _HIDDEN_STEP
                whole = np.rint(x).clip(-_LARGEST_INPUT, _LARGEST_INPUT) @ _floats(layer.weights)
                x = whole * (layer.scale * step) + _floats(layer.bias)
        part = vq.untile(x, self.height, self.span, (len(self.columns) or columns, rows))
        side = np.zeros((columns, rows))
        side[self.columns or slice(None), :] = part * _floats(self.deviation) + _floats(self.mean)
        return side


def rounded(layers: autoencoders.Layers) -> tuple[DenseLayer, ...]:
    """Round a float network's weights to whole numbers."""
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
