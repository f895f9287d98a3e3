"""Compress frames by a linear autoencoder, with the matrix cipher between its two halves."""

import contextlib

import numpy as np
import torch
from scipy.special import jv
from sklearn.metrics import mean_squared_error
from torch import nn

from hushfleet.codecs.autoencoders import Autoencoder, fit_linear, layers_of
from hushfleet.support import pages
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import IntegrityError
from hushfleet_lab import frames, report
from hushfleet_lab.findings import Findings, PaperComparison, Row, Section, Setup
from hushfleet_lab.frames import Frames
from hushfleet_lab.unsafe import unimodular

SENSORS = 60
FRAMES = 1000
K = 2
RATIOS = (2, 3, 4, 5, 6, 10)
DESCENT, SOLVED = "paper's training", "solved exactly"
_BATCH = 300
_RATE = 0.001

READINGS = (
    "The paper gives no formula for its data, and an MSE means little without one. Each of our "
    "frames is a Bessel function plus two sinusoids, of at most three periods along the line, "
    "with no noise. Their size, about 3, follows from the paper's errors of 0.09 being 2 to 5%. "
    "The error at high ratios depends mostly on that choice of periods.",
    "All its layers are linear, so the best that it can learn is the leading principal "
    "components, which the product computes directly. We give that beside the paper's gradient "
    "descent. Whatever lies between them is unfinished training.",
    "It gives both 800 and 1,000 epochs, and we use the 800 of its experiments. Readings from a "
    "file are first centred and brought to the size of the generated ones, and epochs are of 800 "
    "frames. The last fifth of the frames is the test set.",
    "R has length k, as equation 15 needs, not m. L is m + 2k, not the m + 3k of example 1. P and "
    "Q are compared to ten digits, since latents are not whole numbers.",
    "The cipher is called asymmetric, but either key is the other's inverse.",
)


def run(setup: Setup) -> Findings:
    given = frames.find(setup)
    generated = frames.split(waves())
    epochs = setup.size(800, 150)
    setup.progress("Training on Bessel functions and sinusoids")
    by_ratio = _by_ratio("Bessel functions and sinusoids", generated, epochs)
    sections = [by_ratio, _reconstruction(generated), _cipher(generated)]
    if given:
        setup.progress(f"Training on {given[0]}")
        sections.insert(1, _by_ratio(given[0].name, frames.split(given[1]), epochs))
    errors = dict(zip(RATIOS, by_ratio.rows, strict=True))
    papers = {2: "0.0074 to 0.0088", 5: "below 0.5", 10: "below 0.5"}
    return Findings(
        title="An autoencoder with a matrix cipher in its latent space",
        data="generated Bessel functions and sinusoids" + (f", and {given[0]}" if given else ""),
        comparisons=[
            PaperComparison(
                f"MSE at 60 to {SENSORS // ratio}, {way}", paper, errors[ratio][f"MSE, {way}"]
            )
            for ratio, paper in papers.items()
            for way in (DESCENT, SOLVED)
        ],
        sections=sections,
        readings=READINGS,
    )


def waves() -> Floats:
    """Generate [frame, sensor], where each frame is a Bessel function plus two sinusoids."""
    rng = np.random.default_rng(0)
    along = np.linspace(0, 2 * np.pi, SENSORS)
    size, periods, phase = (
        rng.uniform(low, high, (3, FRAMES, 1)) for low, high in ((1, 5), (0.5, 3), (0, 2 * np.pi))
    )
    angles = periods * along + phase
    bessel = jv(rng.integers(4, size=(FRAMES, 1)), angles[0])
    return np.asarray(size[0] * bessel + (size[1:] * np.sin(angles[1:])).sum(0))


