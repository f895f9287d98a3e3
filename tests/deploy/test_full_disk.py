"""A cloud whose database fills a small file system. Mounting one needs root."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from deployment import run
from hushfleet.support.errors import Unreachable
from hushfleet_cli.demo.machines import free_address
from hushfleet_owner import changes
from servers import Postgres
from simulated import Device
from support import Fleet, http_status


@pytest.fixture
def disk():
    with tempfile.TemporaryDirectory() as folder:
        run("mount", "-t", "tmpfs", "-o", "size=160m,mode=755", "tmpfs", folder)
        yield Path(folder)
        run("umount", "--lazy", folder)


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, disk):
    if request.param == "sqlite":
        yield disk / "data"
        return
    with Postgres() as server:  # its log is on another disk, as PostgreSQL's manual advises
        (disk / "tables").mkdir()
        shutil.chown(disk / "tables", "postgres")
        server.execute(
            f"CREATE TABLESPACE small LOCATION '{disk}/tables'",
            "CREATE DATABASE small TABLESPACE small",
        )
        yield server.url.removesuffix("postgres") + "small"


def accepts(device, record):
    with contextlib.suppress(Unreachable):
        return device.send(record)


@pytest.mark.parametrize("restart", [False, True])
def test_a_full_disk_is_not_ready_and_an_erasure_clears_it(disk, location, tmp_path, restart):
    probes = free_address()
    with contextlib.ExitStack() as held:
        fleet = Fleet(tmp_path, location)
        held.push(fleet)
        fleet.start_cloud("--metrics", probes)
        release = fleet.release_untrained()
        old, new = (Device(fleet.enroll(name), release) for name in ("old", "new"))
        old.send(*(old.seal() for _ in range(100)))
        new.send(), fleet.settle()
        assert http_status(probes, "/readyz") == 200

        with contextlib.suppress(OSError), (disk / "other").open("wb", buffering=0) as other:
            while other.write(os.urandom(4096)):
                pass
        sent = 1
        while accepts(new, record := new.seal()):
            sent += 1
            assert sent < 500
        fleet.wait(lambda: http_status(probes, "/readyz") == 503, "the probe", 60)
        assert http_status(probes, "/livez") == 200
        if restart:
            fleet.kill("cloud")
            fleet.start_cloud("--metrics", probes)

        assert changes.erase(fleet.owner, "old") == 100
        fleet.wait(lambda: accepts(new, record), "room", 120)
        fleet.wait(lambda: http_status(probes, "/readyz") == 200, "the probe", 120)
        fleet.settle()
        physio = fleet.grant("physio", "role:physio", "site:test")
        assert len(physio.answers().filter(by="cloud")) == 3 * (sent + 1)
