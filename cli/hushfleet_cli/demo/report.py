"""The demo's report."""

import zlib
from pathlib import Path

import numpy as np
import sqlalchemy as sa
import torch

from hushfleet.ckks import wire
from hushfleet.ml import export, metrics
from hushfleet.support import files, pages
from hushfleet.support.errors import InputError
from hushfleet_cli import plots
from hushfleet_cli.demo.outcome import Outcome
from hushfleet_cloud.store import Store, tables
from hushfleet_edge.inference.sensing import Progress
from hushfleet_edge.uplink.outbox import Outbox

SUMMARY = """
Windows from unseen sites    {windows:,}
Accuracy on the device       {edge_accuracy:.1%}
Accuracy in the cloud        {cloud_accuracy:.1%}, computed on ciphertext
Agreement with plaintext     {agreement:.1%}, scores within {max_error:.1g}
Billing was denied           {denied}
Time                         {seconds:.0f} s
Report                       {report}"""

_STORED = {
    tables.records.c.body: "Requests: CKKS ciphertexts of latents, inside ABE envelopes",
    tables.results.c.reply: "Replies: CKKS ciphertexts of scores",
    tables.keys.c.evaluation: "Evaluation keys, which decrypt nothing",
    tables.keys.c.note: "Key notes: each device's CKKS key, sealed under its read policy",
    tables.records.c.header: "Signed headers: device, sequence number, window count and times",
    tables.releases.c.signed: "The release: the model, which is no secret from the cloud",
}
_SHOWN_CHANNELS, _SHOWN_WINDOWS, _SHOWN_CURVES = 6, 4, 8


def write(outcome: Outcome, out: Path) -> Path:
    truth = outcome.joined("truth").astype(np.int64)
    schema, both = (
        outcome.release.job_config.data,
        map(outcome.joined, ("local_scores", "decrypted")),
    )
    answers = metrics.Predictions(truth, np.empty(0), next(both), next(both), np.empty(0))
    measured = metrics.validation(schema, outcome.release.scaling, metrics.tally(schema, answers))
    if not measured:
        raise InputError("the test sites have no labels", "Name others with --test-sites.")
    with Store(outcome.folder / "cloud-data").database.engine.connect() as database:
        page = pages.render(
            __package__,
            "report.html",
            outcome=outcome,
            summary=outcome.summary(),
            classes=schema.class_names,
            confusion=measured.cloud.confusion,
            measured=measured,
            roc=_roc(measured.cloud),
            rounds=plots.rounds(outcome.model.rounds),
            reconstruction=_reconstruction(outcome),
            stages=_stages(outcome, database),
            stored=[_stored(database, column, what) for column, what in _STORED.items()],
        )
    files.write(out / "report.html", page.encode(), replace=True)
    return out / "report.html"


@pages.style()
def _roc(measured: metrics.Metrics) -> str:
    figure, [axes] = pages.figure(1, height=3.2)
    curves = list(measured.roc.items())[:_SHOWN_CURVES]
    lines = [axes.plot(*zip(*points, strict=True))[0] for _, points in curves]
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    axes.legend(lines, [name for name, _ in curves], loc="lower right")
    return pages.svg(figure)


@torch.no_grad()
@pages.style()
def _reconstruction(outcome: Outcome) -> str:
    release, recording = outcome.release, max(outcome.streams[0].recordings, key=len)
    schema = release.job_config.data
    count = min(len(recording) // schema.window, max(_SHOWN_WINDOWS, 64 // schema.window))
    rows = recording.rows[(len(recording) - count * schema.window) // 2 :][: count * schema.window]
    windows = torch.tensor(rows).reshape(count, schema.window, -1).transpose(1, 2)
    network = export.network_from(release.job_config, release.weights)
    again = network.decoder(network.encoder(windows)).transpose(1, 2).reshape(rows.shape).numpy()

    names = schema.channels[:_SHOWN_CHANNELS]
    figure, panels = pages.figure(len(names), height=0.6 + 0.8 * len(names))
    for index, (name, axes) in enumerate(zip(names, panels, strict=True)):
        axes.plot(rows[:, index], label="signal")
        axes.plot(again[:, index], label="reconstruction")
        axes.set_ylabel(name)
    panels[-1].set_xlabel("row")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    return pages.svg(figure)


def _stages(outcome: Outcome, database: sa.Connection) -> list[tuple[str, str, int, float]]:
    """Each stage, what it puts out, the bytes of that, and its seconds."""

    def total(expression: sa.ColumnElement[int] | sa.ColumnElement[float]) -> int:
        return database.scalar(sa.select(sa.func.sum(expression))) or 0

    release, seconds = outcome.release, outcome.seconds
    outboxes = [Outbox(outcome.folder / f"{stream.device}.state") for stream in outcome.streams]
    progress = [outbox.load(Progress) or Progress() for outbox in outboxes]
    scores = outcome.joined("decrypted")
    updates = sum(report.upload_bytes for report in outcome.model.rounds)
    latents = 4 * len(scores) * release.job_config.model.latent
    keys = len(outboxes) * wire.keys_size(release.plan.contract)
    return [
        ("Federated training", "updates, all rounds", updates, seconds["train"]),
        ("Compiling and signing", "the release", len(release.to_bytes()), seconds["release"]),
        ("Device stage", "latents", latents, sum(p.inference_s for p in progress)),
        (
            "Encrypting and sealing",
            f"requests, after {keys:,} bytes of keys for 30 days",
            total(sa.func.length(tables.records.c.body)),
            sum(p.sealing_s for p in progress),
        ),
        (
            "Cloud stage",
            "replies",
            total(sa.func.length(tables.results.c.reply)),
            total(tables.results.c.seconds),
        ),
        ("Reading", "scores", 4 * scores.size, seconds["read"]),
    ]


def _stored(database: sa.Connection, column: sa.Column[bytes], what: str) -> dict[str, object]:
    count, size = database.execute(
        sa.select(sa.func.count(), sa.func.sum(sa.func.length(column)))
    ).one()
    first = database.execute(sa.select(column).limit(1)).scalar_one()
    middle = first[len(first) // 2 :][:12].hex(" ")
    compressed = min(1, len(zlib.compress(first, 1)) / len(first))
    return {"what": what, "count": count, "bytes": size, "middle": middle, "compressed": compressed}