def descend(rows: Floats, latent: int, epochs: int) -> Autoencoder:
    """The paper's layers (table 2) and training (experiment 1), from Keras's default start."""
    torch.manual_seed(0)
    n = rows.shape[1]
    mean = rows.mean(0)
    scale = float((rows - mean).std()) / 3
    dense = [nn.Linear(*shape) for shape in ((n, n), (n, latent), (latent, n), (n, n))]
    for layer in dense:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    network = nn.Sequential(*dense[:2], nn.BatchNorm1d(latent, 1e-3, 0.01), *dense[2:])
    data = torch.tensor((rows - mean) / scale, dtype=torch.float32)
    optimizer = torch.optim.SGD(network.parameters(), _RATE)
    for _ in range(epochs):
        for batch in data[torch.randperm(len(data))[:800]].tensor_split(-(-800 // _BATCH)):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(batch), batch).backward()
            optimizer.step()
    layers = [*network.eval()]
    [(w, b)] = layers_of(nn.Sequential(*layers[:3]), n)
    [(v, c)] = layers_of(nn.Sequential(*layers[3:]), latent)
    return Autoencoder(((w / scale, b - mean @ w / scale),), ((v * scale, c * scale + mean),))


def through_cipher(model: Autoencoder, readings: Floats) -> Floats:
    """Return the readings after encoding, encrypting under a new key, decrypting and decoding."""
    latents = model.encode(readings)
    key = unimodular.MatrixKey.generate(latents.shape[1], K)
    return model.decode(key.decrypt(key.encrypt(latents)))


@pages.style()
def _by_ratio(name: str, data: Frames, epochs: int) -> Section:
    n = data.test.shape[1]
    rows = list[Row]()
    for latent in (round(n / ratio) for ratio in RATIOS):
        models = {
            DESCENT: descend(data.training, latent, epochs),
            SOLVED: fit_linear(data.training, latent),
        }
        again = {way: through_cipher(model, data.test) for way, model in models.items()}
        rows.append(
            {"latent": latent, "ratio": n / latent, "with the cipher": n / (latent + 2 * K)}
            | {f"MSE, {way}": mean_squared_error(data.test, y) for way, y in again.items()}
            | {f"CoD, {way}": frames.quality(data.test, y) for way, y in again.items()}
        )
    figure, [axes] = pages.figure(1, height=2.8)
    for way in (DESCENT, SOLVED):
        axes.plot(
            *np.array([(row["ratio"], row[f"MSE, {way}"]) for row in rows]).T, "o-", label=way
        )
    axes.axhline(0.5, color="grey", linestyle=":", label="the paper's limit at ratios 5 to 10")
    axes.set(xlabel="ratio", ylabel="MSE")
    return Section(
        f"Error by ratio: {name}",
        f"Frames of {n} sensors, encoded, encrypted, checked, decrypted and decoded. Their "
        f"variance is {data.test.var():.3g}, and CoD is the share of it that comes back.",
        rows,
        report.with_legend(figure),
    )


@pages.style()
def _reconstruction(data: Frames) -> Section:
    figure, panels = pages.figure(2, height=2.6, side_by_side=True)
    again = through_cipher(fit_linear(data.training, SENSORS // RATIOS[-1]), data.test[:2])
    for axes, frame, drawn in zip(panels, data.test, again, strict=False):
        axes.plot(frame, label="readings")
        axes.plot(drawn, "--", label="reconstruction")
        axes.set_xlabel("sensor")
    text = f"The first two test frames at ratio {RATIOS[-1]}, {SOLVED}."
    return Section("Two frames", text, plot=report.with_legend(figure))


def _cipher(data: Frames) -> Section:
    m = SENSORS // 2
    model = fit_linear(data.training, m)
    key = unimodular.MatrixKey.generate(m, K)
    latents = model.encode(data.test)
    known = model.encode(data.training[: m + K])
    sent = key.encrypt(latents)

    def accepted(ciphertext: Floats) -> bool:
        with contextlib.suppress(IntegrityError):
            key.decrypt(ciphertext[None])
            return True
        return False

    def share(ciphertexts: Floats) -> float:
        return 100 * float(np.mean([*map(accepted, ciphertexts)]))

    stolen = sent @ unimodular.decrypter_from(known, key.encrypt(known))
    results = {
        "Largest error that the cipher adds to a latent": abs(key.decrypt(sent) - latents).max(),
        "Untouched ciphertexts that pass P = Q, %": share(sent),
        "Ciphertexts with one number changed that pass, %": share(sent[0] + np.eye(m + 2 * K)),
        "Sums of two ciphertexts that pass, %": share(sent[1:] + sent[:-1]),
        f"CoD of frames read without the key, after {m + K} known pairs": frames.quality(
            data.test, model.decode(stolen)
        ),
    }
    return Section(
        "The cipher, and why the service does not use it",
        f"With m = {m} and k = {K}, under a fresh key. P = Q catches accidents. But the cipher is "
        "linear, so any sum of ciphertexts is valid, and least squares on a few known frames opens "
        "the rest.",
        [{"check": check, "result": float(result)} for check, result in results.items()],
    )
