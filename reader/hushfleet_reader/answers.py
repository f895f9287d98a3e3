"""From downloaded replies to data frames."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hushfleet import records
from hushfleet.ckks.client.plausibility import ReplyLimits
from hushfleet.release import Release
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import Error, IntegrityError
from hushfleet_protos import reading_pb2 as pb
from hushfleet_reader.download import Download, Opened
from hushfleet_reader.sequences import Sequences

TIME = pl.Datetime("us", "UTC")
_ANSWERS: dict[str, Any] = {
    "device": pl.String,
    "window": pl.Int64,
    "time": TIME,
    "release": pl.Int64,
}
_DAYS: dict[str, Any] = {"device": pl.String, "day": pl.Date, "release": pl.Int64}


@dataclass(frozen=True)
class _DecryptedRecord:
    """The windows of one record."""

    metadata: records.RecordMetadata
    release: Release  # whose cloud stage answered
    scores: Floats  # [window, class]
    sealed_metadata: records.SealedMetadata


def by_window(download: Download, following: Sequences | None = None) -> pl.DataFrame:
    """A row for each window. When following, downloads overlap, so a repeat is no fault."""
    batches, sequences, query = [], following or Sequences(), download.query
    for period, item in download.opened():
        result = item.result
        try:
            header = period.header(result, records.RecordKind.LATENTS)
            metadata = header.metadata
            sequences.add(metadata)
            if not result.contents:
                will_come_later = following and not result.failure
                if will_come_later or not overlaps(metadata, query):
                    continue
                cause = result.failure or "it is waiting, or this release has not scored it"
                raise Error(f"record {metadata.sequence} has no answer: {cause}")
            if not sequences.is_repeat(header, result.release if following else 0):
                batches.append(_decrypted(download, period, header, result))
            elif not following:
                raise IntegrityError(f"record {metadata.sequence} came twice, and is counted once")
        except Error as error:
            download.note(period.signer.name, error)
    if not following:
        download.unread += sequences.gaps(from_the_start=wants_everything(query))

    runs = itertools.groupby(batches, lambda batch: (batch.metadata.device, batch.release.version))
    frames = [pl.DataFrame(schema=_ANSWERS), *(_run_frame(list(run)) for _, run in runs)]
    return within(pl.concat(frames, how="diagonal_relaxed"), query)


def by_day(download: Download) -> pl.DataFrame:
    """Mean scores for each device, day and release, from the cloud's sums and single records."""
    frames = [pl.DataFrame(schema=_DAYS | {"windows": pl.Int64})]
    for period, item in download.opened():
        try:
            if item.HasField("sum"):
                frames.append(_totals_of_sum(download, period, item.sum))
            else:
                frames += _totals_of_record(download, period, item.result)
        except Error as error:
            download.note(period.signer.name, error)

    grouped = pl.concat(frames, how="diagonal").group_by(*_DAYS, maintain_order=True)
    sums, windows = pl.col("^score.*$"), pl.col("windows").sum()
    means = grouped.agg(windows, pl.when(sums.count() > 0).then(sums.sum() / windows))
    return means.sort(pl.col("device").rle_id(), "day", "release")


def wants_everything(query: pb.ReadQuery) -> bool:
    """Whether each stream's first record must be among those sent. Times need not rise."""
    return not (query.HasField("start") or (query.HasField("end") and not query.signal))


def overlaps(metadata: records.RecordMetadata, query: pb.ReadQuery) -> bool:
    """Whether a record can hold anything in the range. A cell's readings come before it."""
    too_early = query.HasField("start") and metadata.end < query.start - records.TIME_RESOLUTION_S
    too_late = query.HasField("end") and not query.signal and metadata.start >= query.end
    return not (too_early or too_late)


def _decrypted(
    download: Download, period: Opened, header: records.RecordHeader, result: pb.Result
) -> _DecryptedRecord:
    made = download.release(result.release)
    sealed_metadata = records.SealedMetadata.opened(header, period.secret, made.windows_per_request)
    limits = ReplyLimits.of_release(made.plan)
    scores = period.key_for(made).decrypt(result.contents, limits=limits)[0].T
    scores = scores[: header.metadata.windows]
    return _DecryptedRecord(header.metadata, made, scores, sealed_metadata)


def _totals_of_sum(download: Download, period: Opened, part: pb.Sum) -> pl.DataFrame:
    if not part.reply:
        raise Error(f"{part.records} records have no answer, and are left out of the means")
    if not (abs(part.day) < 2**19 and 0 < part.records < 2**32 and part.windows > 0):
        raise IntegrityError("a day's sum has counts that cannot be right")
    made = download.release(part.release)
    limits = ReplyLimits.of_release(made.plan, addends=part.records)
    scores = period.key_for(made).decrypt(part.reply, limits=limits)[0].T[: part.windows]
    return _totals(period.signer.name, part.day, made, len(scores) * part.records, scores.sum(0))


def _totals_of_record(
    download: Download, period: Opened, result: pb.Result
) -> Iterator[pl.DataFrame]:
    """For a record that crosses midnight or an end of the range, window by window."""
    batch = _decrypted(download, period, period.header(result, records.RecordKind.LATENTS), result)
    windows = pl.DataFrame({"time": times(batch.sealed_metadata.times)}).with_row_index()
    days = within(windows, download.query).group_by(pl.col("time").dt.epoch("d")).agg("index")
    for day, chosen in days.iter_rows():
        total = batch.scores[chosen].sum(0)
        yield _totals(period.signer.name, day, batch.release, len(chosen), total)


def _totals(device: str, day: int, made: Release, windows: int, total: Floats) -> pl.DataFrame:
    """One row, with the sum of some windows' scores."""
    mean = total[None] / windows
    if made.job_config.data.regression:  # in the label's own units
        mean[0] = made.verdicts(mean)[0][0]
    row = pl.DataFrame([(device, day, made.version)], _DAYS, orient="row")
    return row.with_columns(windows=pl.lit(windows, pl.Int64), **_scores(made, mean * windows))


def times(seconds: Floats) -> pl.Series:
    return pl.Series(np.rint(seconds * 1e6).astype(np.int64)).cast(TIME)


def within(frame: pl.DataFrame, query: pb.ReadQuery) -> pl.DataFrame:
    """Whole records come from the cloud. Keep the rows that were asked for."""
    start, end = times(np.array([query.start, query.end]))
    frame = frame.filter(pl.col("time") >= start) if query.HasField("start") else frame
    return frame.filter(pl.col("time") < end) if query.HasField("end") else frame


def _run_frame(run: list[_DecryptedRecord]) -> pl.DataFrame:
    made, scores = run[0].release, np.concatenate([batch.scores for batch in run])
    windows = [batch.metadata.first_window + np.arange(len(batch.scores)) for batch in run]
    anomaly = np.concatenate([batch.sealed_metadata.anomaly for batch in run])
    verdicts = pl.DataFrame(made.verdicts(scores), ["answer", "confidence"], orient="row")
    return verdicts.select(
        device=pl.lit(run[0].metadata.device),
        window=np.concatenate(windows),
        time=times(np.concatenate([batch.sealed_metadata.times for batch in run])),
        release=pl.lit(made.version, pl.Int64),
        answer="answer",
        confidence="confidence",
        anomaly=anomaly,
        alert=anomaly > (made.anomaly_threshold or np.inf),
        **_scores(made, scores),
    )


def _scores(made: Release, scores: Floats) -> dict[str, pl.Series]:
    names = [f"score:{name}" for name in made.job_config.data.class_names] or ["score"]
    return {name: pl.Series(column) for name, column in zip(names, scores.T, strict=True)}
