"""Which replica coordinates, and the checkpoint from which the next one carries a job on."""

from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet.support.clock import Clock
from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.tables import jobs, leases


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

    def save_checkpoint(self, version: int, checkpoint: bytes) -> None:
        """Store a job's checkpoint, in place of any other."""
        insert = jobs.insert().values(version=version, checkpoint=checkpoint)
        self._database.run(jobs.delete(), insert)

    def checkpoint(self) -> bytes | None:
        saved: bytes | None = self._database.value(sa.select(jobs.c.checkpoint))
        return saved
