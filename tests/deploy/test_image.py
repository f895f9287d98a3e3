"""The cloud's image, built on a Debian root in place of the usual base, and the Compose file."""

import json
import os
import shlex
import shutil
import subprocess

import pytest

from deployment import debian, run, until
from simulated import Device
from support import ROOT, Fleet


def podman(folder, *arguments):
    """Run in namespaces of its own, where the host's /proc and /sys cannot be written."""
    storage = f"--root={folder}/storage", f"--runroot={folder}/run", "--storage-driver=vfs"
    command = "podman", *storage, "--events-backend=none", "--cgroup-manager=cgroupfs", *arguments
    read_only = "mount -o remount,bind,ro /proc; mount -o remount,bind,ro /sys"
    script = f"{read_only}; exec {shlex.join(map(str, command))}"
    return run("unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", script)


@pytest.fixture(scope="module")
def image(kept, add_wheels, tmp_path_factory):
    """The image's settings, and a folder with its files."""
    folder = tmp_path_factory.mktemp("image")
    base, unpacked = folder / "base", folder / "unpacked"
    run("cp", "-a", debian(kept / "base", "--variant=apt", "--include=python3-venv"), base)
    add_wheels(base, "cloud")
    run("tar", "-C", base, "-cf", folder / "base.tar", ".")
    podman(folder, "import", folder / "base.tar", "localhost/base")
    podman(
        folder,
        *("build", "--pull=never", "--isolation=chroot", "--layers=false", "--format=docker"),
        *("--build-arg=BASE=localhost/base", "--tag=cloud", f"--output=type=local,dest={unpacked}"),
        *("--file", ROOT / "deploy/cloud/Dockerfile", ROOT),
    )
    described = podman(folder, "--log-level=error", "image", "inspect", "cloud")
    yield json.loads(described)[0]["Config"], unpacked
    shutil.rmtree(folder)


def test_the_image_keeps_its_data_in_a_volume(image):
    config, _ = image
    assert list(config["Volumes"]) == ["/data"]
    assert "HUSHFLEET_DATA=/data" in config["Env"]


def test_the_image_answers_a_record(image, tmp_path):
    config, root = image
    fleet = Fleet(tmp_path)
    shutil.copy(tmp_path / "cloud.bundle", root / "data")
    run("chown", "-R", config["User"], root / "data")
    root.chmod(0o755)
    run("chmod", "1777", root / "tmp")
    for name, minor in {"null": 3, "urandom": 9}.items():
        run("rm", "-f", root / "dev" / name)
        run("mknod", "-m", "666", root / "dev" / name, "c", 1, minor)
    serve = *config["Entrypoint"], "serve", "--bundle=/data/cloud.bundle", "--workers=1"
    environment = dict(variable.split("=", 1) for variable in config["Env"])
    command = [shutil.which("chroot"), f"--userspec={config['User']}", root, *serve]
    with subprocess.Popen(command, env=environment) as cloud:
        try:
            until(lambda: cloud.poll() is not None or fleet.devices() is not None, "the cloud", 1)
            Device(fleet.enroll("pi"), fleet.release_untrained()).send()
            fleet.settle()
            answers = fleet.grant("physio", "role:physio", "site:test").answers()
        finally:
            cloud.terminate()
    assert answers["by"].to_list() == ["cloud"] * 3


def test_compose_accepts_its_file():
    compose = ROOT / "deploy/cloud/compose.yaml"
    run(
        "docker-compose", "-f", compose, "config", "-q", env=os.environ | {"POSTGRES_PASSWORD": "x"}
    )
