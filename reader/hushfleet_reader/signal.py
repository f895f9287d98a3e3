"""From downloaded archive cells to the signal."""

from collections import defaultdict

import polars as pl

from hushfleet import records
from hushfleet.codecs.cells import CELL_NUMBERS, Unpacker, number_of
from hushfleet.codecs.segments import Segment
from hushfleet.support.errors import Error
from hushfleet_reader.answers import TIME, overlaps, wants_everything, within
from hushfleet_reader.download import Download
from hushfleet_reader.sequences import Sequences


def by_row(download: Download) -> pl.DataFrame:
    """A row for each reading: the device, the time, and a column for each channel."""
    cells: dict[str, list[tuple[records.RecordMetadata, bytes]]] = defaultdict(list)
    sequences = Sequences()
    query = download.query
    for period, item in download.opened():
        result = item.result
        try:
            metadata = period.header(result, records.RecordKind.SIGNAL).metadata
            if result.contents or overlaps(metadata, query):
                cell = records.unwrap(metadata, result.contents, period.secret)
                cells[metadata.device].append((metadata, cell))
        except Error as error:
            download.note(period.signer.name, error)
            continue
        sequences.add(metadata)
    download.unread += sequences.gaps(from_the_start=wants_everything(query))

    frames = [pl.DataFrame(schema={"device": pl.String, "time": TIME})]
    for device, own in cells.items():
        try:
            blocks = _blocks(own)
            if not blocks:
                raise Error(
                    f"its {len(own)} cells hold no whole stretch of signal yet",
                    "A device sends its signal a cell at a time, for as long as its agent runs.",
                )
            frames += [within(_frame(device, Segment.from_bytes(b)), query) for b in blocks]
        except Error as error:
            download.note(device, error)
    return pl.concat(frames, how="diagonal")


def _blocks(cells: list[tuple[records.RecordMetadata, bytes]]) -> list[bytes]:
    """Unpack each run of the agent by itself, and keep each block once.

    A card that was restored from an older image uses record numbers again, and sends again the
    blocks that the image held. Within one run, a cell's own number keeps step with its record's.
    """
    runs: dict[tuple[bytes, int], dict[int, bytes]] = defaultdict(dict)
    for metadata, cell in cells:
        offset = (number_of(cell) - metadata.sequence) % CELL_NUMBERS
        runs[metadata.stream, offset][metadata.sequence] = cell
    blocks = (
        block
        for run in runs.values()
        for block in Unpacker().blocks(run[sequence] for sequence in sorted(run))
    )
    return list(dict.fromkeys(blocks))


def _frame(device: str, segment: Segment) -> pl.DataFrame:
    values, microseconds = segment.rows()
    names = [
        f"{name} (channel)" if name in ("device", "time") else name for name in segment.channels
    ]
    channels = pl.DataFrame(values, names, orient="row", nan_to_null=True)
    return channels.select(
        pl.lit(device).alias("device"), pl.Series("time", microseconds).cast(TIME), pl.all()
    )
