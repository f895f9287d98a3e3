"""Diagnose from tables with every model, then compare the optimizers and the ciphers."""

from dataclasses import replace

import numpy as np

from hushfleet.support import pages
from hushfleet_lab import report
from hushfleet_lab.findings import Findings, PaperComparison, Row, Section, Setup
from hushfleet_lab.ohem import optimizers, schemes
from hushfleet_lab.ohem.patients import Patients
from hushfleet_lab.ohem.validation import (
    BATCH,
    CLOUD,
    DEVICE,
    CrossValidation,
    ValidationPlan,
    cross_validate,
)

TABLES = ("heart", "lung_cancer", "diabetes")
# Accuracy on each of those, from the paper's table 4.
_PAPER = {
    DEVICE: (94.66, 95.31, 95.77),
    CLOUD: (94.66, 95.31, 95.77),
    "RNN": (89.97, 89.75, 91.22),
    "LSTM": (84.50, 82.92, 86.88),
    "GRU": (91.66, 91.90, 93.33),
    "CNN": (90.88, 92.0, 90.77),
    "dense": (91.27, 91.02, 91.66),
}

READINGS = (
    "The paper gives no split. We use stratified cross-validation, and stop training by 15% of "
    "each fold's training rows. The paper's models all get the same recipe, with no tuning.",
    "Its heart table has 1,025 rows, of which 302 are distinct. With the duplicates in, most test "
    "rows were trained on, so that figure measures memory and not diagnosis.",
    "Its results do not fit its tables. The rates of table 7 are those of 268 + 500 patients for "
    '"heart", which is the whole diabetes table, and of 526 + 499 for "lung", which is the whole '
    "heart table. The third has about 900, and the lung table has 59. We pair figures with tables "
    "as its table 2 does.",
    "A row's measurements are the steps of a sequence, or a kernel of 2 would have nothing to "
    "span. The network is the product's, with group normalisation for the paper's batch and weight "
    "normalisation, and no dropout. Zeros in the diabetes table stay as they are.",
    "Section 5.3 both decrypts before the model runs and runs it on ciphertext. We run it on "
    "ciphertext. In the round trips, the client does all but the convolutions and dense layers.",
    "The paper has ELBOA choose 16 bits of each key, which would leave a key that can be guessed "
    "and changes neither time nor memory. Here it chooses the CKKS parameters of section 5.3.",
    "The positive class is the label that sorts last. In the heart table, that is the healthy.",
    "F1 is the usual one: equation 20 doubles the errors.",
)


def run(setup: Setup) -> Findings:
    paths = setup.find("tables/*.csv", "*.csv")
    paths = [path for name in TABLES for path in paths if path.stem == name] or paths
    tables = [*map(Patients.read, paths)] or [Patients.shipped()]
    effort = setup.size(
        ValidationPlan(folds=5, steps=800, rounds=10, assisted_rows=64),
        ValidationPlan(folds=2, steps=30, rounds=1, assisted_rows=4),
    )
    outcomes: list[CrossValidation] = []
    for patients in (version for table in tables for version in table.versions()):
        setup.progress(f"Training on {patients.name}, {len(patients.rows):,} rows")
        once = replace(effort, assisted_rows=0) if setup.quick and outcomes else effort
        outcomes.append(cross_validate(patients, once))
    setup.progress("Comparing optimizers and ciphers")
    first = outcomes[0]
    return Findings(
        title="ACC-DTCN under hybrid encryption",
        data=", ".join(map(str, paths))
        or "the Wisconsin breast biopsies that ship with scikit-learn, which the paper did not use",
        comparisons=[
            PaperComparison(
                f"Accuracy %, {outcome.patients.name}, {where}",
                _papers(outcome, model),
                100 * outcome.measured[model].score,
            )
            for outcome in outcomes
            for model, where in ((DEVICE, "on the device"), (CLOUD, "on ciphertext"))
        ],
        sections=[
            _accuracy(outcomes, effort),
            _metrics(outcomes),
            Section(
                "On ciphertext",
                "The product's way runs the polynomial cloud stage in one trip. The paper's runs "
                "each layer of the device's network in the cloud, and returns to the client for "
                "every ReLU; it is shown on rows of one fold. Both use CKKS inside ABE. Errors are "
                "in the scores, against the same model in plaintext.",
                [{"table": o.patients.name, **row} for o in outcomes for row in o.on_ciphertext],
            ),
            optimizers.compare(first.stage, first.latents, *setup.size((50, 10), (10, 2))),
            Section(
                "ECC, HE, ABE and HE with ABE",
                "Encrypting latents, in processor time. ECC is X25519 with AES-GCM. The cloud can "
                "compute only under HE, and there it is the reply that gets decrypted.",
                [
                    row
                    for count in (1, BATCH)
                    for row in schemes.compare(
                        first.remote, first.latents[:count], setup.size(9, 1)
                    )
                ],
            ),
        ],
        readings=READINGS,
    )


def _papers(outcome: CrossValidation, model: str) -> float | None:
    figures = dict(zip(TABLES, _PAPER.get(model, ()), strict=False))
    return figures.get(outcome.patients.name.removesuffix(" with duplicates"))


@pages.style()
def _accuracy(outcomes: list[CrossValidation], effort: ValidationPlan) -> Section:
    figure, panels = pages.figure(len(outcomes), height=3.2, side_by_side=True)
    rows: dict[str, dict[str, str | float | None]] = {}
    for axes, outcome in zip(panels, outcomes, strict=True):
        name = outcome.patients.name
        for model, measured in outcome.measured.items():
            if model != DEVICE:  # its curve lies under the cloud's
                axes.plot(*np.transpose(measured.roc["1"]), label=model)
            row = rows.setdefault(model, {"model": model})
            row[name] = 100 * measured.score
            if name in TABLES:
                row[f"{name} (paper)"] = _papers(outcome, model)
        axes.set(title=name, xlabel="false positive rate")
    panels[0].set_ylabel("true positive rate")
    margins = ", ".join(
        f"{196 * np.sqrt(p * (1 - p) / len(o.patients.rows)):.1f} on {o.patients.name}"
        for o in outcomes
        for p in [o.measured[DEVICE].score]
    )
    return Section(
        "Accuracy, in per cent",
        f"Over {effort.folds} folds. The product's table model is what the service trains for a "
        f"table, here for {effort.rounds} rounds on one device. With so few rows, "
        f"chance alone moves a figure by this many points (95% interval): {margins}.",
        [*rows.values()],
        report.with_legend(figure),
    )


def _metrics(outcomes: list[CrossValidation]) -> Section:
    measured = {outcome.patients.name: outcome.measured[CLOUD] for outcome in outcomes}
    rows: list[Row] = [
        {"measure": name} | {table: each.figures[name] for table, each in measured.items()}
        for name in outcomes[0].measured[CLOUD].figures
    ]
    confusions = {table: str(each.confusion) for table, each in measured.items()}
    return Section(
        "The paper's other measures",
        "For ACC-DTCN's decrypted answers. The confusion matrix has a row for each true class.",
        [*rows, {"measure": "confusion"} | confusions],
    )
