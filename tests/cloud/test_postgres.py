"""PostgreSQL as it is deployed: with other settings, standbys and a pooler, and out of order."""

import asyncio
import contextlib
import shutil
import signal
import threading

import psycopg
import pytest
import sqlalchemy as sa

import hushfleet as hf
from hushfleet_cli.demo.machines import free_address
from hushfleet_cloud import readiness
from hushfleet_cloud.store import OUTAGES, Store, backup
from hushfleet_cloud.store.values import Reply
from servers import POSTGRES_PROGRAMS, UNPRIVILEGED, Postgres, Server, connects, wait_until
from simulated import SkippingClock
from stocked import Stocked, selected

SETTING = sa.text("SHOW synchronous_commit")


@pytest.fixture(scope="module")
def own_server():
    if not POSTGRES_PROGRAMS:
        pytest.skip("needs PostgreSQL")
    with Postgres() as server:
        yield server


@pytest.mark.parametrize(
    ("given", "used"),
    [("off", "on"), ("local", "on"), ("remote_write", "on"), ("remote_apply", "remote_apply")],
)
def test_a_commit_waits_for_every_disk_whatever_the_default(postgres, given, used):
    store = Store(f"{postgres}?options=-csynchronous_commit%3D{given}")
    with store.database.transaction() as connection:
        assert connection.scalar(SETTING) == used


def test_of_several_hosts_the_one_that_can_write_is_used(postgres, own_server):
    ours = psycopg.conninfo.conninfo_to_dict(postgres)
    name = ours["dbname"]
    own_server.execute(
        f"CREATE DATABASE {name}", f"ALTER DATABASE {name} SET default_transaction_read_only = on"
    )
    hosts = f"{free_address()},{own_server.address},{ours['host']}:{ours['port']}"
    Stocked(f"postgresql://hushfleet:secret@{hosts}/{name}").add(1)
    assert len(selected(Store(postgres))) == 1
    with pytest.raises(hf.StorageError) as caught:
        Store(f"postgresql://hushfleet:secret@{free_address()},{free_address()}/x").migrate()
    assert "secret" not in str(caught.value)


class PgBouncer(Server):
    """In transaction mode, handing each transaction the session that has rested longest."""

    options = UNPRIVILEGED

    def __init__(self, database):
        super().__init__()
        self.folder.chmod(0o755)
        self.url = f"postgresql://hushfleet@{self.address}/pooled"
        self.command = "pgbouncer", self.folder / "pgbouncer.ini"
        self.command[1].write_text(
            f"[databases]\npooled = {psycopg.conninfo.make_conninfo(database, user='hushfleet')}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.address.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
            "server_reset_query_always = 1\n"
        )

    def answers(self):
        return connects(self.url)


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs PgBouncer")
def test_through_pgbouncer(postgres, tmp_path):
    name = postgres.rpartition("/")[2]
    Store(postgres).database.run_alone(f"ALTER DATABASE {name} SET synchronous_commit = off")
    with PgBouncer(postgres) as pooler:
        stocked = Stocked(pooler.url)
        stocked.add(20)
        stocked.answer()
        with stocked.store.database.transaction() as connection:
            assert connection.scalar(SETTING) == "on"
        backup.back_up(stocked.store, tmp_path / "cloud.sqlite")
        assert stocked.store.history.erase("pi", stocked.store.history.now(), action=1) == 20
    assert [record.contents for record in selected(Store(tmp_path))] == [b"reply"] * 20


def test_an_erasure_and_a_worker_that_is_finishing_do_not_deadlock(postgres):
    """The worker is held after its first lock until the erasure waits for it."""
    stocked, worker, erased = Stocked(postgres), Store(postgres), []
    stocked.add(1)
    task = worker.tasks.claim("worker")
    history = stocked.store.history
    erasing = threading.Thread(target=lambda: erased.append(history.erase("pi", history.now(), 1)))
    waiting = sa.text(
        "SELECT count(*) FROM pg_stat_activity"
        " WHERE wait_event_type = 'Lock' AND datname = current_database()"
    )

    @sa.event.listens_for(worker.database.engine, "after_cursor_execute")
    def hold(connection, cursor, statement, *_):
        if statement.startswith("DELETE FROM tasks"):
            erasing.start()
            wait_until(lambda: stocked.store.database.value(waiting), "the erasure to wait")

    deadlocks = []
    sa.event.listen(stocked.store.database.engine, "handle_error", deadlocks.append)
    worker.tasks.finish(task, 0, Reply(b"reply"))
    erasing.join()
    assert (erased, deadlocks) == ([1], [])


def test_a_database_that_is_read_only_or_frozen_is_not_ready(own_server):
    store = Store(own_server.url, clock := SkippingClock())
    store.migrate()
    state = readiness.Readiness(store, clock)

    def probed():
        with contextlib.suppress(*OUTAGES):
            asyncio.run(state.probe_database())
        return state.is_ready()

    def make_read_only(setting):
        alter = f"ALTER SYSTEM SET default_transaction_read_only = {setting}"
        own_server.execute(alter, "SELECT pg_reload_conf()")

    assert probed()
    make_read_only("on")
    wait_until(lambda: not probed(), "a probe to fail")
    make_read_only("off")
    wait_until(probed, "a probe to pass")

    own_server.signal(signal.SIGSTOP)
    (hanging := threading.Thread(target=probed)).start()
    clock.skip(readiness.STALE_S)
    was_ready = state.is_ready()
    own_server.signal(signal.SIGCONT)
    hanging.join()
    assert not was_ready
    assert probed()
