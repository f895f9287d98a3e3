"""The pinned wheels for a Pi, on an emulated Cortex-A53: the processor of a Zero 2 W and a Pi 3."""

import pytest
from packaging.requirements import Requirement

from deployment import debian, download, pip, run
from support import ROOT

GLIBCS = "2014", "_2_24", "_2_26", "_2_27", "_2_28", "_2_34"
PLATFORMS = [f"--platform=manylinux{glibc}_aarch64" for glibc in GLIBCS]
# ONNX Runtime crashes on import if it finds an x86 described there.
CPUINFO = """\
processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd03
CPU revision\t: 4
"""


@pytest.fixture
def python_on_a_pi(kept, wheel, tmp_path):
    libraries = "--include=python3,libstdc++6,libgomp1,zlib1g"
    root = debian(kept / "arm", "--variant=extract", "--arch=arm64", "--skip=check/qemu", libraries)
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(CPUINFO)

    def python(requirements, *arguments):
        """Run Python with the libraries of a pinned list, and Hushfleet."""
        lines = (ROOT / "deploy/device" / requirements).read_text().splitlines()
        pins = [Requirement(line) for line in lines if not line.startswith("#")]
        pi = {"platform_machine": "aarch64"}  # pip would judge the markers by this machine
        wanted = [f"{p.name}{p.specifier}" for p in pins if not p.marker or p.marker.evaluate(pi)]
        (tmp_path / "pins").write_text("\n".join(wanted))
        download(tmp_path / "pins", tmp_path / "wheels", *PLATFORMS)
        site = tmp_path / "site"
        wheels = wheel, *tmp_path.glob("wheels/*")
        options = "--no-deps", "--no-compile", "--python-version=3.11", *PLATFORMS
        pip("install", *options, "--target", site, *wheels)
        qemu = "qemu-aarch64", "-cpu", "cortex-a53", "-L", root
        environment = {"PYTHONPATH": str(site), "PYTHONHOME": f"{root}/usr", "PATH": "/usr/bin"}
        return run(*qemu, root / "usr/bin/python3.11", *arguments, env=environment, cwd=tmp_path)

    return python


def test_the_agent_imports(python_on_a_pi):
    modules = "hushfleet_edge.daemon, hushfleet_edge.doctor, onnxruntime, numba, platform"
    code = f"import {modules}; print(platform.machine())"
    assert python_on_a_pi("requirements.txt", "-c", code).split()[-1] == "aarch64"


def test_pytorch_takes_a_training_step(python_on_a_pi):
    code = "from hushfleet_edge.training.probe_step import train_briefly; print(train_briefly())"
    assert "2.9.1" in python_on_a_pi("requirements-training.txt", "-c", code).split()[-1]
