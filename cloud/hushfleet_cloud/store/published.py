"""What the owner has published: releases, terms, news, and the copy of its ledger."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet.support.errors import InputError
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.tables import ledger, news, releases, terms


@dataclass(frozen=True)
class Published:
    database: Database

    def add_release(self, version: int, signed: bytes) -> None:
        insert = self.database.insert(releases).values(version=version, signed=signed)
        self.database.run(insert.on_conflict_do_nothing())
        if self.release(version) != signed:
            raise InputError(f"release {version} exists, with other contents")

    def newest_release(self) -> int:
        return int(self.database.value(sa.select(sa.func.max(releases.c.version))) or 0)

    def release(self, version: int) -> bytes:
        query = sa.select(releases.c.signed).filter_by(version=version)
        if (signed := self.database.value(query)) is None:
            raise InputError(f"there is no release {version}" if version else "nothing is released")
        return bytes(signed)

    def announce(self, name: str, version: int, signed: bytes = b"") -> None:
        """Signed news only moves forward."""
        values = {"version": version, "signed": signed}
        newer = news.c.version < version if signed else None
        insert = self.database.insert(news).values(name=name, **values)
        self.database.run(
            insert.on_conflict_do_update(index_elements=["name"], set_=values, where=newer)
        )

    def news_versions(self) -> dict[str, int]:
        rows = self.database.run(sa.select(news.c.name, news.c.version))
        return {row.name: row.version for row in rows}

    def news(self, name: str) -> bytes:
        return bytes(self.database.value(sa.select(news.c.signed).filter_by(name=name)) or b"")

    def add_terms(self, by_key: Mapping[bytes, tuple[int, bytes]], edition: int) -> None:
        insert = self.database.insert(terms)
        new = {"version": insert.excluded.version, "signed": insert.excluded.signed}
        upsert = insert.on_conflict_do_update(
            index_elements=["public_key"], set_=new, where=terms.c.version < new["version"]
        )
        rows = [{"public_key": k, "version": v, "signed": s} for k, (v, s) in by_key.items()]
        with self.database.engine.begin() as connection:
            connection.execute(upsert, rows)
        self.announce("terms", edition)

    def terms(self, public_key: bytes) -> bytes:
        query = sa.select(terms.c.signed).filter_by(public_key=public_key)
        return bytes(self.database.value(query) or b"")

    def add_entry(self, number: int, entry: bytes) -> None:
        insert = self.database.insert(ledger).values(number=number, entry=entry)
        self.database.run(insert.on_conflict_do_nothing())

    def entries(self, start: int) -> Sequence[Row]:
        last = sa.select(sa.func.max(ledger.c.number)).scalar_subquery()
        wanted = sa.or_(ledger.c.number >= start, ledger.c.number == last)
        return self.database.run(sa.select(ledger).where(wanted).order_by(ledger.c.number))
