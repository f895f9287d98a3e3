"""Devices' keys and records, and the results beside them."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from hushfleet.access.certificates import Identity
from hushfleet.errors import IntegrityError, Overloaded, UnknownKey
from hushfleet.records import Kind, Label
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.fleet import Fleet
from hushfleet_cloud.store.tables import devices, events, keys, records, results
from hushfleet_cloud.store.tasks import new_tasks
from hushfleet_protos.reading_pb2 import ReadQuery

PAGE_ROWS = 64
# A key with no records goes after this long. A device that still needs it puts it again.
UNUSED_KEY_S = 30 * 86_400


@dataclass(frozen=True)
class History:
    database: Database
    fleet: Fleet

    def add_key(self, key_id: bytes, signer: Identity, note: bytes, evaluation: bytes) -> None:
        insert = self.database.insert(keys).values(
            id=key_id,
            device=signer.name,
            stored=time.time(),
            certificate=signer.certificate,
            note=note,
            evaluation=evaluation,
        )
        self.database.run(insert.on_conflict_do_nothing())

    def keys_since(self, device: str, since: float) -> int:
        recent = sa.select(sa.func.count()).where(keys.c.device == device, keys.c.stored > since)
        return int(self.database.value(recent))

    def key(self, key_id: bytes, *columns: str) -> Row:
        for row in self.database.run(sa.select(*keys.c[columns]).where(keys.c.id == key_id)):
            return row
        raise UnknownKey(f"key {key_id.hex()} has not been put")

    def add_record(self, label: Label, header: bytes, body: bytes) -> bool:
        """Store it with its task, durably. Return False if that very record is already here."""
        if self.key(label.key_id, "device").device != label.device:
            raise IntegrityError(f"key {label.key_id.hex()} belongs to another device")
        place = {"key_id": label.key_id, "stream": label.stream, "sequence": label.sequence}
        row = {name: getattr(label, name) for name in ("device", "kind", "release", "windows")}
        row |= {"start_time": label.start, "end_time": label.end, "stored": time.time()}
        insert = self.database.insert(records).on_conflict_do_nothing().returning(records.c.id)
        try:
            with self.database.engine.begin() as connection:
                number = connection.scalar(insert, place | row | {"header": header, "body": body})
                if number is not None:
                    connection.execute(self.fleet.contact(label.device, 1))
                    if label.kind is Kind.LATENTS:
                        connection.execute(
                            new_tasks(self.database, label.release, False, records.c.id == number)
                        )
                    return True
        except sa.exc.IntegrityError:
            raise Overloaded(
                f"it lacks release {label.release} until the owner runs `renew`"
            ) from None
        if self.database.value(sa.select(records.c.header).filter_by(**place)) != header:
            raise IntegrityError(f"record {label.sequence} exists, with other contents")
        return False

    def record(self, number: int) -> Row | None:
        return next(iter(self.database.run(sa.select(records).filter_by(id=number))), None)

    def pages(self, device: str, query: ReadQuery) -> Iterator[Sequence[Row]]:
        """A device's records in order of time, each with its reply or its cell as `contents`."""
        select, order = _selection(device, query), (records.c.end_time, records.c.id)
        after: list[sa.ColumnElement[bool]] = []
        while page := self.database.run(select.where(*after).order_by(*order).limit(PAGE_ROWS)):
            yield page
            after = [sa.tuple_(*order) > (page[-1].end_time, page[-1].id)]

    def devices_with_results(self, finished_after: float) -> set[str]:
        fresh = sa.select(results.c.record).where(results.c.finished > finished_after)
        query = sa.select(records.c.device).where(records.c.id.in_(fresh))
        return {row.device for row in self.database.run(query)}

    def erase(self, device: str) -> int:
        count = self._delete(records.c.device == device)
        self.database.run(
            keys.delete().where(keys.c.device == device, ~_in_use()),
            devices.delete().where(devices.c.name == device),
        )
        return count

    def expire(self, before: float | None) -> int:
        """Delete what was stored before a time, if one is given, and keys that nothing needs."""
        count = 0
        if before is not None:
            count = self._delete(records.c.stored < before)
            self.database.run(events.delete().where(events.c.time < before))
        self.database.run(
            keys.delete().where(keys.c.stored < time.time() - UNUSED_KEY_S, ~_in_use())
        )
        return count

    def _delete(self, condition: sa.ColumnElement[bool]) -> int:
        """In small transactions, so that devices are not kept waiting."""
        some = records.c.id.in_(sa.select(records.c.id).where(condition).limit(PAGE_ROWS))
        total = 0
        while True:
            with self.database.engine.begin() as connection:
                deleted = connection.scalars(
                    records.delete().where(some).returning(records.c.device)
                )
                if not (counts := Counter(deleted)):
                    return total
                for name, count in sorted(counts.items()):
                    fewer = devices.update().values(records=devices.c.records - count)
                    connection.execute(fewer.where(devices.c.name == name))
            total += counts.total()


def _in_use() -> sa.Exists:
    return sa.exists().where(records.c.key_id == keys.c.id)


def _selection(device: str, query: ReadQuery) -> sa.Select[*tuple[Any, ...]]:
    kind = Kind.SIGNAL if query.signal else Kind.LATENTS
    select = sa.select(*records.c["id", "key_id", "windows", "end_time", "header"]).where(
        records.c.device == device, records.c.kind == kind
    )
    if query.HasField("start"):
        select = select.where(records.c.end_time >= query.start)
    if query.signal:  # a cell's time is when it was sent, which is any time after its readings
        return select.add_columns(records.c.body.label("contents"), records.c.release)
    if query.HasField("end"):
        # A record that straddles the end is the first to end after it.
        other = records.alias()
        straddling = sa.select(sa.func.min(other.c.end_time)).where(
            other.c.device == device, other.c.kind == kind, other.c.end_time >= query.end
        )
        last = sa.func.coalesce(straddling.scalar_subquery(), query.end)
        select = select.where(records.c.end_time <= last, records.c.start_time < query.end)

    other = results.alias()
    newest = sa.select(sa.func.max(other.c.release)).where(other.c.record == records.c.id)
    chosen = results.c.release == (query.release or newest.scalar_subquery())
    select = select.select_from(
        records.outerjoin(results, (results.c.record == records.c.id) & chosen)
    )
    if query.HasField("finished_after"):
        fresh = sa.select(other.c.record).where(other.c.finished > query.finished_after)
        select = select.where(records.c.id.in_(fresh))
    return select.add_columns(
        results.c.reply.label("contents"), *results.c["release", "failure", "finished"]
    )
