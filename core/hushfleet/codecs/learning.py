"""Learning a model from a sample: each codec is fitted, and those that earn their place stay."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from hushfleet.codecs import autoencoders, sketch, vq
from hushfleet.codecs.blocks import ROWS, Codec, Learned, Model, Name, Settings
from hushfleet.codecs.predictor import PLAIN
from hushfleet.codecs.regression import fit_predictor
from hushfleet.codecs.sketch import DenseLayer, Sketcher
from hushfleet.codecs.stored import StoredArray
from hushfleet.data.names import find_columns
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError

if TYPE_CHECKING:
    from hushfleet.release import Release

CODECS: tuple[sketch.Name, ...] = ("linear", "vae", "vq")
SAMPLE_VALUES = 2**20
_TRIAL_VALUES = 2**17
_TILES = 2**13  # that an autoencoder or a codebook learns from
_WORTH = 0.95  # a sketch can triple the time of every block, so it must save a twentieth


@dataclass(frozen=True)
class Fitted:
    model: Model
    bits: dict[Name, float]  # for a value, with each codec alone, on blocks that it had not seen


def fit(
    blocks: Iterable[Floats],
    columns: Sequence[str],
    bounds: Sequence[float],
    codecs: Sequence[sketch.Name] = CODECS,
    *,
    keep_all: bool = False,
    release: "Release | None" = None,
    optimizer: vq.Optimizer | None = None,
) -> Fitted:
    """Learn from blocks of [row, column]. With no column names they are strips of an image.

    The temporal codec is the autoencoder of `release`. `optimizer` refines codebooks.
    """
    blocks = sample(blocks)
    drafts = draft(blocks, columns, codecs, release, optimizer)
    return finish(blocks, columns, bounds, drafts, keep_all=keep_all)


def sample(blocks: Iterable[Floats], values: int = SAMPLE_VALUES) -> list[Floats]:
    """A uniform sample of the blocks, in flat memory."""
    kept, rng = list[Floats](), np.random.default_rng(0)
    for seen, block in enumerate(blocks):
        if not kept or (len(kept) + 1) * max(kept[0].size, ROWS) <= values:
            kept.append(np.array(block, np.float64))
        elif (place := rng.integers(seen + 1)) < len(kept):
            kept[place] = np.array(block, np.float64)
    if not kept or not all(block.ndim == 2 and block.size for block in kept):
        raise InputError("there are no rows of numbers to learn from")
    return kept


def cut(rows: Floats, size: int = ROWS) -> list[Floats]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def draft(
    blocks: Sequence[Floats],
    columns: Sequence[str],
    codecs: Sequence[sketch.Name],
    release: "Release | None" = None,
    optimizer: vq.Optimizer | None = None,
) -> list[Sketcher]:
    """Train each codec in a few sizes. This part does not depend on the bounds."""
    training = _split(blocks)[0]
    drafts = []
    for name in codecs:
        if name == "temporal":
            drafts.append(_temporal(release, columns))
        else:
            drafts += _trained(name, training, bool(columns), optimizer)
    return drafts


def finish(
    blocks: Sequence[Floats],
    columns: Sequence[str],
    bounds: Sequence[float],
    drafts: Sequence[Sketcher],
    *,
    keep_all: bool = False,
) -> Fitted:
    """Choose each codec's size and step for these bounds, and learn to code what it leaves."""
    names, limits, alike = tuple(columns), np.array(bounds, np.float64), not columns
    settings = Settings(tuple(limits.tolist()), rows=max(map(len, blocks)))
    Codec(replace(settings, model=Model(names, PLAIN)))  # refuses bad bounds before any work
    if any(block.shape[1] != len(limits) for block in blocks):
        raise InputError(f"there are {len(limits)} bounds, so blocks need that many columns")
    training, trial = (sample(part, _TRIAL_VALUES) for part in _split(blocks))
    base = Model(names, fit_predictor(_turned(training), limits, alike=alike))

    def sizes(name: Name, *learned: Learned) -> Floats:
        codec = Codec(replace(settings, model=replace(base, learned=learned)), only=name)
        return np.array([len(codec.encode(block)) for block in trial], float)

    found: dict[Name, Floats] = {"plain": sizes("plain"), "predictor": sizes("predictor")}
    least, best = np.minimum(*found.values()), dict[Name, Sketcher]()
    for each in (stepped for one in drafts for stepped in _steps(one, training, limits)):
        tried = sizes(each.name, _learned(each, training, limits, alike))
        if each.name not in found or tried.sum() < found[each.name].sum():
            found[each.name], best[each.name] = tried, each
    kept = []
    for name in sorted(best, key=lambda name: found[name].sum()):
        if keep_all or np.minimum(least, found[name]).sum() < _WORTH * least.sum():
            kept.append(_learned(best[name], blocks, limits, alike))
            least = np.minimum(least, found[name])
    model = Model(names, fit_predictor(_turned(blocks), limits, alike=alike), tuple(kept))
    count = sum(block.size for block in trial)
    return Fitted(model, {name: 8 * float(size.sum()) / count for name, size in found.items()})


