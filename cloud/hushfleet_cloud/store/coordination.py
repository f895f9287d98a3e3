"""Which replica coordinates, and the checkpoint from which the next one carries a job on."""

from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.tables import job_history, jobs, leases


@dataclass(frozen=True)
class Coordination:
    _database: Database
    _clock: Clock

    def take_lease(self, holder: str, seconds: float) -> bool:
        """Take or extend the coordinator's lease, unless another holds it. Zero gives it up."""
        now = self._clock.now()
        values = {"holder": holder, "until": now + seconds}
        free = sa.or_(leases.c.holder == holder, leases.c.until < now)
        insert = self._database.insert(leases).values(name="coordinator", **values)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=values, where=free)
        return bool(self._database.run(upsert.returning(leases.c.name)))

    def save_checkpoint(
        self, version: int, checkpoint: bytes, entries: Mapping[int, bytes]
    ) -> None:
        """Store a job's checkpoint in place of any other, with its new entries by position."""
        outdated = sa.or_(job_history.c.job != version, job_history.c.position.in_(entries))
        self._database.run(
            jobs.delete(),
            jobs.insert().values(version=version, checkpoint=checkpoint),
            job_history.delete().where(outdated),
            *(
                job_history.insert().values(job=version, position=position, entry=entry)
                for position, entry in entries.items()
            ),
        )

    def history_entry(self, version: int, position: int) -> bytes:
        query = sa.select(job_history.c.entry).filter_by(job=version, position=position)
        if (entry := self._database.value(query)) is None:
            raise InputError(f"another job has taken the place of job {version}")
        return bytes(entry)

    def checkpoint(self) -> bytes | None:
        saved: bytes | None = self._database.value(sa.select(jobs.c.checkpoint))
        return saved
