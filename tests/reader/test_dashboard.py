"""The dashboard in a real browser, and the signal that it shows."""

import contextlib
import os
import shutil
import subprocess
import threading
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime

import numpy as np
import pytest
from msgspec.structs import replace

import hushfleet as hf
from hushfleet.codecs.cells import Packer
from hushfleet.codecs.segments import Segment
from hushfleet.job import RoundReport
from hushfleet.support import files
from hushfleet_cli.dashboard.server import Dashboard
from hushfleet_edge.uplink.sealing import Place
from simulated import Device
from support import JOB_CONFIG, SCHEMA, Fleet, hushfleet, untrained_model

HOSTILE = "<img src=x onerror=document.title=1>$"
ROWS = np.sin(np.arange(3000)[:, None] / [40, 90, 200])
TIMES = (int(time.time()) - 600) * 10**6 + 20_000 * np.arange(len(ROWS))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        classes = tuple(f"{HOSTILE}{n}" for n in range(3))
        model = replace(
            untrained_model(),
            job_config=replace(JOB_CONFIG, data=replace(SCHEMA, classes=classes)),
            rounds=tuple(RoundReport(n, 3, 1 - 0.5 / n, 1 - 0.4 / n, 0, 0) for n in range(1, 9)),
        )
        files.write(fleet.owner.model_path, model.to_bytes())
        release = fleet.release_model()
        device, packer = Device(fleet.enroll("pi", signal="role:engineer"), release), Packer(512)
        for part in np.array_split(np.arange(len(ROWS)), 3):
            packer.add(Segment.of(ROWS[part], TIMES[part], ["x", "y", HOSTILE], 0.01).to_bytes())
        cells = []
        while not packer.idle:
            cells.append(
                device.sealer.seal_cell(release, packer.cell(), Place(bytes(16), len(cells)), 0)
            )
        device.send(device.seal(100), *reversed(cells)), fleet.settle()
        fleet.physio = fleet.grant("physio", "role:physio", "site:test")
        fleet.engineer = fleet.grant("engineer", "role:engineer")
        yield fleet


def test_the_signal_needs_the_signal_policy(fleet):
    signal = fleet.engineer.signal()
    np.testing.assert_allclose(signal.drop("device", "time"), ROWS, atol=0.01)
    np.testing.assert_equal(signal["time"].cast(int).to_numpy(), TIMES)
    with pytest.raises(hf.AccessDenied):
        fleet.physio.signal()

    start, end = (datetime.fromtimestamp(t / 1e6, UTC).isoformat() for t in TIMES[[50, 150]])
    arguments = "read", "engineer.bundle", "--signal", "--csv", "--from", start, "--to", end
    assert len(hushfleet(*arguments, cwd=fleet.folder).stdout.splitlines()) == 1 + 100


@contextlib.contextmanager
def serving(reader):
    with Dashboard(reader, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_page_needs_its_token_and_shows_only_what_the_key_opens(fleet):
    with serving(fleet.physio) as server:
        assert server.server_address[0] == "127.0.0.1"
        for path in ("", server.path[1:-2] + "/"):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                DIRECT.open(f"http://127.0.0.1:{server.server_port}/{path}")
        page = DIRECT.open(server.url).read().decode()
    assert "19 windows raised an alert" in page
    assert "access to pi is denied" in page
    assert 'alt="The archived signal"' not in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_labels_stay_text(fleet, tmp_path):
    quiet = "gpu quic background-networking component-update sync"
    command = [
        "chromium",
        "--headless",
        "--no-first-run",
        *(f"--disable-{q}" for q in quiet.split()),
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path}/profile"]
    command += ["--dump-dom", "--window-size=1000,1700", f"--screenshot={tmp_path}/page.png"]
    with serving(fleet.engineer) as server:
        dom = subprocess.run(
            [*command, server.url], capture_output=True, text=True, timeout=120
        ).stdout
    assert "<title>Fleet · Hushfleet</title>" in dom
    assert "&lt;img src=x" in dom
    assert dom.count("<img ") == dom.count('src="data:image/svg+xml') == 3
