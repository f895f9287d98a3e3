"""Learning a model from a sample: each codec is fitted, and those that save bytes are kept."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from hushfleet.codecs import autoencoders, side_prediction, vq
from hushfleet.codecs.blocks import ROWS, Codec, CodecName, LearnedCodec, Model, Settings
from hushfleet.codecs.predictor import PLAIN
from hushfleet.codecs.regression import fit_predictor
from hushfleet.codecs.side_prediction import DenseLayer, LearnedName, SidePredictor
from hushfleet.codecs.stored import StoredArray
from hushfleet.data.names import find_columns
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError

CODECS: tuple[LearnedName, ...] = ("linear", "vae", "vq")
SAMPLE_VALUES = 2**20
_TRIAL_VALUES = 2**17
_TILES = 2**13  # that an autoencoder or a codebook learns from
# A learned codec can triple the time of every block, so it must cut the size to this share.
_WORTH = 0.95


@dataclass(frozen=True)
class TemporalAutoencoder:
    """An autoencoder of windows that was trained elsewhere, for the temporal codec."""

    channels: Sequence[str]
    window: int  # rows
    mean: Sequence[float]  # of each channel. It takes standardised values.
    deviation: Sequence[float]
    encoder: bytes  # ONNX, from "windows" to "latents"
    decoder: autoencoders.Layers


@dataclass(frozen=True)
class Fitted:
    """A model, and how each codec that was tried did."""

    model: Model
    bits: dict[
        CodecName, float
    ]  # for a value, with each codec alone, on blocks that it had not seen


def fit(
    blocks: Iterable[Floats],
    columns: Sequence[str],
    bounds: Sequence[float],
    codecs: Sequence[LearnedName] = CODECS,
    *,
    keep_all: bool = False,
    temporal: TemporalAutoencoder | None = None,
    optimizer: vq.Optimizer | None = None,
) -> Fitted:
    """Learn from blocks of [row, column]. With no column names they are strips of an image.

    The temporal codec is made of `temporal`. `optimizer` refines codebooks.
    """
    blocks = sample(blocks)
    side_predictors = train_side_predictors(
        blocks, columns, codecs, temporal=temporal, optimizer=optimizer
    )
    return choose_codecs(blocks, columns, bounds, side_predictors, keep_all=keep_all)


def sample(blocks: Iterable[Floats], values: int = SAMPLE_VALUES) -> list[Floats]:
    """Return a uniform sample of the blocks with about this many values, in constant memory."""
    kept = list[Floats]()
    rng = np.random.default_rng(0)
    for seen, block in enumerate(blocks):
        if not kept or (len(kept) + 1) * max(kept[0].size, ROWS) <= values:
            kept.append(np.array(block, np.float64))
        elif (place := rng.integers(seen + 1)) < len(kept):  # reservoir sampling
            kept[place] = np.array(block, np.float64)
    if not kept or not all(block.ndim == 2 and block.size for block in kept):
        raise InputError("there are no rows of numbers to learn from")
    return kept


def cut(rows: Floats, size: int = ROWS) -> list[Floats]:
    """Cut [row, column] into blocks of `size` rows. The last may be shorter."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def train_side_predictors(
    blocks: Sequence[Floats],
    columns: Sequence[str],
    codecs: Sequence[LearnedName],
    *,
    temporal: TemporalAutoencoder | None = None,
    optimizer: vq.Optimizer | None = None,
) -> list[SidePredictor]:
    """Train each codec in a few sizes. This part does not depend on the bounds."""
    training = _split(blocks)[0]
    side_predictors = []
    for name in codecs:
        if name == "temporal":
            side_predictors.append(_temporal(temporal, columns))
        else:
            side_predictors += _trained(name, training, bool(columns), optimizer)
    return side_predictors


def choose_codecs(
    blocks: Sequence[Floats],
    columns: Sequence[str],
    bounds: Sequence[float],
    side_predictors: Sequence[SidePredictor],
    *,
    keep_all: bool = False,
) -> Fitted:
    """Choose each codec's size and step for these bounds, and learn to code what it leaves."""
    names = tuple(columns)
    limits = np.array(bounds, np.float64)
    share_filters = not columns
    settings = Settings(tuple(limits.tolist()), rows=max(map(len, blocks)))
    Codec(replace(settings, model=Model(names, PLAIN)))  # refuses bad bounds before any work
    if any(block.shape[1] != len(limits) for block in blocks):
        raise InputError(f"there are {len(limits)} bounds, so blocks need that many columns")
    training, trial = (sample(part, _TRIAL_VALUES) for part in _split(blocks))
    base = Model(names, fit_predictor(_transposed(training), limits, share_filters=share_filters))

    def sizes(name: CodecName, *learned: LearnedCodec) -> Floats:
        codec = Codec(replace(settings, model=replace(base, learned=learned)), only=name)
        return np.array([len(codec.encode(block)) for block in trial], float)

    found: dict[CodecName, Floats] = {"plain": sizes("plain"), "predictor": sizes("predictor")}
    least = np.minimum(*found.values())
    best = dict[CodecName, SidePredictor]()
    variants = (
        variant for one in side_predictors for variant in _with_steps(one, training, limits)
    )
    for each in variants:
        tried = sizes(each.name, _learned(each, training, limits, share_filters))
        if each.name not in found or tried.sum() < found[each.name].sum():
            found[each.name], best[each.name] = tried, each
    kept = []
    for name in sorted(best, key=lambda name: found[name].sum()):
        if keep_all or np.minimum(least, found[name]).sum() < _WORTH * least.sum():
            kept.append(_learned(best[name], blocks, limits, share_filters))
            least = np.minimum(least, found[name])
    model = Model(
        names, fit_predictor(_transposed(blocks), limits, share_filters=share_filters), tuple(kept)
    )
    count = sum(block.size for block in trial)
    return Fitted(model, {name: 8 * float(size.sum()) / count for name, size in found.items()})


