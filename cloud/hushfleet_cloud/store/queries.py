"""Finding the records that a reader asks for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sqlalchemy as sa

from hushfleet.records import STREAM_ID_BYTES, TIME_RESOLUTION_S, RecordKind
from hushfleet.support.errors import Interrupted
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.history import covered_by_erasure
from hushfleet_cloud.store.tables import erasures, keys, records, results
from hushfleet_cloud.store.values import (
    BareHeader,
    EvaluationFailure,
    FailureCode,
    RecordFilter,
    SelectedRecord,
)

Condition: TypeAlias = sa.ColumnElement[bool]
Select: TypeAlias = sa.Select[*tuple[Any, ...]]

PAGE_ROWS = 64


@dataclass(frozen=True)
class Queries:
    _database: Database

    def select(self, device: str, wanted: RecordFilter) -> "RecordSelection":
        return RecordSelection(self._database, device, wanted)

    def devices_with_results(self, finished_after: float) -> set[str]:
        query = sa.select(records.c.device).where(_has_result_after(finished_after))
        return {row.device for row in self._database.run(query)}


class RecordSelection:
    """One device's records that match a filter. They are read a page at a time."""

    def __init__(self, database: Database, device: str, wanted: RecordFilter) -> None:
        self._database = database
        self._device = device
        self._wanted = wanted
        self._kind = wanted.kind
        self._erasure = self._latest_erasure()
        self._numbers: dict[bytes, tuple[int, int]] = {}  # each stream's lowest and highest so far

    def pages(self) -> Iterator[list[SelectedRecord]]:
        """Yield the records in order of their end."""
        place = records.c["id", "key_id", "stream", "sequence"]
        metadata = records.c.release.label("made_under"), *records.c["end_time", "header"]
        select = sa.select(*place, *metadata).where(
            records.c.device == self._device,
            records.c.kind == self._kind,
            *self._not_erased(),
            *self._in_range(),
            *self._ends_in_reach(),
        )
        if self._wanted.finished_after is not None:
            select = select.where(_has_result_after(self._wanted.finished_after))
        if self._kind is RecordKind.LATENTS:
            select = self._with_results(select)
        else:
            select = select.add_columns(records.c.body.label("contents"), records.c.release)
        for page in self._paged(select, order=[records.c.end_time, records.c.id]):
            for row in page:
                stream = row.stream[:STREAM_ID_BYTES]
                lowest, highest = self._numbers.get(stream, (row.sequence, row.sequence))
                self._numbers[stream] = min(lowest, row.sequence), max(highest, row.sequence)
            yield [self._selected(row) for row in page]

    def passed_over(self) -> Iterator[list[BareHeader]]:
        """After `pages`, yield the records outside the range whose numbers lie among those in it.

        Times need not rise with numbers. Without these, a reader would take them for lost records.
        The one before each stream's first shows that none at the start of the range is withheld.
        """
        in_range = self._in_range()
        if not in_range or self._wanted.finished_after is not None:
            return
        own_keys = records.c.key_id.in_(sa.select(keys.c.id).where(keys.c.device == self._device))
        headers = sa.select(*records.c["id", "key_id", "header"])
        outside = headers.where(own_keys, ~sa.and_(*in_range), *self._not_erased())
        for stream, (lowest, highest) in (self._numbers or self._after_last_earlier()).items():
            first = 0 if self._wanted.start is None else lowest - 1
            among = [records.c.stream == stream, records.c.sequence >= first]
            if not self._wanted.following:
                among.append(records.c.sequence < highest)
            for page in self._paged(outside.where(*among), order=[records.c.id]):
                yield [BareHeader(key_id=row.key_id, header=row.header) for row in page]

    def require_whole(self) -> None:
        """Raise if an erasure has begun since this selection was made."""
        if self._latest_erasure() != self._erasure:
            raise Interrupted(
                f"the records of {self._device} were erased while they were being read",
                "Read again, to get what is left.",
            )

    def _after_last_earlier(self) -> dict[bytes, tuple[int, int]]:
        """For a range with no records, return the number that follows the last one before it."""
        if self._wanted.start is None:
            return {}
        earlier = sa.select(records.c.stream, records.c.sequence).where(
            records.c.device == self._device,
            records.c.kind == self._kind,
            records.c.end_time < self._wanted.start,
        )
        last = self._database.first(earlier.order_by(records.c.end_time.desc()).limit(1))
        return {last.stream: (last.sequence + 1, last.sequence + 1)} if last else {}

    def _selected(self, row: Row) -> SelectedRecord:
        finished, failure = 0.0, None
        if self._kind is RecordKind.LATENTS:  # the result's columns are null if it has none yet
            finished = row.finished or 0.0
            if row.failure:
                failure = EvaluationFailure(FailureCode(row.failure), row.failure_detail)
        return SelectedRecord(
            key_id=row.key_id,
            header=row.header,
            made_under=row.made_under,
            contents=row.contents or b"",
            release=row.release or 0,
            finished=finished,
            failure=failure,
        )

    def _latest_erasure(self) -> Row | None:
        extent = sa.select(erasures.c.last_record, erasures.c.stored_until)
        return self._database.first(extent.filter_by(device=self._device))

    def _not_erased(self) -> list[Condition]:
        if not self._erasure:
            return []
        return [~covered_by_erasure(self._erasure.last_record, self._erasure.stored_until)]

    def _in_range(self) -> list[Condition]:
        wanted = self._wanted
        conditions = []
        if wanted.start is not None:
            conditions.append(records.c.end_time >= wanted.start - TIME_RESOLUTION_S)
        # A cell's readings can be any time before its end, so only `start` narrows the signal.
        if wanted.end is not None and self._kind is not RecordKind.SIGNAL:
            conditions.append(records.c.start_time < wanted.end)
        return conditions

    def _ends_in_reach(self) -> list[Condition]:
        """Return a bound on the records' ends, so that the scan of the index by end stops early.

        A record that starts within the range ends no later than the device's longest would.
        """
        if self._wanted.end is None or self._kind is RecordKind.SIGNAL:
            return []
        duration = records.c.end_time - records.c.start_time
        durations = sa.select(duration).filter_by(device=self._device, kind=self._kind)
        longest = self._database.value(durations.order_by(duration.desc()).limit(1)) or 0
        return [records.c.end_time <= self._wanted.end + math.ceil(longest) + 1]

    def _with_results(self, select: Select) -> Select:
        other = results.alias()
        newest = sa.select(sa.func.max(other.c.release)).where(other.c.record == records.c.id)
        chosen = results.c.release == (self._wanted.release or newest.scalar_subquery())
        select = select.outerjoin_from(
            records, results, (results.c.record == records.c.id) & chosen
        )
        reply = results.c.reply if self._wanted.replies else sa.null()
        return select.add_columns(
            reply.label("contents"),
            *results.c["release", "finished", "failure", "failure_detail"],
        )

    def _paged(self, select: Select, *, order: Sequence[sa.Column[Any]]) -> Iterator[Sequence[Row]]:
        """Yield pages that each start after the last row of the one before."""
        after: list[Condition] = []
        while page := self._database.run(select.where(*after).order_by(*order).limit(PAGE_ROWS)):
            yield page
            last = tuple(getattr(page[-1], column.name) for column in order)
            after = [sa.tuple_(*order) > last]


def _has_result_after(cursor: float) -> Condition:
    fresh = results.alias()
    return records.c.id.in_(sa.select(fresh.c.record).where(fresh.c.finished > cursor))
