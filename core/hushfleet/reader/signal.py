"""From downloaded archive cells to the signal."""

from collections import defaultdict

import polars as pl

from hushfleet import records
from hushfleet.codecs.cells import Unpacker
from hushfleet.codecs.segments import Segment
from hushfleet.errors import Error
from hushfleet.reader.answers import TIME, within
from hushfleet.reader.download import Download
from hushfleet.reader.sequences import Sequences


def by_row(download: Download) -> pl.DataFrame:
    """A row for each reading: the device, the time, and a column for each channel."""
    streams: dict[tuple[str, bytes], dict[int, bytes]] = defaultdict(dict)
    sequences = Sequences()
    for period, item in download.opened():
        try:
            label = period.header(item.result, records.Kind.SIGNAL).label
            cell = records.unwrap(label, item.result.contents, period.secret)
        except Error as error:
            download.note(period.signer.name, error)
            continue
        sequences.add(label, 0)
        streams[label.device, label.stream][label.sequence] = cell
    download.unread += sequences.gaps(from_the_start=not download.query.HasField("start"))

    frames = [pl.DataFrame(schema={"device": pl.String, "time": TIME})]
    for (device, _), cells in streams.items():
        try:
            blocks = list(Unpacker().blocks(cell for _, cell in sorted(cells.items())))
            if not blocks:
                raise Error(
                    f"its {len(cells)} cells hold no whole stretch of signal yet",
                    "A device sends its signal a cell at a time, for as long as its agent runs.",
                )
            frames += [within(_frame(device, Segment.from_bytes(b)), download) for b in blocks]
        except Error as error:
            download.note(device, error)
    return pl.concat(frames, how="diagonal")


def _frame(device: str, segment: Segment) -> pl.DataFrame:
    values, microseconds = segment.rows()
    names = [
        f"{name} (channel)" if name in ("device", "time") else name for name in segment.channels
    ]
    channels = pl.DataFrame(values, names, orient="row", nan_to_null=True)
    return channels.select(
        pl.lit(device).alias("device"), pl.Series("time", microseconds).cast(TIME), pl.all()
    )
