"""From downloaded archive cells to the signal."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl

from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.codecs.cells import CELL_NUMBERS, Unpacker, number_of
from hushfleet.codecs.segments import Segment
from hushfleet.support.errors import Error
from hushfleet_protos.reading_pb2 import ReadQuery
from hushfleet_reader.answers import TIME, within
from hushfleet_reader.download import Download
from hushfleet_reader.reports import overlaps
from hushfleet_reader.sequences import Sequences

Cell = tuple[records.RecordMetadata, bytes]

_MOMENT = "%Y-%m-%dT%H:%M:%SZ"


def opened_cells(download: Download, sequences: Sequences) -> dict[str, list[Cell]]:
    """Check and decrypt each device's cells, and add their numbers to `sequences`."""
    cells = defaultdict[str, list[Cell]](list)
    for period, result, is_signed in download.opened():
        try:
            metadata = period.header(
                result, records.RecordKind.SIGNAL, is_signed=is_signed
            ).metadata
            in_range = overlaps(metadata, download.query)
            if result.contents or in_range:
                cell = records.unwrap(metadata, result.contents, period.decrypt)
                cells[metadata.device].append((metadata, cell))
        except Error as error:
            download.note(period.signer.name, error)
            continue
        sequences.add(
            metadata, reaches=metadata.start if in_range else None, too_early=not in_range
        )
    return cells


def by_row(download: Download) -> pl.DataFrame:
    """A row for each reading: the device, the time, and a column for each channel."""
    query = download.query
    sequences = Sequences()
    cells = opened_cells(download, sequences)
    download.unread += sequences.gaps()

    frames = [pl.DataFrame(schema={"device": pl.String, "time": TIME})]
    for device, own in cells.items():
        try:
            streams = blocks_of(own)
            if not any(streams):
                raise Error(
                    f"its {len(own)} cells hold no whole stretch of signal yet",
                    "A device sends its signal a cell at a time, for as long as its agent runs.",
                )
            for blocks in streams:
                segments = segments_of(blocks, download, device)
                whole = [_frame(device, segment) for segment in segments]
                frames += [within(frame, query) for frame in whole]
                for loss in _losses(segments, whole, query):
                    download.note(device, loss)
        except Error as error:
            download.note(device, error)
    return pl.concat(frames, how="diagonal")


def blocks_of(cells: Iterable[Cell]) -> list[list[bytes]]:
    """Return each stream's blocks. Unpack each run of the agent by itself.

    A card that was restored from an older image uses record numbers again, and sends again the
    blocks that the image held. Within one run, a cell's own number keeps step with its record's.
    """
    runs: dict[tuple[bytes, int], dict[int, bytes]] = defaultdict(dict)
    for metadata, cell in cells:
        offset = (number_of(cell) - metadata.sequence) % CELL_NUMBERS
        runs[metadata.stream, offset][metadata.sequence] = cell
    streams = defaultdict[bytes, list[bytes]](list)
    for (stream, _), run in runs.items():
        streams[stream] += Unpacker().blocks(run[sequence] for sequence in sorted(run))
    return list(streams.values())


def segments_of(blocks: list[bytes], download: Download, device: str) -> list[Segment]:
    """Return each segment once. Those that waited through a restart are sealed a second time."""
    unseal = functools.cache(functools.partial(envelope.unseal_any, keys=download.keys))
    bare = []
    for block in blocks:
        if not records.SealedSegment.is_kind_of(block):
            bare.append(block)
            continue
        try:
            sealed = records.SealedSegment.from_bytes(block)
            bare.append(sealed.opened(unseal(sealed.wrapped_key)))
        except Error as error:  # as when the signal policy has changed since
            download.note(device, error)
    return [Segment.from_bytes(block) for block in dict.fromkeys(bare)]


def _losses(
    segments: list[Segment], frames: list[pl.DataFrame], query: ReadQuery
) -> Iterator[Error]:
    """Yield an error for each place in the query's range where a segment's number is left out."""
    times = {s.number: f["time"] for s, f in zip(segments, frames, strict=True)}
    numbers = sorted(number for number in times if number is not None)
    hint = "The device lost power or its sensor, its spool was full, or cells are missing."
    # The first segments of an old archive have no numbers.
    if numbers and numbers[0] > 0 and None not in times and not query.HasField("start"):
        yield Error(f"signal is missing before {times[numbers[0]][0]:{_MOMENT}}", hint)
    for earlier, later in itertools.pairwise(numbers):
        start, end = times[earlier][-1], times[later][0]
        # After a power cut, a broker may have sent all that the device had missed.
        seamless = start < end <= start + 1.5 * (start - times[earlier].tail(2)[0])
        too_early = query.HasField("start") and end.timestamp() <= query.start
        too_late = query.HasField("end") and start.timestamp() >= query.end
        if later > earlier + 1 and not (seamless or too_early or too_late):
            yield Error(f"signal is missing between {start:{_MOMENT}} and {end:{_MOMENT}}", hint)


def _frame(device: str, segment: Segment) -> pl.DataFrame:
    values, microseconds = segment.rows()
    names = [
        f"{name} (channel)" if name in ("device", "time") else name for name in segment.channels
    ]
    channels = pl.DataFrame(values, names, orient="row", nan_to_null=True)
    return channels.select(
        pl.lit(device).alias("device"), pl.Series("time", microseconds).cast(TIME), pl.all()
    )
