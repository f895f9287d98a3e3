"""Every query that the cloud makes."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert

from hushfleet.access.certificates import Identity
from hushfleet.errors import InputError, IntegrityError, UnknownKey
from hushfleet.records import KeyNote, Label
from hushfleet_cloud.tables import devices, jobs, keys, records, releases, results

PAGE_ROWS = 64

Row: TypeAlias = sa.Row[*tuple[Any, ...]]


class Store:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "cloud.sqlite"
        url = sa.URL.create("sqlite", database=str(self.path))
        self.engine = sa.create_engine(url, connect_args={"timeout": 60}, hide_parameters=True)

        @sa.event.listens_for(self.engine, "connect")
        def durable(connection: Any, _: object) -> None:
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON"
            )

    def migrate(self) -> None:
        import alembic.command
        import alembic.config
        import alembic.util

        config = alembic.config.Config()
        config.set_main_option("script_location", "hushfleet_cloud:migrations")
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # the driver begins none for DDL
                config.attributes["connection"] = connection
                alembic.command.upgrade(config, "head")
        except (OSError, sa.exc.DatabaseError, alembic.util.CommandError) as error:
            raise InputError(f"cannot use {self.path}: {getattr(error, 'orig', error)}") from None

    def add_release(self, version: int, signed: bytes) -> None:
        if version <= (newest := self.newest_release()):
            raise InputError(f"release {version} is not newer than release {newest}")
        self._run(releases.insert().values(version=version, signed=signed))

    def newest_release(self) -> int:
        return int(self._run(sa.select(sa.func.max(releases.c.version)))[0][0] or 0)

    def release(self, version: int) -> bytes:
        for row in self._run(sa.select(releases.c.signed).where(releases.c.version == version)):
            return bytes(row.signed)
        raise InputError(f"there is no release {version}")

    def save_checkpoint(self, version: int, checkpoint: bytes) -> None:
        """Only the newest job's is kept."""
        self._run(jobs.delete(), jobs.insert().values(version=version, checkpoint=checkpoint))

    def checkpoint(self) -> bytes | None:
        return next((row.checkpoint for row in self._run(sa.select(jobs.c.checkpoint))), None)

    def note_contact(self, device: str) -> None:
        self._run(_contact(device))

    def add_key(self, note: KeyNote, signer: Identity, signed: bytes, evaluation: bytes) -> None:
        row = {"device": signer.name, "certificate": signer.certificate, "note": signed}
        new = insert(keys).values(id=note.key_id, evaluation=evaluation, **row)
        self._run(new.on_conflict_do_nothing())

    def key(self, key_id: bytes, *more: sa.Column[Any]) -> Row:
        columns = keys.c.device, keys.c.certificate, keys.c.note, *more
        for row in self._run(sa.select(*columns).where(keys.c.id == key_id)):
            return row
        raise UnknownKey(f"key {key_id.hex()} has not been put")

    def add_record(self, label: Label, header: bytes, body: bytes) -> int | None:
        """Return the new record's id, or None if that very record is already here."""
        if self.key(label.key_id).device != label.device:
            raise IntegrityError(f"key {label.key_id.hex()} belongs to another device")
        place = {"key_id": label.key_id, "sequence": label.sequence}
        new = insert(records).values(
            device=label.device, release=label.release, header=header, body=body, **place
        )
        try:
            added = self._run(
                _contact(label.device), new.on_conflict_do_nothing().returning(records.c.id)
            )
        except sa.exc.IntegrityError:
            raise InputError(f"there is no release {label.release}") from None
        if added:
            return int(added[0].id)
        if self._run(sa.select(records.c.header).filter_by(**place))[0].header != header:
            raise IntegrityError(f"record {label.sequence} exists, with other contents")
        return None

    def record(self, number: int) -> Row:
        return self._run(sa.select(records).where(records.c.id == number))[0]

    def unanswered(self) -> list[int]:
        query = sa.select(records.c.id).outerjoin(results).where(results.c.record.is_(None))
        return [row.id for row in self._run(query.order_by(records.c.id))]

    def add_result(self, record: int, seconds: float, outcome: bytes | str) -> None:
        """The outcome is a reply, or the reason that there is none."""
        column = "reply" if isinstance(outcome, bytes) else "failure"
        new = insert(results).values(record=record, seconds=seconds, **{column: outcome})
        self._run(new.on_conflict_do_nothing())

    def page(self, device: str, after: int) -> Sequence[Row]:
        """A device's next records in order of arrival, with their results."""
        columns = *records.c["id", "key_id", "header"], *results.c["reply", "failure"]
        query = sa.select(*columns).select_from(records.outerjoin(results))
        mine = query.where(records.c.device == device, records.c.id > after)
        return self._run(mine.order_by(records.c.id).limit(PAGE_ROWS))

    def device_names(self) -> list[str]:
        return [row.name for row in self._run(sa.select(devices.c.name).order_by(devices.c.name))]

    def summary(self) -> Sequence[Row]:
        stored, answered = sa.func.count(records.c.id), sa.func.count(results.c.record)
        counts = stored.label("records"), (stored - answered).label("waiting")
        joined = devices.outerjoin(records, records.c.device == devices.c.name).outerjoin(results)
        query = sa.select(devices, *counts, sa.func.count(results.c.failure).label("failed"))
        return self._run(query.select_from(joined).group_by(devices.c.name))

    def _run(self, *statements: sa.Executable) -> Sequence[Row]:
        """Run in one transaction, and return the last statement's rows."""
        with self.engine.begin() as connection:
            *_, last = map(connection.execute, statements)
            return last.all() if last.returns_rows else []


def _contact(device: str) -> sa.Executable:
    now = {"last_contact": time.time()}
    return insert(devices).values(name=device, **now).on_conflict_do_update(["name"], set_=now)
