"""Running a device."""

from pathlib import Path

import click

from hushfleet_cli import options, output


@click.group()
def edge() -> None:
    """Run a device's agent.

    \b
    Example:
      hushfleet edge run home-1.toml
    """


@edge.command()
@click.argument("settings", type=options.PATH)
@click.option("--once", is_flag=True, help="Exit when the cloud has all of the source's files.")
def run(settings: Path, once: bool) -> None:
    """Answer locally, send encrypted latents, and train when the owner asks.

    SETTINGS is the device's TOML file. Local answers are printed as JSON lines.

    \b
    Example:
      hushfleet edge run home-1.toml
    """
    from hushfleet import logs
    from hushfleet_edge.agent import Agent

    logs.start()
    Agent(settings).run(output.json_lines, once=once)


COMMANDS = (edge,)
