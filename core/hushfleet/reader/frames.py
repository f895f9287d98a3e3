"""`hf.Reader`: what a reader's key opens, as Polars data frames."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import replace

from hushfleet import files
from hushfleet.access.bundles import ReaderBundle
from hushfleet.access.credentials import Address
from hushfleet.arrays import Floats
from hushfleet.errors import AccessDenied, InputError, Unreachable
from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet.reader import answers
from hushfleet.reader.session import Session, Unread
from hushfleet.release import Release
from hushfleet_protos.reading_pb2 import ReadQuery, StatusQuery

FOLLOW_S = 2.0
# Replicas' clocks and commits are not in step, so each look reaches back this far.
_OVERLAP_S = 10.0
_TIME = pl.Datetime("us", "UTC")
_ANSWERS: dict[str, Any] = {
    "device": pl.String,
    "window": pl.Int64,
    "time": _TIME,
    "release": pl.Int64,
}

log = logging.getLogger(__name__)


class Reader:
    """Reads with a bundle from `hushfleet grant`, and keeps that file's keys up to date.

    Times without a zone are UTC. After each call, `unread` lists what was denied, missing or
    unsound. If the key opens nothing that was asked for, the call raises AccessDenied.
    """

    def __init__(self, bundle: Path | str, *, cloud: str | None = None) -> None:
        self._path, self._bundle = Path(bundle), ReaderBundle.load(bundle)
        self._address = Address.parse(cloud) if cloud else None
        self.unread: list[Unread] = []

    def answers(
        self,
        devices: Sequence[str] = (),
        start: datetime | None = None,
        end: datetime | None = None,
        release: int | None = None,
    ) -> pl.DataFrame:
        """A row for each window from `start` up to `end`, by the newest release that scored it."""
        with self._session() as session:
            batches = answers.fetch(session, _query(devices, start, end, release))
        return _between(self._checked(_answer_frame(batches)), start, end)

    def follow(
        self, devices: Sequence[str] = (), start: datetime | None = None
    ) -> Iterator[pl.DataFrame]:
        """The answers so far, and then new ones as they come. It waits out a cloud that is away."""
        query, seen = _query(devices, start, None, None), dict[object, float]()
        began = time.monotonic()
        for turn in itertools.count(1):
            try:
                with self._session() as session:
                    batches = answers.fetch(session, query)
            except Unreachable:
                if turn == 1:
                    raise
                batches = []
            fresh = [b for b in batches if (b.label, b.release.version) not in seen]
            seen |= {(b.label, b.release.version): b.finished for b in fresh}
            query.finished_after = max(seen.values(), default=0) - _OVERLAP_S
            seen = {key: at for key, at in seen.items() if at > query.finished_after}
            frame = _between(_answer_frame(fresh), start, None)
            yield self._checked(frame) if turn == 1 else frame
            # On a fixed beat, so that the cloud cannot time what was done with the values.
            time.sleep(FOLLOW_S - (time.monotonic() - began) % FOLLOW_S)

    def daily(
        self,
        devices: Sequence[str] = (),
        start: datetime | None = None,
        end: datetime | None = None,
        release: int | None = None,
    ) -> pl.DataFrame:
        """Mean scores for each device, UTC day and release. The cloud does most of the adding."""
        with self._session() as session:
            totals = answers.fetch_totals(session, _query(devices, start, end, release))
        keys = {"device": pl.String, "day": pl.Date, "release": pl.Int64}
        rows = (
            pl.DataFrame([(t.device, t.day, t.release.version)], keys, orient="row").with_columns(
                windows=pl.lit(t.windows, pl.Int64), **_score_columns(t.release, t.scores[None])
            )
            for t in totals
        )
        empty = pl.DataFrame(schema=keys | {"windows": pl.Int64})
        grouped = pl.concat([empty, *rows], how="diagonal").group_by(*keys, maintain_order=True)
        scores = pl.col("^score.*$")
        mean = pl.when(scores.count() > 0).then(scores.sum() / pl.col("windows").sum())
        return self._checked(grouped.agg(pl.col("windows").sum(), mean))

    def fleet(self) -> pl.DataFrame:
        """The cloud's word on each device."""
        with self._session() as session:
            status = session.cloud.reading.GetStatus(StatusQuery(), timeout=CALL_TIMEOUT_S)
        counts = ["release", "backlog", "dropped", "records", "waiting", "failed"]
        schema = {"name": pl.String, "connected": pl.Boolean, "last_contact": pl.Float64}
        schema |= dict.fromkeys(counts, pl.Int64)
        rows = [[getattr(device, name) for name in schema] for device in status.devices]
        frame = pl.DataFrame(rows, schema, orient="row").rename({"name": "device"})
        return frame.with_columns((pl.col("last_contact") * 1e6).cast(pl.Int64).cast(_TIME))

    def newest_release(self) -> Release | None:
        with self._session() as session:
            version = session.cloud.reading.GetStatus(StatusQuery(), timeout=CALL_TIMEOUT_S).release
            return session.release(version) if version else None

    @contextmanager
    def _session(self) -> Iterator[Session]:
        credentials = self._bundle.credentials
        with Link(replace(credentials, cloud=self._address or credentials.cloud)) as cloud:
            session = Session(cloud, self._bundle)
            self.unread = session.unread
            if session.bundle != self._bundle:
                self._bundle = session.bundle
                try:
                    files.write(self._path.resolve(), self._bundle.to_bytes(), replace=True)
                except InputError as error:
                    log.warning("the renewed bundle is used, but not saved: %s", error)
            yield session

    def _checked(self, frame: pl.DataFrame) -> pl.DataFrame:
        causes = [item.cause for item in self.unread]
        if frame.is_empty() and causes and all(isinstance(c, AccessDenied) for c in causes):
            raise AccessDenied(f"access to {self.unread[0].device} is denied: {causes[0]}")
        return frame


