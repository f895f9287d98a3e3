"""PSNR and time by bit rate, for three ways to make a codebook."""

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.cluster import KMeans
from sklearn.datasets import load_sample_image
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_squared_error

from hushfleet.codecs import vq
from hushfleet.support import pages
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import InputError
from hushfleet_lab import report
from hushfleet_lab.findings import Findings, PaperComparison, Row, Section, Setup, timed
from hushfleet_lab.unsafe import blowfish
from hushfleet_lab.vq import pipeline
from hushfleet_lab.vq.pipeline import SIDE

REFINED, PLAIN, KMEANS = "hummingbird LBG", "LBG", "k-means++"
HEADLINE = 8  # codewords, which is 0.1875 bits a pixel
MAX_PICTURES = 12
MAX_SIDE = 512

READINGS = (
    "The paper names neither its pictures nor its tiles. Tiles of 4 x 4 with 8 codewords give its "
    "0.1875 bits a pixel, so a bit rate counts the indices alone. Each picture has a codebook of "
    "its own. What is really sent, with the codebook, is given beside it.",
    "PSNR depends far more on the picture than on the method, so figures from other pictures "
    "neither confirm nor refute the paper's. The gap between methods can be compared.",
    "Its third step speaks of grey wolves; we use the hummingbirds of its equations 6 to 9. Their "
    "best codebook gets a last round of LBG, which is part of any gain.",
    "The Burrows-Wheeler transform compresses nothing by itself. We follow it with bzip2's usual "
    "stages, for the indices as well as the codebook. Blowfish runs in CBC mode.",
)


@dataclass(frozen=True)
class PictureResult:
    psnr: float
    seconds: float  # to make the codebook
    sent_bits: float  # a pixel
    coding_ms: float  # from the codebook to ciphertext and back
    picture: Floats


PictureResults = dict[
    tuple[str, int], list[PictureResult]
]  # by method and codebook size, for each picture


def run(setup: Setup) -> Findings:
    paths = setup.find("images/*.png", "*.png", "*.jp*g")
    if len(paths) > MAX_PICTURES:
        raise InputError(
            f"{setup.data} holds {len(paths)} pictures", f"Give at most {MAX_PICTURES}."
        )
    pictures = {path.stem: _read(path) for path in paths} or {
        name: _grey(Image.fromarray(load_sample_image(f"{name}.jpg")))
        for name in ("china", "flower")
    }
    birds = pipeline.hummingbirds(setup.size(30, 5))
    methods: dict[str, Callable[[Floats, int], Floats]] = {
        REFINED: functools.partial(vq.fit_codebook, optimizer=birds),
        PLAIN: vq.fit_codebook,
        KMEANS: _k_means,
    }
    trials: PictureResults = {}
    for size in setup.size((8, 16, 32, 64, 128, 256, 512), (8, 32)):
        setup.progress(f"Codebooks of {size}")
        for name, fit in methods.items():
            trials[name, size] = [_trial(picture, fit, size) for picture in pictures.values()]
    psnrs = [trial.psnr for trial in trials[REFINED, HEADLINE]]
    return Findings(
        title="Vector quantisation with hummingbird codebooks",
        data=", ".join(pictures)
        + (f", from {setup.data}" if paths else ", which ship with scikit-learn"),
        comparisons=[
            PaperComparison("PSNR at 0.1875 bits a pixel, least, dB", 25.89, min(psnrs)),
            PaperComparison("PSNR at 0.1875 bits a pixel, greatest, dB", 28.01, max(psnrs)),
            *(
                PaperComparison(
                    f"Mean gain over {rival} at all rates, dB", None, _gain(trials, rival)
                )
                for rival in (PLAIN, KMEANS)
            ),
        ],
        sections=[_by_rate(trials), _by_picture(pictures, trials)],
        readings=READINGS,
    )


def psnr(picture: Floats, again: Floats) -> float:
    """Return the peak signal-to-noise ratio, in decibels.

    The squared error counts as at least a twelfth of a grey level, below which rounding hides it.
    """
    return 10 * math.log10(255**2 / max(mean_squared_error(picture, again), 1 / 12))


