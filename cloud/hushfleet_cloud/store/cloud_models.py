"""Which releases are cloud models, and whose records each of them answers."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet.support.errors import InputError
from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.tables import assignments, cloud_models, tasks


def is_of(release: sa.ColumnElement[int], name: str) -> sa.ColumnElement[bool]:
    """Return the condition that a release is this cloud model or, given no name, is none."""
    versions = sa.select(cloud_models.c.version)
    return release.in_(versions.filter_by(name=name)) if name else release.not_in(versions)


@dataclass(frozen=True)
class CloudModels:
    _database: Database

    def add(self, version: int, name: str) -> None:
        insert = self._database.insert(cloud_models).values(version=version, name=name)
        self._database.run(insert.on_conflict_do_nothing())

    def require(self, name: str) -> None:
        if not self._database.first(sa.select(cloud_models).filter_by(name=name).limit(1)):
            raise InputError(f"there is no cloud model named {name[:80]!r}")

    def assign(self, pairs: Collection[tuple[int, int]]) -> None:
        """Replace each (release, model). A name with none is retired, and its tasks are dropped."""
        in_use = sa.select(cloud_models.c.name).join(
            assignments, assignments.c.model == cloud_models.c.version
        )
        retired = sa.select(cloud_models.c.version).where(
            cloud_models.c.name.not_in(in_use.correlate(None))
        )
        with self._database.transaction() as connection:
            connection.execute(assignments.delete())
            if pairs:
                rows = [{"release": release, "model": model} for release, model in pairs]
                connection.execute(assignments.insert(), rows)
            connection.execute(tasks.delete().where(tasks.c.release.in_(retired)))

    def assigned(self, name: str, release: int) -> int:
        """Return the version of a cloud model that answers a release's records."""
        query = sa.select(assignments.c.model).filter_by(release=release)
        if not (version := self._database.value(query.where(is_of(assignments.c.model, name)))):
            raise InputError(f"no cloud model named {name[:80]!r} runs on release {release}")
        return int(version)
