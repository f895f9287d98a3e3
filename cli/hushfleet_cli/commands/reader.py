"""Reading results."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hushfleet_cli import options, output

if TYPE_CHECKING:
    from hushfleet_reader.reader import Reader

_cloud = click.option("--cloud", metavar="HOST:PORT", help="If the cloud has moved.")


def _moment(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if text else None
    except ValueError:
        raise click.BadParameter("write it like 2027-03-01 or 2027-03-01T14:30+01:00") from None


@click.command()
@click.argument("bundle", type=options.PATH)
@click.option("--device", "devices", multiple=True, help="Only this device. May be repeated.")
@click.option(
    "--from", "start", metavar="TIME", callback=_moment, help="UTC, unless it names a zone."
)
@click.option("--to", "end", metavar="TIME", callback=_moment, help="Up to, and not including.")
@click.option("--release", type=click.IntRange(1, 2**62), help="[default: the newest for each]")
@click.option(
    "--summary",
    type=click.Choice(["minutes", "episodes", "day"]),
    help="Each day's minutes of each class, runs of one class, or each day's mean scores.",
)
@click.option("--time-zone", metavar="ZONE", help="For --summary minutes.  [default: UTC]")
@options.cloud_model("This cloud model's answers, in place of the release's own.")
@click.option("--signal", is_flag=True, help="The archived readings, in place of answers.")
@click.option("--events", is_flag=True, help="Alerts as they were raised and cleared.")
@click.option("--follow", is_flag=True, help="Keep printing new answers or events.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.as_json
@click.option("-o", "--out", type=options.PATH, help="Write a .csv, .jsonl or .parquet file.")
@click.option(
    "--into", metavar="DATABASE", help="Keep a table in a SQLite file or at a postgresql:// URL."
)
@click.option("--table", metavar="NAME", help="For --into.  [default: answers, or events]")
@_cloud
def read(
    bundle: Path,
    devices: tuple[str, ...],
    start: datetime | None,
    end: datetime | None,
    release: int | None,
    summary: str | None,
    time_zone: str | None,
    cloud_model: str | None,
    signal: bool,
    events: bool,
    follow: bool,
    as_csv: bool,
    as_json: bool,
    out: Path | None,
    into: str | None,
    table: str | None,
    cloud: str | None,
) -> None:
    """Decrypt the results that the reader's BUNDLE opens. JSON is one line for each row.

    \b
    Example:
      hushfleet read physio.bundle --device home-1 --from 2027-03-01 -o march.parquet
      hushfleet read physio.bundle --summary minutes --time-zone Europe/London
      hushfleet read physio.bundle --follow --into postgresql://grafana@localhost/clinic
    """
    from polars import DataFrame

    from hushfleet.support import files
    from hushfleet_cli import frames
    from hushfleet_reader.reader import Reader

    if follow and (end or release or summary or out):
        raise click.UsageError("--follow cannot go with --to, --release, --summary or --out.")
    if signal and (follow or release or summary):
        raise click.UsageError("--signal cannot go with --follow, --release or --summary.")
    if events and (signal or release or summary):
        raise click.UsageError("--events cannot go with --signal, --release or --summary.")
    if into and (end or release or summary or signal or out or as_csv or as_json):
        raise click.UsageError(
            "--into goes only with --follow, --events, --table, --device and --from."
        )
    if cloud_model and (signal or events):
        raise click.UsageError("--cloud-model cannot go with --signal or --events.")
    if table and not into:
        raise click.UsageError("--table goes with --into.")
    if time_zone and summary != "minutes":
        raise click.UsageError("--time-zone goes with --summary minutes.")
    form = frames.form_of(out) if out else "csv" if as_csv else "jsonl" if as_json else "table"
    if out:
        files.refuse_existing(out)
    reader = Reader(bundle, cloud_model=cloud_model, cloud=cloud)
    if into:
        _fill_table(reader, into, table, devices, start, events=events, follow=follow)
        return
    parts: Iterable[DataFrame]
    if follow:
        parts = reader.follow(devices, start, events=events)
    elif events:
        parts = [reader.events(devices, start, end)]
    elif signal:
        parts = [reader.signal(devices, start, end)]
    elif summary == "minutes":
        parts = [reader.minutes(devices, start, end, release, time_zone=time_zone or "UTC")]
    else:
        rows = {None: reader.answers, "episodes": reader.episodes, "day": reader.daily}[summary]
        parts = [rows(devices, start, end, release)]
    printer = frames.Printer(form)
    for frame in parts:
        if out:
            frames.save(frame, out)
            output.progress(f"Wrote {len(frame):,} rows to {out}.")
        elif not frame.is_empty() or not (follow or form == "table"):
            printer.show(frame)
        elif not follow:
            needs = " A device sends its signal only if it has an [archive]." if signal else ""
            output.progress(f"There is nothing to read, for those devices and times.{needs}")
        _list_unread(reader)
    if form == "table" and not out and reader.complete_until:
        output.progress(_completeness(reader.complete_until))


def _completeness(until: dict[str, datetime]) -> str:
    """Say up to when the rows are known to be whole, for the devices that lag the most."""
    lagging = sorted(until, key=until.__getitem__)
    shown = [f"{name} until {until[name]:%Y-%m-%d %H:%M:%S} UTC" for name in lagging[:3]]
    rest = f", and {len(lagging) - 3:,} more until then or later" if lagging[3:] else ""
    return f"Complete: {', '.join(shown)}{rest}."


def _fill_table(
    reader: "Reader",
    database: str,
    name: str | None,
    devices: tuple[str, ...],
    start: datetime | None,
    *,
    events: bool,
    follow: bool,
) -> None:
    from hushfleet_reader.sql_table import SqlTable

    if reader.cloud_model and not name:
        name = f"answers_{reader.cloud_model}".replace("-", "_")
    table = SqlTable(database, name, events=events)
    for look, count in enumerate(table.fill(reader, devices, start)):
        if not look:
            output.progress(f"Wrote {count:,} rows to {table}.")
        _list_unread(reader)
        if not follow:
            return


def _list_unread(reader: "Reader") -> None:
    for line in dict.fromkeys(map(str, reader.unread)):
        output.progress(line)


@click.command()
@click.argument("bundle", type=options.PATH)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 for any that is free.")
@_cloud
def dashboard(bundle: Path, port: int, cloud: str | None) -> None:
    """Serve an application on this machine that shows what the reader's BUNDLE opens.

    \b
    Example:
      hushfleet dashboard physio.bundle
    """
    from hushfleet_reader.reader import Reader

    serve_dashboard(Reader(bundle, cloud=cloud), port)


def serve_dashboard(reader: "Reader", port: int = 0) -> None:
    from hushfleet_cli.dashboard.server import Dashboard

    with Dashboard(reader, port) as server:
        output.say(server.url)
        output.progress("Open that address in a browser. It is a secret, and lasts until Ctrl-C.")
        server.serve()


COMMANDS = (read, dashboard)
