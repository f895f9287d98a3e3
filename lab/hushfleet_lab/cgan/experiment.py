"""Tune and train the GANs on both kinds of data, and send their output through the ciphers."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist
from sklearn import metrics

from hushfleet.support import pages
from hushfleet.support.arrays import Floats
from hushfleet_lab import report
from hushfleet_lab.cgan import diversity, gan, samples
from hushfleet_lab.cgan.gan import Gan, GanSettings
from hushfleet_lab.cgan.samples import Samples, Split
from hushfleet_lab.findings import Findings, PaperComparison, Row, Section, Setup, timed
from hushfleet_lab.unsafe import ame, euler
from hushfleet_optim import Real, Space, minimize

SINGLE, DUAL, UNGUIDED = "single GAN", "dual GAN", "dual GAN, no feedback"
_RATES = {
    "generator_rate": Real(5e-4, 6e-3, log=True),
    "discriminator_rate": Real(2e-3, 2e-2, log=True),
}
_WEIGHTS = {"matching": Real(0.01, 3, log=True), "feedback": Real(0.1, 30, log=True)}
_JUDGED = 2000  # samples, at most

READINGS = (
    "The paper names no data set and no scale, so its errors cannot be matched. Ours pair each "
    "test window with a fake of the same condition, with readings scaled to [0, 1].",
    "Its MAE of 0.48 is above its RMSE of 0.45, which no errors allow. Nor can a recall of 71.25% "
    "give an F-score of 87.12%: the most is 83.2%. We use the usual definitions, since its "
    "equations 13 and 15 misplace n and 100.",
    "Generators with equal weights would be one generator. Ours share all but their first layer, "
    "and the discriminators all but their last. The sigmoid of table 1 is the discriminators' "
    "output.",
    "D1 is a trained network in section 3.7 and a Jaro-Winkler test in section 3.5, and we run "
    "both. The test spells a sample with a letter for each value. It has no gradient, so it sets "
    "the weight of a loss that pushes fakes apart. Equal strings score 1, not 0 as in table 2.",
    "The paper's 20 whales and 20 iterations would be 400 trainings. We use fewer and shorter "
    "ones, and give the single GAN as many.",
    "The matrix cipher takes the middle row of a word's cyclic matrix, less the word's length. "
    "That gives the paper's example, but for one sign: it prints -3 for 8 - 5.",
    'The secret n of the "FHE" is said to be the word\'s length, but 26 letters cannot come back '
    "modulo 5, and m is never defined. We take n = pq and m = p + q for random primes, which makes "
    "equation 7 a multiple of Euler's totient.",
)


@dataclass(frozen=True)
class Trained:
    settings: GanSettings
    gans: list[Gan]  # one for each seed
    losses: Floats  # of the first


def run(setup: Setup) -> Findings:
    source = setup.data or setup.shipped
    source = source / "shoulder" if (source / "shoulder").is_dir() else source
    sensors = samples.windows(source)
    mixture = samples.mixture()
    on_mixture = _train_variants(
        "mixture", mixture, setup, lambda x, _: -math.prod(samples.coverage(x))
    )
    on_sensors = _train_variants("windows", sensors, setup, energy_distance)
    modes = _modes(on_mixture, mixture.test)
    windows = _windows(on_sensors, sensors)
    setup.progress("Running the ciphers")
    covered, errors = ({row["source"]: row for row in s.rows} for s in (modes, windows))
    figures = {"RMSE": 0.45, "MAE": 0.48, "PRD": 51.1, "recall %": 71.25, "F-score %": 87.12}
    return Findings(
        title="A GAN with two generators and two discriminators",
        data="a generated mixture, and windows of "
        + (str(source) if setup.data else "the shipped shoulder recordings (Burns et al. 2018)"),
        comparisons=[
            *(
                PaperComparison(f"{name}, windows", f, errors[DUAL][name])
                for name, f in figures.items()
            ),
            *(
                PaperComparison(
                    f"Modes covered of {len(samples.MODES)}, {name}", None, row["modes"]
                )
                for name, row in covered.items()
            ),
        ],
        sections=[
            modes,
            windows,
            _settings({"mixture": on_mixture, "windows": on_sensors}),
            *_ciphers(on_sensors[DUAL].gans[0], sensors.test, setup),
        ],
        readings=READINGS,
    )


def energy_distance(some: Floats, others: Floats) -> float:
    """Return the energy distance between two samples.

    It is zero only between equal distributions, so unlike RMSE it punishes collapse.
    """
    within = cdist(some, some).mean() + cdist(others, others).mean()
    return float(2 * cdist(some, others).mean() - within)


def _train_variants(
    name: str, data: Split, setup: Setup, objective: Callable[[Floats, Floats], float]
) -> dict[str, Trained]:
    """Tune and train each kind of GAN on one data set.

    The whale algorithm minimises `objective`, which takes fakes and validation samples.
    """
    trials, trial_steps = setup.size((12, 1000), (4, 50))
    steps, seeds = setup.size((4000, 3), (1000, 1))
    validation = _some(data.validation, _JUDGED // 2)

    def tuned(pairs: int, space: Space) -> GanSettings:
        def cost(point: dict[str, float]) -> float:
            model, _ = gan.train(data.training, GanSettings(pairs, **point), trial_steps, seed=100)
            return objective(model.sample(validation.conditions), validation.values)

        found = minimize(cost, space, budget=trials, algorithm="whale", population=4)
        return GanSettings(pairs, **found.best)

    def trained(settings: GanSettings) -> Trained:
        runs = [gan.train(data.training, settings, steps, seed) for seed in range(seeds)]
        return Trained(settings, [model for model, _ in runs], runs[0][1])

    setup.progress(f"Tuning on the {name}")
    chosen = {SINGLE: tuned(1, Space(**_RATES)), DUAL: tuned(2, Space(**_RATES, **_WEIGHTS))}
    if not setup.quick:
        chosen[UNGUIDED] = replace(chosen[DUAL], feedback=0)
    setup.progress(f"Training on the {name}")
    return {variant: trained(settings) for variant, settings in chosen.items()}


@pages.style()
def _modes(variants: dict[str, Trained], test: Samples) -> Section:
    figure, panels = pages.figure(len(variants), height=3.1, side_by_side=True)
    rows: list[Row] = []
    for axes, (name, variant) in zip(panels, variants.items(), strict=True):
        fakes = [model.sample(test.conditions) for model in variant.gans]
        modes, shares = np.array([*map(samples.coverage, fakes)]).T
        rows.append(
            {
                "source": name,
                "modes": float(modes.mean()),
                "by seed": ", ".join(f"{count:.0f}" for count in modes),
                "on a mode %": 100 * float(shares.mean()),
                "energy distance": float(np.mean([energy_distance(f, test.values) for f in fakes])),
            }
        )
        axes.scatter(fakes[0][:, 0], fakes[0][:, 1], s=2, alpha=0.4, rasterized=True)
        axes.scatter(*samples.MODES.T, marker="+", color="black", linewidths=0.8)
        axes.set(title=name, aspect="equal", xlim=(-2.6, 2.6), ylim=(-2.6, 2.6))
    return Section(
        "A mixture with known modes",
        "Two rings of eight Gaussians, with the ring as the condition. A mode is covered if a "
        "quarter of its due falls within three standard deviations. The plots show the first seed.",
        rows,
        pages.svg(figure),
    )


@pages.style()
def _windows(variants: dict[str, Trained], data: Split) -> Section:
    test = _some(data.test, _JUDGED)
    training = data.training
    rng = np.random.default_rng(0)
    low = training.values.min(0)
    span = np.ptp(training.values, axis=0).clip(1e-6)
    order = test.conditions.argsort()

    def errors(fakes: Floats, judge: Gan | None = None) -> dict[str, float | None]:
        real, made = (((x - low) / span).ravel() for x in (test.values, fakes))
        rmse = float(metrics.root_mean_squared_error(real, made))
        recall = f_score = None
        if judge:
            caught = np.concatenate(
                [judge.fake_probability(x, test.conditions) for x in (test.values, fakes)]
            )
            truth = np.arange(len(caught)) >= len(fakes)
            recall = 100 * metrics.recall_score(truth, caught > 0.5)
            f_score = 100 * metrics.f1_score(truth, caught > 0.5)
        return {
            "RMSE": rmse,
            "MAE": metrics.mean_absolute_error(real, made),
            "PRD": 100 * rmse / max(float(np.sqrt(np.mean(real**2))), 1e-9),
            "recall %": recall,
            "F-score %": f_score,
            "Jaro-Winkler": diversity.similarity(fakes[order[1:]], fakes[order[:-1]]),
            "energy distance": energy_distance(fakes, test.values),
        }

    figure, (means, deviations) = pages.figure(2, height=3.2, side_by_side=True)
    rows: list[Row] = []
    for name, variant in variants.items():
        fakes = [model.sample(test.conditions) for model in variant.gans]
        runs = [*map(errors, fakes, variant.gans)]
        mean = {key: float(np.mean([run[key] or 0 for run in runs])) for key in runs[0]}
        rows.append({"source": name, **mean})
        both = np.stack([test.values, fakes[0]])
        groups = [both[:, test.conditions == kind] for kind in np.unique(test.conditions)]
        for axes, of in ((means, np.mean), (deviations, np.std)):
            real, made = np.hstack([of(group, axis=1) for group in groups])
            axes.scatter(real, made, s=4, alpha=0.6, label=name)
    for axes, what, centre in ((means, "mean", 0), (deviations, "standard deviation", 1)):
        axes.axline((centre, centre), slope=1, color="grey", linewidth=0.8)
        axes.set(xlabel=f"real {what}, by value and condition", ylabel="generated")
    kinds = range(training.conditions.max() + 1)
    averages = np.array([training.values[training.conditions == kind].mean(0) for kind in kinds])
    rows.append({"source": "real windows", **errors(training.matching(test.conditions, rng))})
    rows.append({"source": "total collapse", **errors(averages[test.conditions])})
    return Section(
        "Sensor windows",
        f"Windows of {samples.WINDOW} rows, judged against the last fifth of the data. Two rows "
        "are yardsticks: real training windows, and each condition's mean window. RMSE, MAE and "
        "PRD reward that collapse, where Jaro-Winkler and the energy distance expose it. Recall "
        "and F-score are the discriminators', at catching fakes: higher means worse fakes.",
        rows,
        report.with_legend(figure),
    )


@pages.style()
def _settings(variants_by_data: dict[str, dict[str, Trained]]) -> Section:
    figure, panels = pages.figure(len(variants_by_data), height=2.6, side_by_side=True)
    for axes, (name, variants) in zip(panels, variants_by_data.items(), strict=True):
        losses = variants[DUAL].losses
        smooth = losses.reshape(50, -1, 2).mean(1)
        axes.plot(np.linspace(0, len(losses), 50), smooth, label=["generators", "discriminators"])
        axes.set(title=f"{DUAL}, {name}", xlabel="step", ylabel="loss")
    return Section(
        "What the whales chose",
        "On the mixture they sought the most modes times the share of samples on a mode, and on "
        "the windows the least energy distance to validation data.",
        [
            {"data": name, "model": model}
            | {
                key.replace("_", " "): value
                for key, value in asdict(variants[model].settings).items()
            }
            for name, variants in variants_by_data.items()
            for model in (SINGLE, DUAL)
        ],
        report.with_legend(figure),
    )


def _ciphers(model: Gan, test: Samples, setup: Setup) -> list[Section]:
    public, secret = euler.generate()
    once = ame.encrypt("HELLO WORLD")
    twice = euler.encrypt(once, public)
    steps = {
        "The matrix cipher": str(once),
        'The "FHE", first number': f"{str(twice[0][0])[:40]}...",
        "Both undone": ame.decrypt(euler.decrypt(twice, secret)),
        "Both undone with the public key alone": ame.decrypt(
            euler.decrypt(twice, euler.secret_from(public))
        ),
    }
    fakes = model.sample(test.conditions)
    words = diversity.spell(np.stack([test.values, fakes], 1).reshape(2 * len(fakes), -1))

    def send(kilobytes: int, papers: float) -> Row:
        text = " ".join(np.resize(words, 1000 * kilobytes // (len(words[0]) + 1)))
        sent, encrypting = timed(lambda: euler.encrypt(ame.encrypt(text), public))
        back, decrypting = timed(lambda: ame.decrypt(euler.decrypt(sent, secret)))
        return {
            "message, KB": kilobytes,
            "ciphertext, KB": sum(map(len, sent)) * public.modulus.bit_length() // 8000,
            "paper's encryption, s": papers,
            "encryption, s": encrypting,
            "decryption, s": decrypting,
            "came back whole": back == text,
        }

    sizes = setup.size({200: 0.0598, 300: 0.072, 450: 0.0953}, {200: 0.0598})
    return [
        Section(
            "HELLO WORLD",
            'The matrix cipher has no key. The "FHE" has one, but a single greatest common divisor '
            "takes it from the public key.",
            [{"step": step, "result": result} for step, result in steps.items()],
        ),
        Section(
            "Real and fake windows through both ciphers",
            "Spelt as words, and sent by turns.",
            [send(*size) for size in sizes.items()],
        ),
    ]


def _some(data: Samples, most: int) -> Samples:
    return data[np.random.default_rng(0).permutation(len(data.values))[:most]]
