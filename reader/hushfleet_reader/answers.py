"""From downloaded replies to data frames."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hushfleet import records
from hushfleet.ckks.client.plausibility import ReplyLimits
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.release import Release
from hushfleet.support.arrays import Floats
from hushfleet.support.errors import Error, IntegrityError
from hushfleet_protos import reading_pb2 as pb
from hushfleet_reader.download import Download, OpenPeriod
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
    decrypted = []
    sequences = following or Sequences()
    query = download.query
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
                decrypted.append(_decrypted(download, period, header, result))
            elif not following:
                raise IntegrityError(f"record {metadata.sequence} came twice, and is counted once")
        except Error as error:
            download.note(period.signer.name, error)
    if not following:
        download.unread += sequences.gaps(from_the_start=wants_everything(query))

    runs = itertools.groupby(
        decrypted, lambda record: (record.metadata.device, record.release.version)
    )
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
    sums = pl.col("^score.*$")
    windows = pl.col("windows").sum()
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


def decrypt_scores(key: SecretKey, release: Release, reply: bytes, addends: int = 1) -> Floats:
    """Return [window, score] from a reply, or from the sum of several."""
    limits = ReplyLimits.of_release(release.plan, addends=addends)
    return np.transpose(key.decrypt(reply, limits=limits)[0])


def of_scores(release: Release, scores: Floats, anomaly: Floats) -> pl.DataFrame:
    """Return a row for each window: the release, the answer, the anomaly score and the scores."""
    answers = pl.DataFrame(release.verdicts(scores), ["answer", "confidence"], orient="row")
    return answers.select(
        release=pl.lit(release.version, pl.Int64),
        answer="answer",
        confidence="confidence",
        anomaly=anomaly,
        alert=anomaly > (release.anomaly_threshold or np.inf),
        **_score_columns(release, scores),
    )


def _decrypted(
    download: Download, period: OpenPeriod, header: records.RecordHeader, result: pb.Result
) -> _DecryptedRecord:
    release = download.release(result.release)
    sealed = records.SealedMetadata.opened(header, period.secret, release.windows_per_request)
    scores = decrypt_scores(period.key_for(release), release, result.contents)
    return _DecryptedRecord(
        metadata=header.metadata,
        release=release,
        scores=scores[: header.metadata.windows],
        sealed_metadata=sealed,
    )


def _totals_of_sum(download: Download, period: OpenPeriod, part: pb.Sum) -> pl.DataFrame:
    if not part.reply:
        raise Error(f"{part.records} records have no answer, and are left out of the means")
    if not (abs(part.day) < 2**19 and 0 < part.records < 2**32 and part.windows > 0):
        raise IntegrityError("a day's sum has counts that cannot be right")
    release = download.release(part.release)
    key = period.key_for(release)
    scores = decrypt_scores(key, release, part.reply, addends=part.records)[: part.windows]
    return _totals(period.signer.name, part.day, release, len(scores) * part.records, scores.sum(0))


def _totals_of_record(
    download: Download, period: OpenPeriod, result: pb.Result
) -> Iterator[pl.DataFrame]:
    """Yield the totals by day of a record that crosses midnight, or an end of the range."""
    record = _decrypted(download, period, period.header(result, records.RecordKind.LATENTS), result)
    windows = pl.DataFrame({"time": times(record.sealed_metadata.times)}).with_row_index()
    days = within(windows, download.query).group_by(pl.col("time").dt.epoch("d")).agg("index")
    for day, chosen in days.iter_rows():
        total = record.scores[chosen].sum(0)
        yield _totals(period.signer.name, day, record.release, len(chosen), total)


def _totals(device: str, day: int, release: Release, windows: int, total: Floats) -> pl.DataFrame:
    """One row, with the sum of some windows' scores."""
    mean = total[None] / windows
    if release.job_config.data.regression:  # in the label's own units
        mean[0] = release.verdicts(mean)[0][0]
    row = pl.DataFrame([(device, day, release.version)], _DAYS, orient="row")
    return row.with_columns(
        windows=pl.lit(windows, pl.Int64), **_score_columns(release, mean * windows)
    )


def times(seconds: Floats) -> pl.Series:
    """Turn seconds since 1970 into UTC datetimes."""
    return pl.Series(np.rint(seconds * 1e6).astype(np.int64)).cast(TIME)


def within(frame: pl.DataFrame, query: pb.ReadQuery) -> pl.DataFrame:
    """Keep the rows in the query's range of times, since the cloud sends whole records."""
    start, end = times(np.array([query.start, query.end]))
    frame = frame.filter(pl.col("time") >= start) if query.HasField("start") else frame
    return frame.filter(pl.col("time") < end) if query.HasField("end") else frame


def _run_frame(run: list[_DecryptedRecord]) -> pl.DataFrame:
    """Return the rows of consecutive records that share a device and a release."""
    scores = np.concatenate([record.scores for record in run])
    anomaly = np.concatenate([record.sealed_metadata.anomaly for record in run])
    seconds = np.concatenate([record.sealed_metadata.times for record in run])
    windows = [record.metadata.first_window + np.arange(len(record.scores)) for record in run]
    return of_scores(run[0].release, scores, anomaly).select(
        pl.lit(run[0].metadata.device).alias("device"),
        pl.Series("window", np.concatenate(windows)),
        times(seconds).alias("time"),
        pl.all(),
    )


def _score_columns(release: Release, scores: Floats) -> dict[str, pl.Series]:
    names = [f"score:{name}" for name in release.job_config.data.class_names] or ["score"]
    return {name: pl.Series(column) for name, column in zip(names, scores.T, strict=True)}
