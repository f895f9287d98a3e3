"""When a child of the agent dies, the log or the doctor says how."""

import contextlib
import json
import os
import subprocess
import sys
import time

import pytest
import torch

from hushfleet_edge.training import supervisor
from support import hushfleet, write_site

DIES = "import os, signal; os.kill(os.getpid(), signal.SIGILL)"


@pytest.fixture
def shadow(tmp_path, monkeypatch, new_interpreters):
    """Give child processes a package of this name, which runs this code when it is imported."""

    def install(package, code):
        (tmp_path / f"{package}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


def training_finding(pi, *, sound):
    write_site(pi.path(".site"), seed=0, rows=32)
    pi.grow(1)
    pi.configure(uplink={"queue_mb": 1}, training={"data": pi.path(".site").name})
    findings = json.loads(hushfleet("doctor", pi.toml, "--json", check=sound).stdout)
    return next(finding for finding in findings if finding["check"] == "training")


def test_a_trainer_that_dies_is_logged_with_its_signal(shadow, tmp_path, monkeypatch, caplog):
    shadow("flwr", DIES)
    monkeypatch.setattr(supervisor, "RETRY_S", 0.1)
    deadline = time.monotonic() + 150
    with contextlib.closing(supervisor.Supervisor(tmp_path / "pi.toml")) as trainers:
        trainers.want(7)
        while "the trainer of job 7 was killed by SIGILL" not in caplog.text:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_trainer_that_the_agent_stops_is_not_logged(shadow, tmp_path, caplog):
    shadow("flwr", "import time; time.sleep(150)")
    with contextlib.closing(supervisor.Supervisor(tmp_path / "pi.toml")) as trainers:
        trainers.want(1)
        trainers.want(2)
    assert "the trainer" not in caplog.text


def test_the_doctor_trains(pi):
    assert torch.__version__ in training_finding(pi, sound=True)["found"]


def test_the_doctor_names_the_signal_that_torch_dies_of(pi, shadow):
    shadow("torch", DIES)
    finding = training_finding(pi, sound=False)
    assert not finding["ok"]
    assert "SIGILL" in finding["found"]
    assert "install.sh --training" in finding["remedy"]


@pytest.mark.parametrize(
    ("code", "cause"), [(DIES, "SIGILL"), ("raise OSError('no libcudart')", "no libcudart")]
)
def test_the_installers_probe_fails_with_the_cause(shadow, code, cause):
    shadow("torch", code)
    command = [sys.executable, "-m", "hushfleet_edge.training.probe"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
