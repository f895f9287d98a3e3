"""Releasing a model."""

from pathlib import Path

import click

from hushfleet_cli import options, output


@click.command()
@options.owner
@options.as_json
def release(folder: Path, as_json: bool) -> None:
    """Compile the trained model for CKKS, sign it, and publish it to the fleet.

    \b
    Example:
      hushfleet release
    """
    from hushfleet.owner import releases
    from hushfleet.owner.folder import Owner

    owner = Owner.open(folder)
    output.progress("Compiling the cloud stage, and trying it under real encryption")
    made = releases.release(owner)
    if as_json:
        output.json_lines(
            [{"version": made.version, "file": str(owner.release_path(made.version))}]
        )
    else:
        output.say(f"{made.plan}\nPublished release {made.version}.")


COMMANDS = (release,)
