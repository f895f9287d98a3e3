"""What is erased stays erased, and a read that is cut short says so."""

import os
import shutil
import subprocess
import sys

import pytest
import sqlalchemy as sa

import hushfleet as hf
from hushfleet.access.bundles import ReaderBundle
from hushfleet.support.errors import Interrupted
from hushfleet.transport import Link
from hushfleet_cloud.store import Store, backup, queries, tables
from hushfleet_owner import changes
from hushfleet_protos.reading_pb2 import ReadQuery
from hushfleet_reader import download
from simulated import Device
from support import hushfleet


@pytest.fixture
def physio(fleet):
    release = fleet.release_untrained()
    fleet.pi, fleet.other = (Device(fleet.enroll(name), release) for name in ("pi", "other"))
    fleet.pi.send(), fleet.pi.send(), fleet.other.send(), fleet.settle()
    return fleet.grant("physio", "role:physio", "site:test")


@pytest.mark.parametrize("command", ["renew", "status"])
def test_an_erasure_is_carried_out_again_on_an_older_backup(fleet, physio, command):
    backup.back_up(Store(fleet.data), fleet.folder / "backup")
    assert changes.erase(fleet.owner, "pi") == 2
    fleet.stop("cloud")
    shutil.rmtree(fleet.data)
    hushfleet("cloud", "restore", fleet.folder / "backup", "--data", fleet.data)
    fleet.start(
        "cloud", "cloud", "serve", "--bundle", fleet.folder / "cloud.bundle", "--data", fleet.data
    )
    fleet.wait(lambda: "listening" in fleet.log("cloud").partition("listening")[2], "the cloud", 60)
    fleet.pi.send()  # it was erased, and not revoked

    hushfleet(command, cwd=fleet.folder)
    stored = sa.select(*tables.records.c["device", "sequence"]).order_by(tables.records.c.id)
    assert Store(fleet.data).database.run(stored) == [("other", 0), ("pi", 2)]
    fleet.settle()
    assert physio.answers("pi")["window"].to_list() == [6, 7, 8]


def test_an_erasure_that_was_cut_short_shows_nothing_and_is_finished(fleet, physio, monkeypatch):
    store = Store(fleet.data)
    with monkeypatch.context() as patch:
        patch.setattr(type(store.history), "_delete", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            store.history.erase("pi", store.history.now(), action=99)
    assert physio.answers()["device"].unique().to_list() == ["other"]
    assert store.history.erased_through() == 0


def test_a_read_that_an_erasure_cuts_short_fails(fleet, physio):
    fleet.pi.send(*(fleet.pi.seal() for _ in range(queries.PAGE_ROWS)))
    fleet.settle()
    credentials = ReaderBundle.load(fleet.folder / "physio.bundle").credentials
    with Link(credentials) as cloud:
        items = cloud.reading.Read(ReadQuery(devices=["pi"]))
        assert any(item.HasField("result") for item in items)
        changes.erase(fleet.owner, "pi")
        with pytest.raises(Interrupted, match="erased while they were"), cloud.translating():
            list(items)


def read_with_little_room(fleet, *options, **environment):
    # The child sets its own limit. A `preexec_fn` would fork under this process's gRPC threads.
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)); "
        "runpy.run_module('hushfleet_cli', run_name='__main__')"
    )
    with (fleet.folder / "printed").open("wb") as printed:
        return subprocess.run(
            [sys.executable, "-B", "-c", limited, "read", "physio.bundle", *options],
            cwd=fleet.folder,
            env=os.environ | environment,
            stdout=printed,
            stderr=subprocess.PIPE,
            text=True,
        )


def test_a_read_that_runs_out_of_disk_fails_plainly(fleet, physio, monkeypatch):
    outputs = [
        [],
        ["--csv"],
        ["--follow"],
        *(["-o", f"out.{x}"] for x in ("csv", "jsonl", "parquet")),
    ]
    runs = [read_with_little_room(fleet, *options) for options in outputs]
    runs.append(read_with_little_room(fleet, "--json", PYTHONUNBUFFERED="1"))
    for done in runs:
        assert done.returncode == 1, done.args
        assert done.stderr.startswith("Error: "), done.stderr
        assert "File too large" in done.stderr
        assert done.stderr.count("\n") == 1, done.stderr
    assert not [*fleet.folder.glob("out.*")]

    monkeypatch.setattr(download, "_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(hf.InputError, match=r"cannot keep the download in .*: No space left"):
        physio.answers()