def _query(
    devices: Sequence[str], start: datetime | None, end: datetime | None, release: int | None
) -> ReadQuery:
    start_s, end_s = (_aware(moment).timestamp() if moment else None for moment in (start, end))
    names = [devices] if isinstance(devices, str) else devices
    return ReadQuery(devices=names, start=start_s, end=end_s, release=release or 0)


def _aware(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _between(frame: pl.DataFrame, start: datetime | None, end: datetime | None) -> pl.DataFrame:
    frame = frame.filter(pl.col("time") >= _aware(start)) if start else frame
    return frame.filter(pl.col("time") < _aware(end)) if end else frame


def _answer_frame(batches: list[answers.Batch]) -> pl.DataFrame:
    runs = itertools.groupby(batches, lambda batch: (batch.label.device, batch.release.version))
    frames = [_run_frame(list(run)) for _, run in runs]
    return pl.concat([pl.DataFrame(schema=_ANSWERS), *frames], how="diagonal_relaxed")


def _run_frame(run: list[answers.Batch]) -> pl.DataFrame:
    made, scores = run[0].release, np.concatenate([batch.scores for batch in run])
    windows = [batch.label.first_window + np.arange(len(batch.scores)) for batch in run]
    times = np.concatenate([batch.sidecar.times for batch in run])
    anomaly = np.concatenate([batch.sidecar.anomaly for batch in run])
    verdicts = pl.DataFrame(made.verdicts(scores), ["answer", "confidence"], orient="row")
    return verdicts.select(
        device=pl.lit(run[0].label.device),
        window=np.concatenate(windows),
        time=pl.Series(np.rint(times * 1e6).astype(np.int64)).cast(_TIME),
        release=pl.lit(made.version, pl.Int64),
        answer="answer",
        confidence="confidence",
        anomaly=anomaly,
        **_score_columns(made, scores),
    )


def _score_columns(made: Release, scores: Floats) -> dict[str, pl.Series]:
    names = [f"score:{name}" for name in made.recipe.data.class_names] or ["score"]
    return {name: pl.Series(column) for name, column in zip(names, scores.T, strict=True)}
