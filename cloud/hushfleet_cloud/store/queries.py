"""Finding the records that a reader asks for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sqlalchemy as sa

from hushfleet.records import STREAM_ID_BYTES, TIME_RESOLUTION_S, RecordKind
from hushfleet.support.errors import Interrupted
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.tables import erasures, keys, records, results
from hushfleet_protos.reading_pb2 import ReadQuery

Condition: TypeAlias = sa.ColumnElement[bool]
Select: TypeAlias = sa.Select[*tuple[Any, ...]]

PAGE_ROWS = 64


def erased(last_record: int, stored_until: float) -> Condition:
    """Which of a device's records an erasure covers."""
    return sa.and_(records.c.id <= last_record, records.c.stored <= stored_until)


def devices_with_results(database: Database, finished_after: float) -> set[str]:
    query = sa.select(records.c.device).where(_has_result_after(finished_after))
    return {row.device for row in database.run(query)}


@dataclass
class RecordSelection:
    """One device's records that match a query. They are read a page at a time."""

    database: Database
    device: str
    query: ReadQuery

    def __post_init__(self) -> None:
        self._erasure = self._latest_erasure()
        self._numbers: dict[bytes, tuple[int, int]] = {}  # each stream's lowest and highest so far

    def pages(self) -> Iterator[Sequence[Row]]:
        """The records in order of time, each with its reply or its cell as `contents`."""
        place = records.c["id", "key_id", "stream", "sequence"]
        label = records.c["windows", "start_time", "end_time", "header"]
        select = sa.select(*place, *label).where(*self._of_device(), *self._in_range())
        if self.query.signal:
            select = select.add_columns(records.c.body.label("contents"), records.c.release)
        else:
            select = self._with_replies(select.where(*self._ends_in_reach()))
        for page in self._paged(select):
            for row in page:
                stream = row.stream[:STREAM_ID_BYTES]
                lowest, highest = self._numbers.get(stream, (row.sequence, row.sequence))
                self._numbers[stream] = min(lowest, row.sequence), max(highest, row.sequence)
            yield page

    def passed_over(self) -> Iterator[Sequence[Row]]:
        """After `pages`: the headers of records outside the range whose numbers lie among theirs.

        Times need not rise with numbers. Without these, a reader would take them for lost records.
        """
        if not (in_range := self._in_range()) or self.query.HasField("finished_after"):
            return
        own_keys = records.c.key_id.in_(sa.select(keys.c.id).where(keys.c.device == self.device))
        headers = sa.select(*records.c["id", "key_id", "header"])
        outside = headers.where(own_keys, ~sa.and_(*in_range), *self._not_erased())
        for stream, (lowest, highest) in self._numbers.items():
            among = [records.c.stream == stream, records.c.sequence > lowest]
            if self.query.HasField("end"):  # a reader who follows will go on to later numbers
                among.append(records.c.sequence < highest)
            yield from self._paged(outside.where(*among), [records.c.id])

    def require_whole(self) -> None:
        """Raise if an erasure has begun since this selection was made."""
        if self._latest_erasure() != self._erasure:
            raise Interrupted(
                f"the records of {self.device} were erased while they were being read",
                "Read again, to get what is left.",
            )

    def _latest_erasure(self) -> tuple[int, float] | None:
        extent = sa.select(*erasures.c["last_record", "stored_until"]).filter_by(device=self.device)
        return next(((row[0], row[1]) for row in self.database.run(extent)), None)

    def _of_device(self) -> list[Condition]:
        return [records.c.device == self.device, records.c.kind == self._kind, *self._not_erased()]

    @property
    def _kind(self) -> RecordKind:
        return RecordKind.SIGNAL if self.query.signal else RecordKind.LATENTS

    def _not_erased(self) -> list[Condition]:
        return [~erased(*self._erasure)] if self._erasure else []

    def _in_range(self) -> list[Condition]:
        """A cell's readings can be any time before its end, so only `start` narrows the signal."""
        query, conditions = self.query, []
        if query.HasField("start"):
            conditions.append(records.c.end_time >= query.start - TIME_RESOLUTION_S)
        if query.HasField("end") and not query.signal:
            conditions.append(records.c.start_time < query.end)
        return conditions

    def _ends_in_reach(self) -> list[Condition]:
        """Where to stop in the index, which is by end: a longest record past the range's end."""
        if not self.query.HasField("end"):
            return []
        duration = records.c.end_time - records.c.start_time
        durations = sa.select(duration).filter_by(device=self.device, kind=self._kind)
        longest = self.database.value(durations.order_by(duration.desc()).limit(1)) or 0
        return [records.c.end_time <= self.query.end + math.ceil(longest) + 1]

    def _with_replies(self, select: Select) -> Select:
        other = results.alias()
        newest = sa.select(sa.func.max(other.c.release)).where(other.c.record == records.c.id)
        chosen = results.c.release == (self.query.release or newest.scalar_subquery())
        select = select.outerjoin_from(
            records, results, (results.c.record == records.c.id) & chosen
        )
        if self.query.HasField("finished_after"):
            select = select.where(_has_result_after(self.query.finished_after))
        return select.add_columns(
            results.c.reply.label("contents"), *results.c["release", "failure", "finished"]
        )

    def _paged(
        self, select: Select, order: Sequence[sa.Column[Any]] = (records.c.end_time, records.c.id)
    ) -> Iterator[Sequence[Row]]:
        after: list[Condition] = []
        while page := self.database.run(select.where(*after).order_by(*order).limit(PAGE_ROWS)):
            yield page
            last = tuple(getattr(page[-1], column.name) for column in order)
            after = [sa.tuple_(*order) > last]


def _has_result_after(cursor: float) -> Condition:
    fresh = results.alias()
    return records.c.id.in_(sa.select(fresh.c.record).where(fresh.c.finished > cursor))
