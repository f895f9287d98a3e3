"""Running the papers' experiments."""

import click

COMMANDS: tuple[click.Command, ...] = ()
