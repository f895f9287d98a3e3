"""Which replica coordinates, and the checkpoint from which the next one carries a job on."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from hushfleet.support.clock import Clock
from hushfleet.support.errors import InputError
from hushfleet_cloud.store.database import Database
from hushfleet_cloud.store.tables import job_history, jobs, leases


class Lease(enum.StrEnum):
    COORDINATOR = "coordinator"
    BACKUP = "backup"  # while it is held, no object is deleted


@dataclass(frozen=True)
class Coordination:
    _database: Database
    _clock: Clock
    # The end of each lease that another holds, and when it was first seen, by the monotonic clock.
    _seen: dict[Lease, tuple[float, float]] = field(default_factory=dict)

    def take_lease(self, holder: str, seconds: float, lease: Lease = Lease.COORDINATOR) -> bool:
        """Take or extend a lease, unless another holds it. Zero seconds gives it up.

        A clock that was fast can leave an end that is hours away. So a lease is also free once it
        has been seen to go unextended for its own length.
        """
        now = self._clock.now()
        values = {"holder": holder, "until": now + seconds if seconds else 0}
        free = sa.or_(leases.c.holder == holder, leases.c.until < now)
        until, since = self._seen.get(lease, (0, math.inf))
        if seconds and self._clock.monotonic() - since > seconds:
            free |= leases.c.until == until
        insert = self._database.insert(leases).values(name=lease, **values)
        upsert = insert.on_conflict_do_update(index_elements=["name"], set_=values, where=free)
        if self._database.run(upsert.returning(leases.c.name)):
            return True
        if (found := self._until(lease)) != until:
            self._seen[lease] = found, self._clock.monotonic()
        return False

    def is_held(self, lease: Lease) -> bool:
        return self._until(lease) > self._clock.now()

    def try_writing(self) -> None:
        """Commit a change that means nothing, or raise if the database will not."""
        now = {"until": self._clock.now()}
        insert = self._database.insert(leases).values(name="probe", holder="", **now)
        self._database.run(insert.on_conflict_do_update(index_elements=["name"], set_=now))

    def _until(self, lease: Lease) -> float:
        return float(self._database.value(sa.select(leases.c.until).filter_by(name=lease)) or 0)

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
