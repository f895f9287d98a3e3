"""Compressing files."""

import click

COMMANDS: tuple[click.Command, ...] = ()
