"""Choosing encryption parameters."""

import click

COMMANDS: tuple[click.Command, ...] = ()