def _read(path: Path) -> Floats:
    try:
        with Image.open(path) as picture:
            return _grey(ImageOps.exif_transpose(picture))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read {path} as a picture: {error}", "Give a PNG or JPEG."
        ) from None


def _grey(picture: Image.Image) -> Floats:
    """8-bit grey, shrunk to fit the paper's 512 x 512."""
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    grey = picture.convert("L")
    grey.thumbnail((MAX_SIDE, MAX_SIDE))
    return np.asarray(grey, np.float64)


def _k_means(tiles: Floats, size: int) -> Floats:
    # A picture may have fewer distinct tiles than codewords.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = KMeans(min(size, len(tiles)), n_init=1, random_state=0).fit(tiles)
    return np.asarray(found.cluster_centers_)


def _trial(picture: Floats, fit: Callable[[Floats, int], Floats], size: int) -> PictureResult:
    codebook, seconds = timed(lambda: fit(vq.tiles(picture, SIDE, SIDE), size))
    key = blowfish.generate()
    sent, sending = timed(lambda: pipeline.send(pipeline.quantise(picture, codebook), key))
    again, receiving = timed(lambda: pipeline.draw(pipeline.receive(sent, key)))
    bits = 8 * len(sent) / picture.size
    return PictureResult(
        psnr=psnr(picture, again),
        seconds=seconds,
        sent_bits=bits,
        coding_ms=1e3 * (sending + receiving),
        picture=again,
    )


def _mean(trials: list[PictureResult], field: str) -> float:
    return float(np.mean([getattr(trial, field) for trial in trials]))


def _gain(trials: PictureResults, rival: str) -> float:
    sizes = {size for _, size in trials}
    gains = [_mean(trials[REFINED, s], "psnr") - _mean(trials[rival, s], "psnr") for s in sizes]
    return float(np.mean(gains))


@pages.style()
def _by_rate(trials: PictureResults) -> Section:
    sizes = sorted({size for _, size in trials})
    methods = (REFINED, PLAIN, KMEANS)
    rates = np.log2(sizes) / SIDE**2
    figure, panels = pages.figure(2, height=3, side_by_side=True)
    for axes, field, label in zip(
        panels, ("psnr", "seconds"), ("PSNR, dB", "seconds"), strict=True
    ):
        for name, style in zip(methods, ("o-", "x--", "+:"), strict=True):
            axes.plot(rates, [_mean(trials[name, s], field) for s in sizes], style, label=name)
        axes.set(xlabel="bits a pixel", ylabel=label)
    panels[1].set_yscale("log")
    report.label_plainly(panels[1].yaxis)
    rows: list[Row] = [
        {"codewords": size, "bits a pixel": float(rate)}
        | {f"{name}, dB": _mean(trials[name, size], "psnr") for name in methods}
        | {f"{name}, s": _mean(trials[name, size], "seconds") for name in methods}
        | {"bits sent": _mean(trials[REFINED, size], "sent_bits")}
        for size, rate in zip(sizes, rates, strict=True)
    ]
    return Section(
        "PSNR and time by bit rate",
        "Means over the pictures, after Burrows-Wheeler coding and Blowfish and back. Seconds are "
        "the processor time to make a codebook. Bits sent are the ciphertext's, for each pixel.",
        rows,
        report.with_legend(figure),
    )


@pages.style()
def _by_picture(pictures: dict[str, Floats], trials: PictureResults) -> Section:
    figure, panels = pages.figure(2, height=4.4, side_by_side=True)
    first = next(iter(pictures.values()))
    shown = {"original": first, "0.1875 bits a pixel": trials[REFINED, HEADLINE][0].picture}
    for axes, (title, picture) in zip(panels, shown.items(), strict=True):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=255)
        axes.set_title(title)
        axes.set_axis_off()
    rows: list[Row] = [
        {"picture": name}
        | {f"{m}, dB": trials[m, HEADLINE][index].psnr for m in (REFINED, PLAIN, KMEANS)}
        | {"bits sent": trials[REFINED, HEADLINE][index].sent_bits}
        | {"there and back, ms": trials[REFINED, HEADLINE][index].coding_ms}
        for index, name in enumerate(pictures)
    ]
    return Section(
        "Each picture at 0.1875 bits a pixel", "With 8 codewords.", rows, pages.svg(figure)
    )
