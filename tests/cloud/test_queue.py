"""The queue of evaluations, and the order in which its results reach a reader who follows."""

import itertools
import threading
import time

import polars as pl
import sqlalchemy as sa

from hushfleet.support.clock import Clock
from hushfleet_cloud.store import Store, tables
from hushfleet_cloud.store.values import FailureCode, LeasedTask, Reply
from simulated import Device, SkippingClock
from stocked import Stocked
from support import Fleet


class SlowClock(Clock):
    def now(self):
        return super().now() - 60


def test_a_claim_leases_one_task_whatever_the_planner_believes(location):
    queue = Stocked(location)
    queue.add(50)
    while task := queue.store.tasks.claim("first"):
        queue.store.tasks.finish(task, 0, Reply(b"reply"))
    queue.store.database.run(sa.text("ANALYZE tasks"))
    queue.add(10)
    assert queue.store.tasks.claim("second").record == 51
    leased = sa.select(tables.tasks.c.record).where(tables.tasks.c.attempts > 0)
    assert queue.store.database.run(leased) == [(51,)]


def test_a_slow_commit_lands_after_any_cursor_that_was_taken_meanwhile(location):
    queue, slow = Stocked(location), Store(location)
    queue.add(2)
    first, second = (queue.store.tasks.claim("worker") for _ in range(2))
    committing, may_commit = threading.Event(), threading.Event()
    sa.event.listen(
        slow.database.engine, "commit", lambda _: (committing.set(), may_commit.wait(60))
    )
    threads = [
        threading.Thread(target=store.tasks.finish, args=[task, 0, Reply(b"reply")])
        for store, task in ((slow, first), (queue.store, second))
    ]
    threads[0].start()
    assert committing.wait(60)
    threads[1].start()
    threads[1].join(0.5)  # time to overtake the first, if it could
    cursor = queue.store.tasks.committed_until()
    may_commit.set()
    [thread.join() for thread in threads]
    later = sa.select(tables.results.c.record).where(tables.results.c.finished > cursor)
    assert queue.store.database.run(later.order_by(tables.results.c.finished)) == [(1,), (2,)]


def test_following_misses_no_answer_that_was_long_in_committing_or_failed_first(tmp_path):
    with Fleet(tmp_path) as fleet:
        device, store = Device(fleet.enroll("pi"), fleet.release_untrained()), Store(fleet.data)
        device.send(), device.send(), fleet.settle()
        [(reply,)] = store.database.run(sa.select(tables.results.c.reply).filter_by(record=1))
        failed = tables.results.update().filter_by(record=1)
        store.database.run(failed.values(reply=b"", failure=FailureCode.NO_KEY))
        following = fleet.grant("physio", "role:physio", "site:test").follow()
        assert next(following).filter(by="cloud")["window"].to_list() == [3, 4, 5]

        leased = {
            "rescoring": False,
            "attempts": 1,
            "worker": "slow",
            "leased_until": time.time() + 800,
        }
        store.database.run(tables.tasks.insert().values(record=1, release=1, **leased))
        Store(fleet.data, SlowClock()).tasks.finish(LeasedTask(1, 1, attempts=1), 0, Reply(reply))
        news = pl.concat(itertools.islice(following, 3), how="diagonal")
        assert news["window"].to_list() == [0, 1, 2]


def test_a_task_that_was_leased_by_a_fast_clock_does_not_wait_for_that_time(location):
    queue = Stocked(location, clock := SkippingClock())
    queue.add(1)
    clock.wrong_by = 7200
    assert queue.store.tasks.claim("dead")
    assert not queue.store.tasks.claim("other")
    clock.wrong_by = 0
    assert queue.store.tasks.claim("other")
