"""`read --into`, on SQLite and on PostgreSQL."""

import contextlib
import secrets
import sqlite3
import time

import numpy as np
import pytest
import sqlalchemy as sa

import hushfleet as hf
from histories import Reporter, shock, windows
from hushfleet.report import Report, Room
from hushfleet_edge.uplink.sealing import Place
from hushfleet_reader import reader as reader_module
from hushfleet_reader.sql_table import CURSORS, SqlTable
from simulated import Device
from support import hushfleet


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    return request.getfixturevalue("postgres") if request.param == "postgres" else tmp_path / "db"


def sql(database, statement):
    url = str(database).replace("postgresql", "postgresql+psycopg")
    engine = sa.create_engine(url if "://" in url else f"sqlite:///{url}", poolclass=sa.NullPool)
    with engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return [*map(tuple, result)] if result.returns_rows else None


def test_each_window_has_one_row_across_restarts(clinic, database, monkeypatch):
    monkeypatch.setattr(reader_module, "FOLLOW_S", 0.05)
    name = f"pi-{secrets.token_hex(4)}"
    device = Device(clinic.enroll(name), clinic.release)
    table = windows(time.time() - 60, [1] * 10)
    table["number"] = np.arange(10)

    def report(number):
        span, place = table["time"][[0, -1]].tolist(), Place(bytes(16), number)
        device.send(device.sealer.seal_report(clinic.release, Report(table), Room(10), place, span))

    def filling():
        return contextlib.closing(SqlTable(database).fill(clinic.physio, [name]))

    def catch_up():
        with filling() as counts:
            return next(counts)

    def rows():
        return sql(database, "SELECT answered_by, count(*) FROM answers GROUP BY 1 ORDER BY 1")

    report(0)
    with filling() as counts:
        assert (next(counts), rows()) == (10, [("device", 10)])
        device.send(device.seal(times=table["time"][:6]))
        assert next(filter(None, counts)) == 6
        assert next(counts) == 0  # this look began after that reply, and so its cursor is past it
    assert rows() == [("cloud", 6), ("device", 4)]

    assert catch_up() == 0  # it goes on from its cursor
    report(1)  # the same windows again, while it was stopped
    assert (catch_up(), rows()) == (10, [("cloud", 6), ("device", 4)])
    for loss in (f"DELETE FROM {CURSORS}", "DELETE FROM answers", "DROP TABLE answers"):
        sql(database, loss)
        assert catch_up() >= 10
        assert rows() == [("cloud", 6), ("device", 4)]
    stored = sql(database, "SELECT answer, confidence, anomaly FROM answers ORDER BY time")
    read = clinic.physio.answers(name).unique("window", maintain_order=True)
    assert stored == read.select("answer", "confidence", "anomaly").rows()


def test_the_command_keeps_events_in_a_private_file(clinic, tmp_path):
    table = windows(1.8e9, [0] * 20)
    Reporter(clinic.enroll("pump"), clinic.release).report(table, events=shock(table, 3, 9))
    path = tmp_path / "plant?.sqlite"
    options = "--device", "pump", "--events", "--into", path
    assert "Wrote 2 rows" in hushfleet("read", clinic.folder / "physio.bundle", *options).stderr
    assert path.stat().st_mode & 0o077 == 0
    with contextlib.closing(sqlite3.connect(path)) as connection:
        query = "SELECT datetime(time), kind, state, channels FROM events ORDER BY time"
        assert connection.execute(query).fetchall() == [
            ("2027-01-15 08:00:06", "anomaly", "raised", "x"),
            ("2027-01-15 08:00:12", "anomaly", "cleared", ""),
        ]


def test_what_is_not_its_own_is_refused_and_left_alone(clinic, tmp_path):
    sql(tmp_path / "db", "CREATE TABLE answers AS SELECT 42 AS question")
    with pytest.raises(hf.InputError, match="not one that Hushfleet made"):
        next(SqlTable(tmp_path / "db").fill(clinic.physio))
    assert sql(tmp_path / "db", "SELECT * FROM answers") == [(42,)]
    (notes := tmp_path / "notes").write_text("not a database, " * 20)
    with pytest.raises(hf.StorageError, match="not a database"):
        next(SqlTable(notes).fill(clinic.physio))
    with pytest.raises(hf.InputError, match="cannot name a table"):
        SqlTable(tmp_path / "db", "x; DROP TABLE answers")
    with pytest.raises(hf.InputError, match="postgresql://USER"):
        SqlTable("mysql://localhost/x")
    assert "secret" not in str(SqlTable("postgresql://me:secret@localhost/x?password=secret"))
