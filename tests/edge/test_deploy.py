import shutil
import subprocess
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hushfleet.support import files
from hushfleet_edge.settings import DeviceSettings
from support import ROOT

DEVICE = ROOT / "deploy/device"
PI = {"platform_machine": "aarch64"}


def pinned(name):
    lines = (DEVICE / name).read_text().splitlines()
    pins = on_a_pi(line for line in lines if not line.startswith("#"))
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}


def on_a_pi(lines):
    requirements = map(Requirement, lines)
    return [r for r in requirements if not r.marker or r.marker.evaluate(PI)]


def test_a_device_gets_the_versions_that_were_tested():
    device = pinned("requirements.txt") | pinned("requirements-training.txt")
    tested = pinned(ROOT / "constraints.txt")
    assert {name: tested.get(name, version) for name, version in device.items()} == device


def test_however_it_is_installed_a_pi_gets_the_torch_that_runs_on_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [torch] = [each for each in on_a_pi(project["dependencies"]) if each.name == "torch"]
    assert pinned("requirements-training.txt")["torch"] == "2.9.1"
    assert [*torch.specifier.filter(["2.9.1", "2.10.0", "2.13.0"])] == ["2.9.1"]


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
        "hushfleet",
    }
    absent = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not names & {*map(canonicalize_name, owners)} and module not in sys.stdlib_module_names
    ]
    package = ROOT / "edge"
    paths = package.glob("hushfleet_edge/**/[a-z]*.py")
    modules = [".".join(path.relative_to(package).with_suffix("").parts) for path in paths]
    assert "hushfleet_edge.training.trainer" in modules
    modules += ["hushfleet.ml.dp_sgd", "hushfleet.data.containers", "hushfleet_cli.main"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_settings_load():
    assert files.read_settings(DEVICE / "device.toml", DeviceSettings).source.serial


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
