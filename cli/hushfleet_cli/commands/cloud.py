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
_objects = click.option(
    "--objects",
    metavar="URL",
    envvar="HUSHFLEET_OBJECTS",
    show_envvar=True,
    help="Keep large ciphertext in S3, at https://HOST/BUCKET[/PREFIX]. The keys are "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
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
@_objects
@click.option("--listen", metavar="HOST:PORT", help="[default: the port in the bundle]")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    help="Processes that compute on ciphertext.  [default: one for each core that it may use]",
)
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve metrics and probes; on loopback.")
@click.option("--keep-days", type=click.FloatRange(0, min_open=True), help="[default: for ever]")
def serve(
    bundle: Path,
    data: str,
    objects: str | None,
    listen: str | None,
    workers: int | None,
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
    import joblib

    from hushfleet_cloud import server

    if metrics and ":" not in metrics:
        metrics = f"127.0.0.1:{metrics}"
    settings = server.ServerSettings(
        data=data,
        objects=objects,
        workers=workers or joblib.cpu_count(),
        listen=Address.parse(listen) if listen else None,
        metrics=Address.parse(metrics) if metrics else None,
        keep_days=keep_days,
    )
    asyncio.run(server.serve(CloudBundle.load(bundle), settings))


@cloud.command()
@click.argument("file", type=options.PATH)
@_data
@_objects
@options.as_json
def backup(file: Path, data: str, objects: str | None, as_json: bool) -> None:
    """Copy the database and its objects to FILE, as of one moment. The cloud can keep running.

    \b
    Example:
      hushfleet cloud backup monday.backup
    """
    from hushfleet_cloud.store import Store
    from hushfleet_cloud.store.backup import back_up

    back_up(Store(data, objects=objects), file)
    text = f"Wrote {file}. It does not hold the cloud's bundle: keep that apart."
    output.result(text, {"file": file}, as_json)


@cloud.command()
@click.argument("file", type=options.PATH)
@_data
@_objects
@options.as_json
def restore(file: Path, data: str, objects: str | None, as_json: bool) -> None:
    """Fill a new database of either kind, and any object store, from a backup.

    \b
    Example:
      hushfleet cloud restore monday.backup --data postgresql://hushfleet@db/hushfleet
    """
    from hushfleet_cloud.store import Store
    from hushfleet_cloud.store.backup import restore

    restore(file, Store(data, objects=objects))
    text = (
        "Restored. As soon as it serves, run `hushfleet renew`: until then it knows nothing of "
        "later erasures, revocations or releases."
    )
    output.result(text, {"restored": file}, as_json)


COMMANDS = (cloud,)
