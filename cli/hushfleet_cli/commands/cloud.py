"""Running the cloud."""

import os
from pathlib import Path

import click

from hushfleet_cli import options, output

_data = click.option(
    "--data",
    metavar="FOLDER|URL",
    default="cloud-data",
    envvar="HUSHFLEET_DATA",
    show_envvar=True,
    help="A folder for SQLite, or a postgresql:// URL.",
)


@click.group()
def cloud() -> None:
    """Run the cloud service, and back it up.

    \b
    Example:
      hushfleet cloud serve
    """


@cloud.command()
@click.option("--bundle", type=options.PATH, default="cloud.bundle", help="From `hushfleet init`.")
@_data
@click.option("--listen", metavar="HOST:PORT", help="[default: the port in the bundle]")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    default=os.cpu_count() or 1,
    show_default="one a core",
    help="Processes that compute on ciphertext.",
)
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve metrics and probes; on loopback.")
@click.option("--keep-days", type=click.FloatRange(0, min_open=True), help="[default: for ever]")
def serve(
    bundle: Path,
    data: str,
    listen: str | None,
    workers: int,
    metrics: str | None,
    keep_days: float | None,
) -> None:
    """Serve the fleet until interrupted. The log is JSON lines on standard error.

    \b
    Example:
      hushfleet cloud serve --bundle cloud.bundle --data /var/lib/hushfleet --metrics 9450
    """
    import asyncio

    from hushfleet.access.bundles import CloudBundle
    from hushfleet.access.pki.credentials import Address
    from hushfleet.support import logs

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each worker has one core
    logs.start(structured=True)
    from hushfleet_cloud import server

    settings = server.ServerSettings(
        data,
        workers,
        Address.parse(listen) if listen else None,
        Address.parse(metrics if ":" in metrics else f"127.0.0.1:{metrics}") if metrics else None,
        keep_days,
    )
    asyncio.run(server.serve(CloudBundle.load(bundle), settings))


@cloud.command()
@click.argument("file", type=options.PATH)
@_data
@options.as_json
def backup(file: Path, data: str, as_json: bool) -> None:
    """Copy the database to FILE, as of one moment. The cloud can keep running.

    \b
    Example:
      hushfleet cloud backup monday.backup
    """
    from hushfleet_cloud.store import Store
    from hushfleet_cloud.store.backup import back_up

    back_up(Store(data), file)
    text = f"Wrote {file}. It does not hold the cloud's bundle: keep that apart."
    output.result(text, {"file": file}, as_json)


@cloud.command()
@click.argument("file", type=options.PATH)
@_data
@options.as_json
def restore(file: Path, data: str, as_json: bool) -> None:
    """Fill a new database, of either kind, from a backup.

    \b
    Example:
      hushfleet cloud restore monday.backup --data postgresql://hushfleet@db/hushfleet
    """
    from hushfleet_cloud.store import Store
    from hushfleet_cloud.store.backup import restore

    restore(file, Store(data))
    text = (
        "Restored. As soon as it serves, run `hushfleet renew`: until then it knows nothing of "
        "later erasures, revocations or releases."
    )
    output.result(text, {"restored": file}, as_json)


COMMANDS = (cloud,)
