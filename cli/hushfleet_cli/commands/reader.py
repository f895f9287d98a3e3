"""Reading results."""

from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

import click

from hushfleet_cli import options, output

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
@click.option("--summary", type=click.Choice(["day"]), help="The mean of the cloud's scores.")
@click.option("--signal", is_flag=True, help="The archived readings, in place of answers.")
@click.option("--events", is_flag=True, help="Alerts as they were raised and cleared.")
@click.option("--follow", is_flag=True, help="Keep printing new answers or events.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.as_json
@click.option("-o", "--out", type=options.PATH, help="Write a .csv, .jsonl or .parquet file.")
@_cloud
def read(
    bundle: Path,
    devices: tuple[str, ...],
    start: datetime | None,
    end: datetime | None,
    release: int | None,
    summary: str | None,
    signal: bool,
    events: bool,
    follow: bool,
    as_csv: bool,
    as_json: bool,
    out: Path | None,
    cloud: str | None,
) -> None:
    """Decrypt the results that the reader's BUNDLE opens. JSON is one line for each row.

    \b
    Example:
      hushfleet read physio.bundle --device home-1 --from 2027-03-01 -o march.parquet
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
    form = frames.form_of(out) if out else "csv" if as_csv else "jsonl" if as_json else "table"
    if out:
        files.refuse_existing(out)
    reader = Reader(bundle, cloud=cloud)
    parts: Iterable[DataFrame]
    if follow:
        parts = reader.follow(devices, start, events=events)
    elif events:
        parts = [reader.events(devices, start, end)]
    elif signal:
        parts = [reader.signal(devices, start, end)]
    else:
        parts = [(reader.daily if summary else reader.answers)(devices, start, end, release)]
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
        for line in dict.fromkeys(map(str, reader.unread)):
            output.progress(line)
    if form == "table" and not out and reader.complete_until:
        output.progress(_completeness(reader.complete_until))


def _completeness(until: dict[str, datetime]) -> str:
    """Say up to when the rows are known to be whole, for the devices that lag the most."""
    lagging = sorted(until, key=until.__getitem__)
    shown = [f"{name} until {until[name]:%Y-%m-%d %H:%M:%S} UTC" for name in lagging[:3]]
    rest = f", and {len(lagging) - 3:,} more until then or later" if lagging[3:] else ""
    return f"Complete: {', '.join(shown)}{rest}."


@click.command()
@click.argument("bundle", type=options.PATH)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="0 for any that is free.")
@_cloud
def dashboard(bundle: Path, port: int, cloud: str | None) -> None:
    """Serve a page on this machine that shows what the reader's BUNDLE opens.

    \b
    Example:
      hushfleet dashboard physio.bundle
    """
    from hushfleet_cli.dashboard.server import Dashboard
    from hushfleet_reader.reader import Reader

    with Dashboard(Reader(bundle, cloud=cloud), port) as server:
        output.say(server.url)
        output.progress("Open that address in a browser. It is a secret, and lasts until Ctrl-C.")
        server.serve_forever()


COMMANDS = (read, dashboard)
