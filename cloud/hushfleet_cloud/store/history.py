"""Devices' keys and records, and the results beside them."""

import time
from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet.access.pki.certificates import Identity
from hushfleet.records import RecordHeader, RecordKind, RecordMetadata
from hushfleet.support.errors import IntegrityError, Overloaded, UnknownKey
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.fleet import Activity
from hushfleet_cloud.store.queries import erased
from hushfleet_cloud.store.tables import devices, erasures, events, keys, records
from hushfleet_cloud.store.tasks import new_tasks

_DELETED_AT_ONCE = 64
# A key with no records goes after this long. A device that still needs it puts it again.
UNUSED_KEY_S = 30 * 86_400


@dataclass(frozen=True)
class History:
    database: Database
    fleet: Activity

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

    def add_record(self, header: RecordHeader, signed_header: bytes, body: bytes) -> bool:
        """Store it with its task, durably. Return False if that very record is already here.

        A card that was restored from an older image uses numbers again, for new data. So a record
        whose number is taken by another is kept too.
        """
        metadata = header.metadata
        if self.key(metadata.key_id, "device").device != metadata.device:
            raise IntegrityError(f"key {metadata.key_id.hex()} belongs to another device")
        for stream in (metadata.stream, metadata.stream + header.body_digest):
            place = {"key_id": metadata.key_id, "stream": stream, "sequence": metadata.sequence}
            if self._insert(metadata, place | {"header": signed_header, "body": body}):
                return True
            if self.database.value(sa.select(records.c.header).filter_by(**place)) == signed_header:
                break
        return False

    def _insert(self, metadata: RecordMetadata, contents: dict[str, object]) -> bool:
        """Return False if the record's place is taken."""
        row = {name: getattr(metadata, name) for name in ("device", "kind", "release", "windows")}
        row |= {"start_time": metadata.start, "end_time": metadata.end, "stored": time.time()}
        insert = self.database.insert(records).on_conflict_do_nothing().returning(records.c.id)
        try:
            with self.database.engine.begin() as connection:
                number = connection.scalar(insert, row | contents)
                if number is None:
                    return False
                connection.execute(self.fleet.contact(metadata.device, 1))
                if metadata.kind is RecordKind.LATENTS:
                    connection.execute(
                        new_tasks(self.database, metadata.release, False, records.c.id == number)
                    )
        except sa.exc.IntegrityError:
            raise Overloaded(
                f"it lacks release {metadata.release} until the owner runs `renew`"
            ) from None
        return True

    def record(self, number: int) -> Row | None:
        return next(iter(self.database.run(sa.select(records).filter_by(id=number))), None)

    def now(self) -> float:
        """The time, or the latest record's arrival if a replica with a fast clock stored it."""
        latest = self.database.value(sa.select(sa.func.max(records.c.stored)))
        return max(time.time(), float(latest or 0))

    def erase(self, device: str, stored_until: float, action: int) -> int:
        """Delete what arrived from a device up to a time, and return the number of records."""
        last_record = self.database.value(sa.select(sa.func.max(records.c.id))) or 0
        extent = {"last_record": last_record, "stored_until": stored_until}
        begin = self.database.insert(erasures).values(device=device, action=0, **extent)
        self.database.run(begin.on_conflict_do_update(index_elements=["device"], set_=extent))
        count = self._delete(sa.and_(records.c.device == device, erased(last_record, stored_until)))
        old_keys = keys.delete().where(keys.c.device == device, keys.c.stored <= stored_until)
        has_left = sa.and_(devices.c.records == 0, devices.c.attached_until < time.time())
        self.database.run(
            old_keys.where(~_in_use()),
            devices.delete().where(devices.c.name == device, has_left),
            erasures.update().filter_by(device=device).values(action=action),
        )
        return count

    def erased_through(self) -> int:
        """The number in the owner's ledger of the last erasure that was carried out here."""
        return int(self.database.value(sa.select(sa.func.max(erasures.c.action))) or 0)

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
        some = records.c.id.in_(sa.select(records.c.id).where(condition).limit(_DELETED_AT_ONCE))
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
