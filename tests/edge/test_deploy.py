import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hushfleet import files
from hushfleet_edge.settings import Settings
from support import ROOT

DEVICE = ROOT / "deploy/device"


def pinned(name):
    lines = (DEVICE / name).read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def test_a_device_gets_the_versions_that_were_tested():
    device = pinned("requirements.txt") | pinned("requirements-training.txt")
    tested = pinned(ROOT / "constraints.txt")
    assert {name: tested.get(name, version) for name, version in device.items()} == device


def test_the_list_for_inference_is_whole_and_has_no_torch():
    names = set(pinned("requirements.txt"))
    needs = [Requirement(text) for name in names for text in metadata.requires(name) or ()]
    needed = {n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})}
    assert {canonicalize_name(name) for name in needed} <= names
    assert not names & {"torch", "flwr"}


def test_all_that_a_device_runs_imports_from_its_lists_alone():
    names = {
        *pinned("requirements.txt"),
        *pinned("requirements-training.txt"),
        "torch",
        "hushfleet",
    }
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not names & {*map(canonicalize_name, owners)} and module not in sys.stdlib_module_names
    ]
    modules = [f"hushfleet_edge.{name}" for name in ("agent", "archive", "mqtt", "trainer")]
    modules += ["hushfleet.models.private", "hushfleet.data.containers", "hushfleet_cli.main"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_settings_load():
    assert files.read_settings(DEVICE / "device.toml", Settings).source.serial


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("drop_in", ["", "pipe.conf"])
def test_systemd_accepts_the_unit(tmp_path, drop_in):
    text = "".join(
        (DEVICE / name).read_text() for name in ("hushfleet-edge.service", drop_in) if name
    )
    unit = tmp_path / "hushfleet-edge.service"
    unit.write_text(text.replace("/opt/hushfleet/current/bin/hushfleet", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0
    assert unit.name not in done.stderr
