"""What the cloud has seen of devices and readers, and which replica leads."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from hushfleet.records import RecordKind
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.tables import devices, events, leases, records, results, tasks

_NEW_DEVICE = dict.fromkeys(["attached_until", "release", "backlog", "dropped", "records"], 0) | {
    "protocol": 0,
    "trains": False,
    "acknowledgement": b"",
}
_NAMES_AT_ONCE = 1000


@dataclass(frozen=True)
class Activity:
    database: Database

    def contact(self, device: str, new_records: int = 0, **values: object) -> sa.Executable:
        """A statement that notes a device's call, with what it said of itself."""
        values["last_contact"] = time.time()
        first = _NEW_DEVICE | values | {"name": device, "records": new_records}
        later = values | {"records": devices.c.records + new_records}
        insert = self.database.insert(devices).values(first)
        return insert.on_conflict_do_update(index_elements=["name"], set_=later)

    def note_contact(self, device: str, **values: object) -> None:
        self.database.run(self.contact(device, 0, **values))

    def keep_attached(self, names: Collection[str], until: float) -> None:
        ordered = sorted(names)
        for start in range(0, len(ordered), _NAMES_AT_ONCE):
            some = devices.c.name.in_(ordered[start : start + _NAMES_AT_ONCE])
            values = {"attached_until": until, "last_contact": time.time()}
            self.database.run(devices.update().where(some).values(values))

    def names(self, *, training: bool = False) -> list[str]:
        """All devices, or those that are attached to any replica and have data to train on."""
        able = [devices.c.trains, devices.c.attached_until > time.time()] if training else []
        query = sa.select(devices.c.name).where(*able).order_by(devices.c.name)
        return [row.name for row in self.database.run(query)]

    def status(self) -> list[dict[str, Any]]:
        def by_device(table: sa.Table, *conditions: sa.ColumnElement[bool]) -> dict[str, int]:
            device = sa.select(records.c.device).where(records.c.id == table.c.record)
            each = sa.select(device.scalar_subquery().label("device")).select_from(table)
            rows = each.where(*conditions).subquery()
            query = sa.select(rows.c.device, sa.func.count()).group_by(rows.c.device)
            return {row[0]: row[1] for row in self.database.run(query)}

        waiting, failed = by_device(tasks), by_device(results, results.c.failure > "")
        shown = [c for c in devices.c if c.name not in ("attached_until", "trains")]
        connected = devices.c.attached_until > time.time()
        newest = sa.select(sa.func.max(records.c.end_time)).where(
            records.c.device == devices.c.name, records.c.kind == RecordKind.LATENTS
        )
        query = sa.select(*shown, connected.label("connected"), newest.label("newest"))
        return [
            row._asdict() | {"waiting": waiting.get(row.name), "failed": failed.get(row.name)}
            for row in self.database.run(query.order_by(devices.c.name))
        ]

    def note_event(self, member: str, what: str) -> None:
        now = time.time()
        insert = self.database.insert(events).values(
            hour=int(now // 3600), member=member, what=what, time=now, count=1
        )
        again = {"count": events.c.count + 1}
        self.database.run(
            insert.on_conflict_do_update(index_elements=events.primary_key, set_=again)
        )

    def events(self) -> Sequence[Row]:
        columns = events.c["time", "member", "what", "count"]
        return self.database.run(sa.select(*columns).order_by(events.c.time))

    def lease(self, name: str, holder: str, seconds: float) -> bool:
        """Take or extend a lease, unless another holds it. Zero seconds gives it up."""
        now = time.time()
        values = {"holder": holder, "until": now + seconds}
        free = sa.or_(leases.c.holder == holder, leases.c.until < now)
        insert = self.database.insert(leases).values(name=name, **values)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=values, where=free)
        return bool(self.database.run(upsert.returning(leases.c.name)))
