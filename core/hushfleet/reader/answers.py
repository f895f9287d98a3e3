"""From downloaded replies to data frames."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from hushfleet import records
from hushfleet.arrays import Floats
from hushfleet.errors import Error, IntegrityError
from hushfleet.reader.download import Download
from hushfleet.reader.sequences import Sequences
from hushfleet.release import Release

TIME = pl.Datetime("us", "UTC")
_ANSWERS: dict[str, Any] = {
    "device": pl.String,
    "window": pl.Int64,
    "time": TIME,
    "release": pl.Int64,
}
_DAYS: dict[str, Any] = {"device": pl.String, "day": pl.Date, "release": pl.Int64}


@dataclass(frozen=True)
class _Batch:
    """The windows of one record."""

    label: records.Label
    release: Release  # whose cloud stage answered
    scores: Floats  # [window, class]
    sidecar: records.Sidecar


def by_window(download: Download, following: Sequences | None = None) -> pl.DataFrame:
    """When following, the downloads overlap, so a record that was seen before is no fault."""
    batches, sequences, query = [], following or Sequences(), download.query
    for period, item in download.opened():
        result = item.result
        try:
            header = period.header(result, records.Kind.LATENTS)
            label = header.label
            if not sequences.add(label, result.release if following else 0):
                if following:
                    continue
                raise IntegrityError(f"record {label.sequence} came twice, and is counted once")
            if not result.contents:
                if following and not result.failure:
                    continue  # a later look will bring it
                cause = result.failure or "it is waiting, or this release has not scored it"
                raise Error(f"record {label.sequence} has no answer: {cause}")
            made = download.release(result.release)
            sidecar = records.Sidecar.opened(header, period.secret, made.windows_per_request)
            scores = period.key_for(made).decrypt(result.contents)[0].T[: label.windows]
            batches.append(_Batch(label, made, scores, sidecar))
        except Error as error:
            download.note(period.signer.name, error)
    if not following:
        download.unread += sequences.gaps(from_the_start=not query.HasField("start"))

    runs = itertools.groupby(batches, lambda batch: (batch.label.device, batch.release.version))
    frames = [pl.DataFrame(schema=_ANSWERS), *(_run_frame(list(run)) for _, run in runs)]
    return within(pl.concat(frames, how="diagonal_relaxed"), download)


def by_day(download: Download) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=_DAYS | {"windows": pl.Int64})]
    for period, item in download.opened():
        device, part = period.signer.name, item.sum
        try:
            if not part.reply:
                raise Error(f"{part.records} records have no answer, and are left out of the means")
            if not (abs(part.day) < 2**19 and 0 < part.records < 2**32 and part.windows > 0):
                raise IntegrityError("a day's sum has counts that cannot be right")
            made = download.release(part.release)
            scores = period.key_for(made).decrypt(part.reply)[0].T[: part.windows]
        except Error as error:
            download.note(device, error)
            continue
        row = pl.DataFrame([(device, part.day, made.version)], _DAYS, orient="row")
        count = len(scores) * part.records
        mean = scores.sum(0, keepdims=True) / count
        if made.recipe.data.regression:  # in the label's own units
            mean[0] = made.verdicts(mean)[0][0]
        frames.append(
            row.with_columns(windows=pl.lit(count, pl.Int64), **_scores(made, mean * count))
        )

    grouped = pl.concat(frames, how="diagonal").group_by(*_DAYS, maintain_order=True)
    sums, windows = pl.col("^score.*$"), pl.col("windows").sum()
    return grouped.agg(windows, pl.when(sums.count() > 0).then(sums.sum() / windows))


def times(seconds: Floats) -> pl.Series:
    return pl.Series(np.rint(seconds * 1e6).astype(np.int64)).cast(TIME)


def within(frame: pl.DataFrame, download: Download) -> pl.DataFrame:
    """Whole records come from the cloud. Keep the rows that were asked for."""
    query = download.query
    start, end = times(np.array([query.start, query.end]))
    frame = frame.filter(pl.col("time") >= start) if query.HasField("start") else frame
    return frame.filter(pl.col("time") < end) if query.HasField("end") else frame


def _run_frame(run: list[_Batch]) -> pl.DataFrame:
    made, scores = run[0].release, np.concatenate([batch.scores for batch in run])
    windows = [batch.label.first_window + np.arange(len(batch.scores)) for batch in run]
    anomaly = np.concatenate([batch.sidecar.anomaly for batch in run])
    verdicts = pl.DataFrame(made.verdicts(scores), ["answer", "confidence"], orient="row")
    return verdicts.select(
        device=pl.lit(run[0].label.device),
        window=np.concatenate(windows),
        time=times(np.concatenate([batch.sidecar.times for batch in run])),
        release=pl.lit(made.version, pl.Int64),
        answer="answer",
        confidence="confidence",
        anomaly=anomaly,
        alert=anomaly > (made.anomaly_threshold or np.inf),
        **_scores(made, scores),
    )


def _scores(made: Release, scores: Floats) -> dict[str, pl.Series]:
    names = [f"score:{name}" for name in made.recipe.data.class_names] or ["score"]
    return {name: pl.Series(column) for name, column in zip(names, scores.T, strict=True)}
