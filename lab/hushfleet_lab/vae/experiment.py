"""Ratio and quality of each codec, and then how long a network lives with it."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from hushfleet.codecs import autoencoders, learning
from hushfleet.codecs.autoencoders import Autoencoder
from hushfleet.codecs.blocks import Codec, Settings
from hushfleet.support import pages
from hushfleet.support.arrays import Floats
from hushfleet_lab import frames, report
from hushfleet_lab.findings import Cell, Findings, PaperComparison, Row, Section, Setup
from hushfleet_lab.frames import Frames
from hushfleet_lab.vae import baselines, leach
from hushfleet_lab.vae.baselines import VALUE_BYTES, Coded

HIDDEN, LATENT = (128, 64), 8
OURS, NONE = "Hushfleet's codec", "no compression"
# Ratio, quality and lifetime in seconds: tables 3 and 4, and section 4.2.
PAPER: dict[str, tuple[float, float, float | str]] = {
    "VAE": (1.5572, 0.9902, 1491),
    "AE": (1.4111, 0.9109, 1267),
    "CS": (1.2956, 0.7552, "under 1,200"),
    "LTC": (1.3613, 0.4984, 678),
}

READINGS = (
    "54 readings to 8 latents is a ratio of 6.75, and the paper reports 1.56. We run both: its "
    "latent of 8, and the wider one that gives its ratio. Ratios are against 32-bit floats, and "
    "leave out the model.",
    "It does not say how it splits its data, which it also augments. Frames 30 s apart are nearly "
    "equal, so a random split tests on what was trained on. We test on the last fifth, and give a "
    "random split beside it.",
    "The VAE is the product's, with the paper's layers. It has a Gaussian likelihood and Adam, for "
    "the paper's cross-entropy and plain descent. The AE is the same without sampling or KL term.",
    "The paper gives no settings for compressed sensing (CS) or lightweight temporal compression "
    "(LTC), so we sweep them. LTC keeps any error bound that it is given: a quality of 0.5 is a "
    "choice of bound.",
    "It gives no radio model, sink or round time. We use LEACH's first-order radio, 5% heads, a "
    'sink in the middle and a round a second. "ODV" is taken for on-demand routing among heads. '
    "Heads pass on every packet, and computing costs nothing. Lifetime ends with the last node.",
    "It explains its lifetimes by resending after poor reconstruction, with no rule for it. A sink "
    "cannot see its own error, so we resend nothing, and compare codecs at the same quality.",
    "As in the paper, the ratio shrinks every node's packets. That flatters all codecs but CS "
    "and LTC, since they read all sensors at once, and no node has those readings. CS, LTC and "
    "Hushfleet's codec also wait for blocks of up to 256 frames.",
)


@dataclass(frozen=True)
class CodecResult:
    codec: str
    setting: str
    ratio: float
    quality: float
    largest_error: float

    @staticmethod
    def of(codec: str, setting: str, readings: Floats, coded: Coded) -> "CodecResult":
        again, size = coded
        ratio = VALUE_BYTES * readings.size / size
        error = float(abs(again - readings).max())
        return CodecResult(
            codec=codec,
            setting=setting,
            ratio=ratio,
            quality=frames.quality(readings, again),
            largest_error=error,
        )


def run(setup: Setup) -> Findings:
    source, readings = frames.find(setup) or (None, rooms())
    data = frames.split(readings)
    steps = setup.size(3600, 300)
    shuffled = frames.split(np.random.default_rng(0).permutation(readings))
    wide = round(readings.shape[1] / PAPER["VAE"][0])

    def learned(codec: str, data: Frames, latent: int, note: str = "") -> CodecResult:
        setup.progress(f"Training the {codec}, latent {latent}{note}")
        model = _fit(codec, data.training, latent, steps)
        latents = model.encode(data.test).astype(np.float32)
        coded = model.decode(latents), latents.nbytes
        return CodecResult.of(codec, f"latent {latent}{note}", data.test, coded)

    narrow = [learned(codec, data, LATENT) for codec in ("VAE", "AE", "linear AE")]
    broad = [learned(codec, data, wide) for codec in ("VAE", "AE", "linear AE")]
    leaky = learned("VAE", shuffled, LATENT, ", random split")
    setup.progress("Running the other codecs")
    swept = _sweep(data, setup)
    target = narrow[0].quality
    matched = [_matching(points, target) for points in swept.values()]
    setup.progress("Simulating the network")
    ratios = {NONE: 1.0} | {point.codec: point.ratio for point in (*narrow[:2], *matched)}
    seeds = setup.size(5, 1)
    lives = _lives("Lifetime, at the VAE's quality", ratios, seeds)
    as_printed = _lives(
        "Lifetime, at the paper's ratios", {n: f[0] for n, f in PAPER.items()}, seeds
    )
    return Findings(
        title="A variational autoencoder for a sensor network's lifetime",
        data=str(source or "generated temperatures of 54 sensors over two days"),
        comparisons=[
            *(
                PaperComparison(
                    f"VAE's quality at ratio {p.ratio:.2f}, {p.setting}", 0.9902, p.quality
                )
                for p in (broad[0], narrow[0], leaky)
            ),
            *(
                PaperComparison(
                    f"Lifetime in s, {row['codec']}, ratio {row['ratio']:.2f}{whose}",
                    row["paper"],
                    row["last death, s"],
                )
                for whose, section in ((" as in the paper", as_printed), ("", lives))
                for row in section.rows
            ),
        ],
        sections=[
            _codecs([*narrow, *broad, *(p for each in swept.values() for p in each)]),
            lives,
            as_printed,
        ],
        readings=READINGS,
    )


def rooms() -> Floats:
    """[frame, sensor]: a daily swing, slow drifts that neighbours share, and noise."""
    rng = np.random.default_rng(0)
    day = 2 * np.pi * np.arange(2880)[:, None] / 1440
    places = rng.uniform(0, 40, (leach.NODES, 2))
    swing = rng.uniform(1, 4, leach.NODES) * np.sin(day + places[:, 0] / 40)
    drift = rng.normal(0, 0.01, swing.shape).cumsum(0) @ np.exp(-cdist(places, places) / 8)
    return np.asarray(21 + swing + drift + rng.normal(0, 0.03, swing.shape))


def _fit(codec: str, rows: Floats, latent: int, steps: int) -> Autoencoder:
    if codec == "linear AE":
        return autoencoders.fit_linear(rows, latent)
    noise = 0.1 if codec == "VAE" else 0
    return autoencoders.fit_variational(rows, latent, hidden=HIDDEN, noise=noise, steps=steps)


def _ours(data: Frames, bound: float) -> Coded:
    names = [str(index) for index in range(data.test.shape[1])]
    bounds = (bound,) * len(names)
    model = learning.fit(learning.cut(data.training), names, bounds, codecs=()).model
    codec = Codec(Settings(bounds, model))
    sent = [codec.encode(block) for block in learning.cut(data.test)]
    return np.concatenate([codec.decode(block).values for block in sent]), sum(map(len, sent))


def _sweep(data: Frames, setup: Setup) -> dict[str, list[CodecResult]]:
    test = data.test
    spread = data.training.std()
    shares = setup.size((0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.5), (0.05, 0.3))
    bounds = [float(f"{share * spread:.2g}") for share in shares]
    ratios = setup.size((PAPER["CS"][0], 3, 6, 12, 18, 25, 40), (6, 25))
    return {
        "CS": [
            CodecResult.of("CS", f"1 in {r:.2g}", test, baselines.sense(test, r)) for r in ratios
        ],
        "LTC": [
            CodecResult.of("LTC", f"bound {b:g}", test, baselines.ltc(test, b)) for b in bounds
        ],
        OURS: [CodecResult.of(OURS, f"bound {b:g}", test, _ours(data, b)) for b in bounds],
    }


def _matching(points: list[CodecResult], quality: float) -> CodecResult:
    """The highest ratio that keeps this quality or, if none does, the best quality."""
    return max(points, key=lambda point: (min(point.quality, quality), point.ratio))


@pages.style()
def _codecs(points: list[CodecResult]) -> Section:
    figure, [axes] = pages.figure(1, height=3.6)
    for codec in dict.fromkeys(point.codec for point in points):
        curve = [(p.ratio, max(1 - p.quality, 1e-7)) for p in points if p.codec == codec]
        axes.loglog(*np.transpose(curve), "o-", markersize=4, label=codec)
    for name, (ratio, quality, _) in PAPER.items():
        axes.plot(ratio, 1 - quality, "kx")
        axes.text(1.04 * ratio, 1.15 * (1 - quality), f"paper's {name}", fontsize=8)
    axes.set(xlabel="ratio", ylabel="1 - quality")
    report.label_plainly(axes.xaxis, axes.yaxis)
    return Section(
        "Ratio and quality",
        "On the last fifth of the frames. Quality is 1 - MSE / variance, so lower right is better. "
        "Only LTC and Hushfleet's codec bound the largest error.",
        [{name.replace("_", " "): value for name, value in vars(p).items()} for p in points],
        report.with_legend(figure),
    )


@pages.style()
def _lives(title: str, ratios: dict[str, float], seeds: int) -> Section:
    figure, (alive, energy) = pages.figure(2, height=3, side_by_side=True)
    rows: list[Row] = []
    for codec, ratio in ratios.items():
        lives = [leach.simulate(ratio, seed) for seed in range(seeds)]
        alive.plot(lives[0].alive, label=codec)
        energy.plot(lives[0].energy_j)
        ends = {
            "first death, s": leach.NODES - 1,
            "half dead, s": leach.NODES // 2,
            "last death, s": 0,
        }
        packets = np.mean([leach.NODES + life.alive.sum() for life in lives])
        row: dict[str, Cell] = {"codec": codec, "ratio": ratio}
        rows.append(
            row
            | {n: round(np.mean([x.rounds_until(left) for x in lives])) for n, left in ends.items()}
            | {
                "paper": PAPER[codec][2] if codec in PAPER else None,
                "µJ a raw byte": float(
                    8e6 * leach.NODES * leach.BATTERY_J / packets / leach.DATA_BITS
                ),
                "ms on air": 1e3 * leach.DATA_BITS / ratio / leach.BITS_PER_S,
            }
        )
    alive.set(xlabel="seconds", ylabel="live nodes")
    energy.set(xlabel="seconds", ylabel="energy left, J")
    return Section(
        title,
        f"{leach.NODES} nodes with {leach.BATTERY_J} J each, in a square of {leach.SIDE_M} m, each "
        f"sending {leach.DATA_BITS:,} bits a second before compression. Control packets do not "
        f"shrink. The table has means over random layouts ({seeds}), and the plots show the first.",
        rows,
        report.with_legend(figure),
    )
