"""Options that several commands share."""

from pathlib import Path

import click

PATH = click.Path(path_type=Path)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
owner = click.option(
    "--owner",
    "folder",
    type=PATH,
    default="owner",
    envvar="HUSHFLEET_OWNER",
    show_envvar=True,
    help="The owner's folder.",
)
