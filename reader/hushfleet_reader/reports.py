"""Checking downloaded requests and reports, and opening what their devices sealed in them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hushfleet import records
from hushfleet.ml.quality import Quality
from hushfleet.records import RecordHeader, RecordKind, RecordMetadata
from hushfleet.release import Release
from hushfleet.report import Flag, Report, window_dtype
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import Error, IntegrityError
from hushfleet_protos import reading_pb2 as pb
from hushfleet_reader.download import Download, OpenPeriod
from hushfleet_reader.sequences import Sequences

# All that a device of Hushfleet 0.1.0 seals of each window.
_FIRST_FORM = np.dtype([("time", "<f8"), ("anomaly", "<f4")])
_QUALITIES = len(Quality)


@dataclass(frozen=True)
class OpenRecord:
    """A request or a report, with what its device has said of its windows."""

    period: OpenPeriod
    metadata: RecordMetadata
    result: pb.Result
    release: Release  # that the device ran
    report: Report
    reaches: float  # the time of its last window or event, or else the start of its span
    # From a device of Hushfleet 0.1.0, which gives these in place of answers and quality.
    reconstruction_errors: Floats | None = None


def opened(
    download: Download, following: Sequences | None = None, *, with_waiting: bool = False
) -> Iterator[OpenRecord]:
    """Yield each sound record once, and note the others and the gaps in `download.unread`.

    When following, downloads overlap, so a repeat is no fault. And a request that only waits for
    its reply is left out, since it will come again, unless it is wanted `with_waiting`.
    """
    sequences = following or Sequences()
    kinds = [RecordKind.LATENTS, *[RecordKind.REPORT] * download.query.reports]
    for period, result, is_signed in download.opened():
        try:
            header = period.header(result, *kinds, is_signed=is_signed)
            metadata = header.metadata
            if not overlaps(metadata, download.query):
                sequences.add(
                    metadata, reaches=None, too_early=is_too_early(metadata, download.query)
                )
                continue
            if not result.made_under:
                raise IntegrityError(f"record {metadata.sequence} was withheld, but for its header")
            record = _open(period, header, result, download.release(metadata.release))
            sequences.add(metadata, record.reaches)
            awaits_reply = (
                metadata.kind is RecordKind.LATENTS and not download.query.without_replies
            )
            if following and awaits_reply and not (result.release or with_waiting):
                continue
            answered_by = result.release if following and awaits_reply and result.contents else 0
            if not sequences.is_repeat(header, answered_by):
                yield record
            elif not following:
                raise IntegrityError(f"record {metadata.sequence} came twice, and is counted once")
        except Error as error:
            download.note(period.signer.name, error)
    if not following:
        download.unread += sequences.gaps()
    download.complete_until = sequences.complete_until(with_reports=download.query.reports)


def overlaps(metadata: RecordMetadata, query: pb.ReadQuery) -> bool:
    """Whether a record can hold anything in the range. A cell's readings come before it."""
    too_late = query.HasField("end") and not query.signal and metadata.start >= query.end
    return not (too_late or is_too_early(metadata, query))


def is_too_early(metadata: RecordMetadata, query: pb.ReadQuery) -> bool:
    return query.HasField("start") and metadata.end < query.start - records.TIME_RESOLUTION_S


def _open(
    period: OpenPeriod, header: RecordHeader, result: pb.Result, release: Release
) -> OpenRecord:
    metadata = header.metadata
    schema = release.job_config.data
    sealed = result.contents if metadata.kind is RecordKind.REPORT else header.sealed_metadata
    data = records.unwrap(metadata, sealed, period.decrypt)
    errors = None
    if metadata.windows:
        report, errors = _of_first_form(data, metadata, release)
    else:
        report = Report.unpacked(data, metadata.device, schema.channels)
    table = report.windows
    # As lists, since most reports are too short to repay a call to NumPy.
    times = [metadata.start, *table["time"].tolist(), *(event.time for event in report.events)]
    reaches = max(times)
    if not (
        metadata.start <= min(times)
        and (reaches <= metadata.end or len(times) == 1)
        and math.isfinite(sum(times))  # `min` and `max` pass over a NaN
        and max(table["label"].tolist(), default=0) < schema.outputs
        and max(table["quality"].tolist(), default=0) < _QUALITIES
    ):
        raise _mismatch(metadata)
    return OpenRecord(period, metadata, result, release, report, reaches, errors)


def _of_first_form(
    data: bytes, metadata: RecordMetadata, release: Release
) -> tuple[Report, Floats]:
    if len(data) < metadata.windows * _FIRST_FORM.itemsize:
        raise _mismatch(metadata)
    rows = np.frombuffer(data, _FIRST_FORM, metadata.windows)
    table = np.zeros(len(rows), window_dtype(len(release.job_config.data.channels)))
    table["number"] = metadata.first_window + np.arange(len(rows))
    table["time"] = rows["time"]
    table["flags"] = Flag.ALERT.value * (rows["anomaly"] > (release.anomaly_threshold or np.inf))
    return Report(table), rows["anomaly"]


def _mismatch(metadata: RecordMetadata) -> Error:
    return IntegrityError(f"record {metadata.sequence} does not match its own header")
