"""Running the cloud."""

import os
from pathlib import Path

import click

from hushfleet_cli import options


@click.group()
def cloud() -> None:
    """Run the cloud service.

    \b
    Example:
      hushfleet cloud serve
    """


@cloud.command()
@click.option("--bundle", type=options.PATH, default="cloud.bundle", help="From `hushfleet init`.")
@click.option("--data", type=options.PATH, default="cloud-data", help="The database's folder.")
@click.option("--listen", metavar="HOST:PORT", help="[default: the port in the bundle]")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=os.cpu_count() or 1,
    show_default="one a core",
    help="Processes that compute on ciphertext.",
)
def serve(bundle: Path, data: Path, listen: str | None, workers: int) -> None:
    """Serve the fleet until interrupted.

    \b
    Example:
      hushfleet cloud serve --bundle cloud.bundle --data /var/lib/hushfleet
    """
    import asyncio

    from hushfleet import logs
    from hushfleet.access.bundles import Address, CloudBundle
    from hushfleet_cloud import server

    logs.start()
    address = Address.parse(listen) if listen else None
    asyncio.run(server.serve(CloudBundle.load(bundle), data, address, workers))


COMMANDS = (cloud,)
