"""Training a model."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hushfleet_cli import options, output

if TYPE_CHECKING:
    from hushfleet.job import RoundReport, TrainedModel
    from hushfleet.ml.config import JobConfig


@click.command()
@click.argument("job", type=options.PATH)
@click.option(
    "--epsilon", type=click.FloatRange(0.2, 100), help="Train with DP-SGD, to this bound."
)
@click.option("--cloud-stage-only", is_flag=True, help="Retrain the fleet's release's cloud stage.")
@click.option("--local", is_flag=True, help="Pool the files in --data on this machine instead.")
@click.option("--data", type=options.PATH, help="With --local: a folder or a file for each site.")
@click.option("--audit", is_flag=True, help="With --local: test for membership inference.")
@click.option("-o", "--out", type=options.PATH, help="With --local: where to save the model.")
@click.option(
    "--superlink",
    type=options.PATH,
    metavar="FILE",
    help="Write the job to FILE for a stock Flower SuperLink, or if it exists, take its model.",
)
@options.owner
@options.as_json
def train(
    job: Path,
    epsilon: float | None,
    cloud_stage_only: bool,
    local: bool,
    data: Path | None,
    audit: bool,
    out: Path | None,
    superlink: Path | None,
    folder: Path,
    as_json: bool,
) -> None:
    """Train a model across the devices, as the TOML file JOB describes.

    The cloud sees only sums over at least three devices. Ctrl-C stops the job. If the command
    is cut off instead, the job goes on for up to an hour, and the same command follows it again.

    \b
    Example:
      hushfleet train job.toml
      hushfleet train job.toml --local --data recordings --audit
    """
    if local != bool(data) or (not local and (audit or out)):
        raise click.UsageError("--local needs --data, and --data, --audit and --out need --local.")
    if local and (cloud_stage_only or superlink):
        raise click.UsageError("--cloud-stage-only and --superlink need a fleet, so not --local.")
    if audit and out:
        raise click.UsageError("An audit trains on half of the data, and saves no model.")
    from hushfleet.ml import job_file

    if data and audit:
        return _audit(job_file.read(job), data, epsilon, as_json)
    job_config = job_file.read(job, epsilon=epsilon)
    if data:
        return _train_here(job_config, data, out, as_json)

    from hushfleet_owner.folder import Owner

    owner = Owner.open(folder)
    from hushfleet_owner import training

    if not superlink:
        output.progress("Waiting for the devices to join")
        report = functools.partial(show_round, job_config=job_config)
        try:
            model = training.train(
                owner, job_config, report, cloud_stage_only=cloud_stage_only, joined=_show_joined
            )
        except KeyboardInterrupt:
            output.progress("\nThe cloud was asked to stop the job. No model was kept.")
            raise
    elif superlink.exists() and not training.holds_expired_job(owner, superlink):
        model = training.take_back(owner, superlink)
    else:
        if superlink.exists():
            output.progress(f"The job in {superlink} had expired, so a new one takes its place.")
        training.hand_over(owner, job_config, superlink, cloud_stage_only=cloud_stage_only)
        if as_json:
            return output.json_lines([{"job": str(superlink)}])
        return output.say(f"Wrote {superlink}. Run it on the SuperLink, then repeat this command.")
    _show_model(model, owner.model_path, as_json)
    return output.progress(
        "Trained. `hushfleet release` signs the model and sends it to the fleet."
    )


def _show_joined(devices: int) -> None:
    output.progress(f"{devices} devices have joined, and are reading their data")


def show_round(report: "RoundReport", job_config: "JobConfig") -> None:
    line = f"Round {report.number}/{job_config.training.rounds}: "
    line += {0: "lost, and the model is unchanged", 1: "pooled"}.get(
        report.devices, f"{report.devices} devices"
    )
    if report.edge_accuracy is not None:
        what, form = ("R²", ".3f") if job_config.data.regression else ("accuracy", ".1%")
        edge, cloud = (format(x, form) for x in (report.edge_accuracy, report.cloud_accuracy))
        line += f", from a validation {what} of {edge} local, {cloud} cloud"
    output.progress(line)


def show_far_devices(model: "TrainedModel") -> None:
    if count := model.far_devices:
        devices = "1 device has" if count == 1 else f"{count} devices have"
        output.progress(
            f"{devices} data far from the fleet's, perhaps in other units, and may answer wrongly. "
            "Each one's log names the channels."
        )


def _train_here(job_config: "JobConfig", data: Path, out: Path | None, as_json: bool) -> None:
    from hushfleet.data.recordings import read_sites
    from hushfleet.federation import pooled
    from hushfleet.support import files
    from hushfleet.support.errors import InputError

    if out and out.exists():
        raise InputError(f"{out} already exists", "Move it, or choose another path.")
    report = functools.partial(show_round, job_config=job_config)
    model = pooled.train(job_config, read_sites(data, job_config.data), report)
    if out:
        files.write(out, model.to_bytes())
    _show_model(model, out, as_json)


def _audit(job_config: "JobConfig", data: Path, epsilon: float | None, as_json: bool) -> None:
    from hushfleet.data.recordings import read_sites
    from hushfleet.federation import pooled
    from hushfleet.federation.audit import audit

    report = functools.partial(show_round, job_config=job_config)
    recordings, _ = pooled.pool(job_config, read_sites(data, job_config.data))
    plain, noised = audit(job_config, recordings, report, epsilon)
    if as_json:
        output.json_lines([plain, noised])
    else:
        rows = ([name, value, vars(noised)[name]] for name, value in vars(plain).items())
        output.table(["", "without DP", "with DP"], rows)


def _show_model(model: "TrainedModel", path: Path | None, as_json: bool) -> None:
    validation, privacy = model.validation, model.job_config.privacy
    show_far_devices(model)
    if as_json:
        fields = {
            "rounds": model.rounds,
            "validation": model.validation,
            "incumbent_validation": model.baseline_validation,
            "anomaly_threshold": model.anomaly_threshold,
            "far_devices": model.far_devices,
        }
        output.json_lines([{"model": path and str(path), **fields, "epsilon": privacy.epsilon}])
    elif validation:
        rows = (
            [name, value, validation.cloud.figures[name]]
            for name, value in validation.edge.figures.items()
        )
        unit = "rows" if model.job_config.data.window == 1 else "windows"
        output.table([f"On {validation.windows:,} validation {unit}", "device", "cloud"], rows)
        output.progress("These come from the sites that trained it. Expect less at a new site.")
    elif privacy.epsilon:
        unit = "row" if model.job_config.data.window == 1 else "window"
        output.say(
            f"Private for each {unit}, with epsilon {privacy.epsilon:g} and delta "
            f"{privacy.delta:g}. No metrics left the devices, so the model is not validated."
        )
    else:
        output.say("The model is not validated.")


COMMANDS = (train,)
