"""The queue of evaluations, which the workers of every replica share."""

import time
from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from hushfleet.records import RecordKind
from hushfleet_cloud.store.database import Database, Row
from hushfleet_cloud.store.tables import records, result_clock, results, tasks

# A task whose worker has vanished is offered again after this long.
LEASE_S = 30
# As when the cloud was restored from a backup that is older than a revocation.
NO_KEY = "the cloud has no key for it until the owner runs `renew`"
_TICK_S = 1e-6


def new_tasks(
    database: Database, release: int, rescoring: bool, *which: sa.ColumnElement[bool]
) -> sa.Executable:
    fixed = map(sa.literal, (release, rescoring, 0, "", 0.0))
    chosen = sa.select(records.c.id, *fixed).where(*which)
    insert = database.insert(tasks).from_select(tasks.c.keys(), chosen)
    return insert.on_conflict_do_nothing().returning(tasks.c.record)


@dataclass(frozen=True)
class Tasks:
    database: Database

    def claim(self, worker: str) -> Row | None:
        """Lease the oldest free task. New records go before re-scoring."""
        now, identity = time.time(), (tasks.c.record, tasks.c.release)
        free = sa.select(*identity).where(tasks.c.leased_until < now)
        oldest = free.order_by(tasks.c.rescoring, tasks.c.record).limit(1)
        if not self.database.run(oldest):  # looking takes no write lock
            return None
        lease = tasks.update().values(
            worker=worker, leased_until=now + LEASE_S, attempts=tasks.c.attempts + 1
        )
        # Not IN: PostgreSQL may run that subquery again for each row, and so lease every task.
        chosen = oldest.with_for_update(skip_locked=True).correlate(None).scalar_subquery()
        mine = lease.where(sa.tuple_(*identity) == chosen)
        return next(iter(self.database.run(mine.returning(*identity, tasks.c.attempts))), None)

    def hold(self, worker: str, seconds: float) -> None:
        """Extend a worker's lease. Zero seconds gives it up."""
        until = time.time() + seconds if seconds else 0
        self.database.run(tasks.update().filter_by(worker=worker).values(leased_until=until))

    def finish(self, task: Row, seconds: float, outcome: bytes | str) -> None:
        """The outcome is a reply, or the reason that there is none."""
        identity = {"record": task.record, "release": task.release}
        failure, reply = ("", outcome) if isinstance(outcome, bytes) else (outcome, b"")
        record = sa.select(records.c.id).filter_by(id=task.record)
        with self.database.engine.begin() as connection:
            # An erasure locks a record before its task. The other order could deadlock with it.
            connection.execute(record.with_for_update(read=True, key_share=True))
            if not connection.execute(tasks.delete().filter_by(**identity)).rowcount:
                return  # another worker has finished it, or its record was erased
            finished = self._next_finish_time(connection)
            values = {"finished": finished, "seconds": seconds, "failure": failure, "reply": reply}
            upsert = self.database.insert(results).on_conflict_do_update(
                index_elements=list(identity), set_=values, where=results.c.failure > ""
            )
            connection.execute(upsert, identity | values)

    def committed_until(self) -> float:
        """A cursor: every result that is committed from now on will have a later `finished`."""
        return float(self.database.value(sa.select(result_clock.c.time)) or 0)

    def _next_finish_time(self, connection: sa.Connection) -> float:
        """The time now, or just after the last result's if that is later.

        The clock's row stays locked until the commit, so results commit in the order of their
        times, however long a commit takes and whatever each replica's own clock says.
        """
        if not self.database.is_sqlite:  # a worker that freezes must not hold up all the others
            connection.exec_driver_sql(
                f"SET LOCAL idle_in_transaction_session_timeout = '{LEASE_S}s'"
            )
        now, after_last = time.time(), result_clock.c.time + _TICK_S
        later = sa.case((after_last > now, after_last), else_=now)
        insert = self.database.insert(result_clock).values(id=0, time=now)
        tick = insert.on_conflict_do_update(index_elements=["id"], set_={"time": later})
        return float(connection.execute(tick.returning(result_clock.c.time)).scalar_one())

    def waiting(self) -> int:
        """New records that have no answer yet."""
        new = sa.select(sa.func.count()).where(tasks.c.rescoring == sa.false())
        return int(self.database.value(new))

    def rescore(self, release: int, earlier: Collection[int], devices: Collection[str]) -> int:
        """Queue the latents of these earlier releases that have no reply from this one."""
        answered = sa.exists().where(
            results.c.record == records.c.id, results.c.release == release, results.c.failure == ""
        )
        which = [records.c.kind == RecordKind.LATENTS, records.c.release.in_(earlier), ~answered]
        which += [records.c.device.in_(devices)] if devices else []
        return len(self.database.run(new_tasks(self.database, release, True, *which)))

    def retry(self, failure: str) -> None:
        """Queue again whatever failed for this reason."""
        fixed = map(sa.literal, (False, 0, "", 0.0))
        failed = sa.select(*results.c["record", "release"], *fixed)
        failed = failed.where(results.c.failure == failure)
        insert = self.database.insert(tasks).from_select(tasks.c.keys(), failed)
        self.database.run(insert.on_conflict_do_nothing())

    def releases_in_use(self) -> list[int]:
        query = sa.select(records.c.release).where(records.c.kind == RecordKind.LATENTS).distinct()
        return [row.release for row in self.database.run(query)]