def _split(blocks: Sequence[Floats]) -> tuple[Sequence[Floats], Sequence[Floats]]:
    """Every fourth block is for trials, if there are that many."""
    return [b for i, b in enumerate(blocks) if i % 4 != 3], blocks[3::4] or blocks


def _turned(blocks: Sequence[Floats]) -> list[Floats]:
    return [np.ascontiguousarray(block.T) for block in blocks]


def _learned(sketcher: Sketcher, blocks: Sequence[Floats], bounds: Floats, alike: bool) -> Learned:
    turned = _turned(blocks)
    codes = [sketcher.codes(block) for block in turned]
    sketches = [sketcher.sketch(c, *block.shape) for c, block in zip(codes, turned, strict=True)]
    return Learned(
        sketcher,
        fit_predictor(codes, np.zeros(len(codes[0])), alike=alike),
        fit_predictor(turned, bounds, sketches, alike=alike),
    )


def _steps(sketcher: Sketcher, blocks: Sequence[Floats], bounds: Floats) -> Iterator[Sketcher]:
    """Rounding a latent should move the sketch by about as much as the bound allows."""
    if sketcher.name == "vq":
        yield sketcher
        return
    allowed = bounds[list(sketcher.columns) or slice(None)] / sketcher.spread.array().ravel()
    allowed = np.median(allowed[allowed > 0]) if allowed.any() else 0.01
    decoder = tuple(layer.floats() for layer in sketcher.decoder)
    latents = sketcher.latents(sketcher.tiles(blocks[0].T))
    nudge = 0.01 * np.random.default_rng(0).normal(size=latents.shape)
    moved = autoencoders.forward(decoder, latents + nudge) - autoencoders.forward(decoder, latents)
    gain = np.linalg.norm(moved) / np.linalg.norm(nudge) + 1e-9
    for coarseness in (1, 5):
        yield replace(sketcher, step=float(max(coarseness * allowed / gain, 1e-5)))


def _trained(
    name: sketch.Name, blocks: Sequence[Floats], table: bool, optimizer: vq.Optimizer | None
) -> Iterator[Sketcher]:
    rows = np.ma.masked_invalid(np.concatenate(blocks)).clip(-1e30, 1e30)
    rows = rows if table else rows.reshape(-1, 1)
    mean, spread = rows.mean(0).filled(0)[:, None], rows.std(0).filled(0)[:, None]
    count = rows.shape[1]
    height = min(count, 256) if table else 4
    span = max(2, 1 << ((16 if name == "vq" else 64) // height).bit_length() >> 1) if table else 4
    size = height * span
    idle = DenseLayer.rounded(np.zeros((1, size)), np.zeros(size))
    blank = Sketcher(
        "vq",
        tuple(range(count)) if table else (),
        height,
        span,
        StoredArray.of(mean, "<f4"),
        StoredArray.of(np.where(spread > 1e-30, spread, 1), "<f4"),
        (),
        1.0,
        (idle,),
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
        encoder, decoder = sketch.rounded(model.encoder), sketch.rounded(model.decoder)
        yield replace(blank, name=name, encoder=encoder, decoder=decoder)


def _temporal(release: "Release | None", columns: Sequence[str]) -> Sketcher:
    """The release's encoder as it runs on the device, and its decoder in whole numbers."""
    if release is None:
        raise InputError("the temporal codec is a release's autoencoder", "Release a model first.")
    from hushfleet.ml.export import network_from

    data, scaling = release.job_config.data, release.scaling
    decoder = network_from(release.job_config, release.weights).decoder
    return Sketcher(
        "temporal",
        tuple(map(columns.index, find_columns(data.channels, columns))),
        len(data.channels),
        data.window,
        StoredArray.of(np.array(scaling.mean)[:, None], "<f4"),
        StoredArray.of(np.array(scaling.deviation)[:, None], "<f4"),
        release.device_stage,
        1.0,
        sketch.rounded(autoencoders.layers_of(decoder, release.job_config.model.latent)),
    )
