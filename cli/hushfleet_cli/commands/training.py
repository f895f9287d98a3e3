"""Training a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from hushfleet_cli import options, output

if TYPE_CHECKING:
    from hushfleet.federation.job import RoundReport


@click.command()
@click.argument("job", type=options.PATH)
@options.owner
@options.as_json
def train(job: Path, folder: Path, as_json: bool) -> None:
    """Train a model across the devices, as the TOML file JOB describes.

    \b
    Example:
      hushfleet train job.toml
    """
    from hushfleet import files
    from hushfleet.models.settings import Recipe
    from hushfleet.owner.folder import Owner

    owner, recipe = Owner.open(folder), files.read_settings(job, Recipe)
    from hushfleet.owner import training

    output.progress("Waiting for the devices to join")
    model = training.train(owner, recipe, lambda report: show_round(report, recipe.training.rounds))
    if as_json:
        output.json_lines([{"model": str(owner.model_path), "rounds": model.rounds}])
    else:
        output.say("Trained. `hushfleet release` signs the model and sends it to the fleet.")


def show_round(report: "RoundReport", rounds: int) -> None:
    line = f"Round {report.number}/{rounds}: {report.devices} devices"
    if report.edge_accuracy is not None:
        line += f", validation {report.edge_accuracy:.1%} local, {report.cloud_accuracy:.1%} cloud"
    output.progress(line)


COMMANDS = (train,)
