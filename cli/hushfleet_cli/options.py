"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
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
VERSION = click.IntRange(1, 2**62)
on_release = click.option(
    "--on-release",
    metavar="N",
    type=VERSION,
    help="Whose latents a cloud model reads.  [default: the fleet's]",
)


def cloud_model(help_text: str) -> Callable[[F], F]:
    return click.option("--cloud-model", metavar="NAME", help=help_text)