def _split(blocks: Sequence[Floats]) -> tuple[Sequence[Floats], Sequence[Floats]]:
    """Return blocks to train on and blocks to try on. Every fourth is for trying, if any is."""
    return [b for i, b in enumerate(blocks) if i % 4 != 3], blocks[3::4] or blocks


def _transposed(blocks: Sequence[Floats]) -> list[Floats]:
    return [np.ascontiguousarray(block.T) for block in blocks]


def _learned(
    side_predictor: SidePredictor, blocks: Sequence[Floats], bounds: Floats, share_filters: bool
) -> LearnedCodec:
    """Complete a side predictor with predictors for its codes and for its residuals."""
    transposed = _transposed(blocks)
    codes = [side_predictor.codes(block) for block in transposed]
    sides = [
        side_predictor.predict(c, *block.shape) for c, block in zip(codes, transposed, strict=True)
    ]
    return LearnedCodec(
        side_predictor,
        fit_predictor(codes, np.zeros(len(codes[0])), share_filters=share_filters),
        fit_predictor(transposed, bounds, sides, share_filters=share_filters),
    )


def _with_steps(
    side_predictor: SidePredictor, blocks: Sequence[Floats], bounds: Floats
) -> Iterator[SidePredictor]:
    """Yield the side predictor with each step of quantisation that is worth trying.

    Rounding a latent should move the side prediction by about as much as the bound allows.
    """
    if side_predictor.name == "vq":
        yield side_predictor
        return
    allowed = (
        bounds[list(side_predictor.columns) or slice(None)]
        / side_predictor.deviation.array().ravel()
    )
    allowed = np.median(allowed[allowed > 0]) if allowed.any() else 0.01
    decoder = tuple(layer.floats() for layer in side_predictor.decoder)
    latents = side_predictor.latents(side_predictor.tiles(blocks[0].T))
    nudge = 0.01 * np.random.default_rng(0).normal(size=latents.shape)
    moved = autoencoders.forward(decoder, latents + nudge) - autoencoders.forward(decoder, latents)
    gain = np.linalg.norm(moved) / np.linalg.norm(nudge) + 1e-9
    for coarseness in (1, 5):
        yield replace(side_predictor, step=float(max(coarseness * allowed / gain, 1e-5)))


def _trained(
    name: LearnedName, blocks: Sequence[Floats], table: bool, optimizer: vq.Optimizer | None
) -> Iterator[SidePredictor]:
    """Yield side predictors of one kind, in a few sizes, for a table or else for an image."""
    rows = np.ma.masked_invalid(np.concatenate(blocks)).clip(-1e30, 1e30)
    rows = rows if table else rows.reshape(-1, 1)
    mean = rows.mean(0).filled(0)[:, None]
    deviation = rows.std(0).filled(0)[:, None]
    count = rows.shape[1]
    height = min(count, 256) if table else 4
    tile_values = 16 if name == "vq" else 64
    span = max(2, 1 << (tile_values // height).bit_length() >> 1) if table else 4
    size = height * span
    idle = DenseLayer.rounded(np.zeros((1, size)), np.zeros(size))
    blank = SidePredictor(
        name="vq",
        columns=tuple(range(count)) if table else (),
        height=height,
        span=span,
        mean=StoredArray.of(mean, "<f4"),
        deviation=StoredArray.of(np.where(deviation > 1e-30, deviation, 1), "<f4"),
        encoder=(),
        step=1.0,
        decoder=(idle,),
    )
    tiles = np.concatenate([blank.tiles(block.T) for block in blocks])
    tiles = tiles[np.random.default_rng(0).permutation(len(tiles))[:_TILES]]
    if name == "vq":
        # In order along the data's main axis, neighbouring tiles get nearby indices.
        axis = autoencoders.fit_linear(tiles, 1)
        for words in (16, 128):
            codebook = vq.fit_codebook(tiles, words, optimizer)
            codebook = codebook[np.argsort(axis.encode(codebook)[:, 0])]
            yield replace(blank, decoder=(DenseLayer.rounded(codebook, np.zeros(size)),))
        return
    models = (
        [autoencoders.fit_linear(tiles, latent) for latent in sorted({2, max(size // 8, 2)})]
        if name == "linear"
        else [autoencoders.fit_variational(tiles, min(max(size // 12, 2), 8))]
    )
    for model in models:
        encoder, decoder = (
            side_prediction.rounded(model.encoder),
            side_prediction.rounded(model.decoder),
        )
        yield replace(blank, name=name, encoder=encoder, decoder=decoder)


def _temporal(autoencoder: TemporalAutoencoder | None, columns: Sequence[str]) -> SidePredictor:
    """Keep the autoencoder's encoder as it is, and round its decoder to whole numbers."""
    if autoencoder is None:
        raise InputError("the temporal codec needs a trained autoencoder")
    return SidePredictor(
        name="temporal",
        columns=tuple(map(columns.index, find_columns(autoencoder.channels, columns))),
        height=len(autoencoder.channels),
        span=autoencoder.window,
        mean=StoredArray.of(np.array(autoencoder.mean)[:, None], "<f4"),
        deviation=StoredArray.of(np.array(autoencoder.deviation)[:, None], "<f4"),
        encoder=autoencoder.encoder,
        step=1.0,
        decoder=side_prediction.rounded(autoencoder.decoder),
    )
