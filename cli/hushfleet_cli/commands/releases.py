"""Releasing a model, and running it over history."""

from pathlib import Path

import click

from hushfleet_cli import opening, options, output

_VERSION = click.IntRange(1, 2**62)


@click.command()
@click.option("--to", metavar="A,B", help="Only these devices, as a trial. Other trials go on.")
@click.option("--use", metavar="N", type=_VERSION, help="Use this published release instead.")
@click.option(
    "--allow-error",
    metavar="E",
    type=click.FloatRange(0, 1),
    default=0,
    show_default="that of the release in use",
    help="In the scores of a retrained cloud stage, so that it can re-score history.",
)
@click.option("--new-keys", is_flag=True, help="Compile afresh, giving up re-scoring.")
@options.owner
@options.as_json
def release(
    to: str | None, use: int | None, allow_error: float, new_keys: bool, folder: Path, as_json: bool
) -> None:
    """Compile the trained model for CKKS, sign it, and publish it to the fleet.

    \b
    Example:
      hushfleet release --to home-1,home-2
      hushfleet release --use 2
    """
    names = (to or "").replace(",", " ").split()
    fleet = opening.fleet(folder)
    if use:
        fleet.use_release(use, to=names)
        version = use
        text = f"{'Those' if names else 'All'} devices are told to run release {use}."
    else:
        made = fleet.release(to=names, allow_error=allow_error, new_keys=new_keys)
        version = made.version
        windows = made.windows_per_request
        text = f"{made.plan}\nPublished release {version}, with {windows} windows to a request."
    output.result(text, {"version": version, "file": fleet.release_path(version)}, as_json)


@click.command()
@click.option("--release", "version", metavar="N", type=_VERSION, help="[default: the fleet's]")
@click.option("--device", "devices", multiple=True, help="Only this device. May be repeated.")
@options.owner
@options.as_json
def rescore(version: int | None, devices: tuple[str, ...], folder: Path, as_json: bool) -> None:
    """Run a newer cloud stage over stored latents, with no decryption and no device.

    \b
    Example:
      hushfleet train job.toml --cloud-stage-only && hushfleet release && hushfleet rescore
    """
    done = opening.fleet(folder).rescore(version, devices=devices)
    for reason in done.left:
        output.progress(f"Warning: {reason}")
    if done.queued:
        text = f"{done.queued} records are queued. `hushfleet status` counts those still waiting."
    else:
        text = (
            f"Nothing to do: each record has release {done.release}'s answer, or is waiting for it."
        )
    output.result(text, done._asdict(), as_json)


COMMANDS = (release, rescore)
