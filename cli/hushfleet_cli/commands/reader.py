"""Reading results."""

from collections.abc import Iterator
from pathlib import Path

import click

from hushfleet_cli import options, output


@click.command()
@click.argument("bundle", type=options.PATH)
@click.option("--device", "devices", multiple=True, help="Only this device. May be repeated.")
@options.as_json
def read(bundle: Path, devices: tuple[str, ...], as_json: bool) -> None:
    """Decrypt the cloud's answers that the reader's BUNDLE opens.

    With --json, each answer is one line.

    \b
    Example:
      hushfleet read physio.bundle --device home-1
    """
    from hushfleet import reader
    from hushfleet.access.bundles import ReaderBundle
    from hushfleet.errors import Error

    def answers() -> Iterator[reader.Answer]:
        opened, unread = False, dict[str, None]()
        for item in reader.read(ReaderBundle.load(bundle), devices):
            if isinstance(item, reader.Answer):
                opened = True
                yield item
            else:
                unread[f"{item.device}: {type(item.cause).__name__}: {item.cause}"] = None
        for line in unread:
            output.progress(line)
        if unread and not opened:
            raise Error("nothing could be read", "The lines above give the cause for each device.")

    if as_json:
        for answer in answers():
            output.json_lines([answer])
    else:
        rows = ([a.device, a.window, a.time, a.label, a.confidence] for a in answers())
        output.table(["device", "window", "time", "label", "confidence"], rows)


COMMANDS = (read,)
