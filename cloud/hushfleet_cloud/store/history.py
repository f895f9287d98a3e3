"""Devices' keys and records: storing them, erasing them, and letting them expire."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from hushfleet.access.pki.certificates import Identity
from hushfleet.records import RecordHeader, RecordKind, RecordMetadata
from hushfleet.support.clock import Clock
from hushfleet.support.errors import IntegrityError, Overloaded, UnknownKey
from hushfleet_cloud.store.activity import contact_statement
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.tables import devices, erasures, events, keys, records, results
from hushfleet_cloud.store.tasks import next_finish_time, queue_statement
from hushfleet_cloud.store.values import DeviceKey, StoredRecord

_DELETED_AT_ONCE = 64
_NO_REPLY = {"seconds": 0, "failure": "", "failure_detail": "", "reply": b""}
# A key with no records goes after this long. A device that still needs it puts it again.
UNUSED_KEY_S = 30 * 86_400


def covered_by_erasure(last_record: int, stored_until: float) -> sa.ColumnElement[bool]:
    """Return the condition that an erasure of this extent covers one of its device's records."""
    return sa.and_(records.c.id <= last_record, records.c.stored <= stored_until)


@dataclass(frozen=True)
class History:
    _database: Database
    _clock: Clock

    def add_key(
        self, key_id: bytes, signer: Identity, wrapped_keys: bytes, evaluation_keys: bytes
    ) -> None:
        insert = self._database.insert(keys).values(
            id=key_id,
            device=signer.name,
            stored=self._clock.now(),
            certificate=signer.certificate,
            note=wrapped_keys,
            evaluation=evaluation_keys,
        )
        self._database.run(insert.on_conflict_do_nothing())

    def keys_since(self, device: str, since: float) -> int:
        """Count the keys that a device has put since a time."""
        recent = sa.select(sa.func.count()).where(keys.c.device == device, keys.c.stored > since)
        return int(self._database.value(recent))

    def key(self, key_id: bytes) -> DeviceKey:
        row = self._key_row(key_id, keys.c.device, keys.c.certificate, keys.c.note)
        return DeviceKey(device=row.device, certificate=row.certificate, wrapped_keys=row.note)

    def key_holder(self, key_id: bytes) -> str:
        """Return the name of the device that put a key."""
        return str(self._key_row(key_id, keys.c.device).device)

    def evaluation_keys(self, key_id: bytes) -> bytes:
        return bytes(self._key_row(key_id, keys.c.evaluation).evaluation)

    def _key_row(self, key_id: bytes, *columns: sa.Column[Any]) -> Row:
        row = self._database.first(sa.select(*columns).where(keys.c.id == key_id))
        if row is None:
            raise UnknownKey(f"key {key_id.hex()} has not been put")
        return row

    def add_record(self, header: RecordHeader, signed_header: bytes, body: bytes) -> bool:
        """Store a record and its task, durably. Return False if that very record is already here.

        A card that was restored from an older image uses numbers again, for new data. So a record
        whose number is taken by another is kept too.
        """
        metadata = header.metadata
        if self.key_holder(metadata.key_id) != metadata.device:
            raise IntegrityError(f"key {metadata.key_id.hex()} belongs to another device")
        for stream in (metadata.stream, metadata.stream + header.body_digest):
            place = {"key_id": metadata.key_id, "stream": stream, "sequence": metadata.sequence}
            if self._insert(metadata, place | {"header": signed_header, "body": body}):
                return True
            if (
                self._database.value(sa.select(records.c.header).filter_by(**place))
                == signed_header
            ):
                break
        return False

    def _insert(self, metadata: RecordMetadata, contents: dict[str, object]) -> bool:
        """Insert a record and its task. Return False if the record's place is taken."""
        now = self._clock.now()
        row = {
            "device": metadata.device,
            "kind": metadata.kind,
            "release": metadata.release,
            "windows": metadata.windows,
            "start_time": metadata.start,
            "end_time": metadata.end,
            "stored": now,
        }
        insert = self._database.insert(records).on_conflict_do_nothing().returning(records.c.id)
        try:
            with self._database.engine.begin() as connection:
                number = connection.scalar(insert, row | contents)
                if number is None:
                    return False
                connection.execute(
                    contact_statement(self._database, metadata.device, now, new_records=1)
                )
                if metadata.kind is RecordKind.LATENTS:
                    this = sa.select(records.c.id, records.c.release).filter_by(id=number)
                    connection.execute(queue_statement(self._database, this))
                elif metadata.kind is RecordKind.REPORT:
                    # It needs no worker. An empty result gives it its place for those who follow.
                    finished = next_finish_time(self._database, connection, now)
                    result = {"record": number, "release": metadata.release, "finished": finished}
                    connection.execute(results.insert(), _NO_REPLY | result)
        except sa.exc.IntegrityError:
            raise Overloaded(
                f"it lacks release {metadata.release} until the owner runs `renew`"
            ) from None
        return True

    def record(self, number: int) -> StoredRecord | None:
        columns = records.c["device", "key_id", "header", "body"]
        row = self._database.first(sa.select(*columns).filter_by(id=number))
        return None if row is None else StoredRecord(**row._asdict())

    def now(self) -> float:
        """Return the time, or the latest record's arrival if a replica's fast clock stamped it."""
        latest = self._database.value(sa.select(sa.func.max(records.c.stored)))
        return max(self._clock.now(), float(latest or 0))

    def erase(self, device: str, stored_until: float, action: int) -> int:
        """Delete what arrived from a device up to a time, and return the number of records.

        `action` is the erasure's number in the owner's ledger. It is stored last, so that the owner
        sends again an erasure that was cut short.
        """
        last_record = self._database.value(sa.select(sa.func.max(records.c.id))) or 0
        extent = {"last_record": last_record, "stored_until": stored_until}
        begin = self._database.insert(erasures).values(device=device, action=0, **extent)
        self._database.run(begin.on_conflict_do_update(index_elements=["device"], set_=extent))
        count = self._delete(
            sa.and_(records.c.device == device, covered_by_erasure(last_record, stored_until))
        )
        old_keys = keys.delete().where(keys.c.device == device, keys.c.stored <= stored_until)
        has_left = sa.and_(devices.c.records == 0, devices.c.attached_until < self._clock.now())
        self._database.run(
            old_keys.where(~_in_use()),
            devices.delete().where(devices.c.name == device, has_left),
            erasures.update().filter_by(device=device).values(action=action),
        )
        return count

    def erased_through(self) -> int:
        """Return the number in the owner's ledger of the last erasure that was completed here."""
        return int(self._database.value(sa.select(sa.func.max(erasures.c.action))) or 0)

    def expire(self, before: float | None) -> int:
        """Delete what was stored before a time, if one is given, and keys that nothing needs."""
        count = 0
        if before is not None:
            count = self._delete(records.c.stored < before)
            self._database.run(events.delete().where(events.c.time < before))
        self._database.run(
            keys.delete().where(keys.c.stored < self._clock.now() - UNUSED_KEY_S, ~_in_use())
        )
        return count

    def _delete(self, condition: sa.ColumnElement[bool]) -> int:
        """Delete records in small transactions, so that devices are not kept waiting."""
        some = records.c.id.in_(sa.select(records.c.id).where(condition).limit(_DELETED_AT_ONCE))
        total = 0
        while True:
            with self._database.engine.begin() as connection:
                deleted = connection.scalars(
                    records.delete().where(some).returning(records.c.device)
                )
                counts = Counter(deleted)
                if not counts:
                    return total
                for name, count in sorted(counts.items()):
                    fewer = devices.update().values(records=devices.c.records - count)
                    connection.execute(fewer.where(devices.c.name == name))
            total += counts.total()


def _in_use() -> sa.Exists:
    """Return the condition that a key has a record."""
    return sa.exists().where(records.c.key_id == keys.c.id)
