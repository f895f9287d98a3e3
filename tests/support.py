"""Small data, and a real fleet on loopback."""

import contextlib
import functools
import importlib
import json
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock

import numpy as np
import tomli_w
from msgspec.structs import force_setattr, replace

import forks
from hushfleet.access.bundles import DeviceBundle
from hushfleet.data.schema import Scaling, Schema
from hushfleet.job import TrainedModel
from hushfleet.ml.job_file import ModelTable, TrainingTable, job_config_for
from hushfleet.support import files
from hushfleet.support.errors import Unreachable
from hushfleet.support.formats import Document
from hushfleet_cli.demo.machines import Machines, free_address
from hushfleet_owner import members, releases
from hushfleet_owner.folder import Owner
from hushfleet_owner.status import status
from hushfleet_reader.reader import Reader

ROOT = Path(__file__).parent.parent
MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
CLASSES = ("rest", "walk", "run")
SCHEMA = Schema(("x", "y", "z"), "activity", CLASSES, window=16)
JOB_CONFIG = job_config_for(
    SCHEMA, ModelTable(filters=16, blocks=2).signed(), TrainingTable(rounds=4, steps=30).signed()
)
POLICY = "role:physio and site:test"


def hushfleet(*arguments, cwd=".", check=True):
    command = [sys.executable, "-m", "hushfleet_cli", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        process = forks.popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=errors, cwd=cwd)
        try:
            exit_code = process.wait(600)
        finally:
            process.kill()
        out.seek(0)
        errors.seek(0)
        done = subprocess.CompletedProcess(command, exit_code, out.read(), errors.read())
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == check, done.stderr
    return done


def devices(owner):
    """Each device's status, or None until the cloud is up."""
    try:
        return status(owner).devices
    except Unreachable:
        return None


def http_status(address, path):
    with contextlib.closing(HTTPConnection(address.host, address.port, timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def code_blocks(page):
    """The language and the text of each block of code in a Markdown file."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def document_classes():
    """Every kind of document that is stored or sent."""
    found = set()
    for name in ("hushfleet", "hushfleet_owner", "hushfleet_edge", "hushfleet_optim"):
        package = importlib.import_module(name)
        for module in pkgutil.walk_packages(package.__path__, f"{name}."):
            for value in vars(importlib.import_module(module.name)).values():
                if isinstance(value, type) and issubclass(value, Document):
                    found.add(value)
    return {kind for kind in found if "KIND" in vars(kind)}


def write_site(folder, seed, rows=800):
    """A recording for each class: waves whose speed and size tell the class."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    for index, name in enumerate(CLASSES):
        phase = np.arange(rows)[:, None] * 0.25 * (index + 1) + rng.uniform(0, 6, 3)
        signal = (0.2 + index) * np.sin(phase) + rng.normal(0, 0.1, (rows, 3))
        lines = [f"{x:.7f},{y:.7f},{z:.7f},{name}" for x, y, z in signal]
        (folder / f"{name}.csv").write_text("\n".join(["x,y,z,activity", *lines, ""]))
    return folder


def untrained_model(job_config=JOB_CONFIG):
    from hushfleet.ml import export

    width = len(job_config.data.channels)
    return TrainedModel(
        job_config, Scaling((0,) * width, (1,) * width), export.initial_weights(job_config), ()
    )


@functools.cache
def untrained_plan():
    """Compiled once for all tests."""
    from hushfleet.ml import cloud_plan, export

    return cloud_plan.compile_stage(export.network_from(JOB_CONFIG, untrained_model().weights))


def weakened(plan):
    """A copy whose ring is too small for its primes. No constructor would make it."""
    weak = type(plan).from_bytes(plan.to_bytes())
    force_setattr(weak, "contract", replace(weak.contract))  # which forgets its stored bytes
    force_setattr(weak.contract.parameters, "degree", 4096)
    return weak


class Fleet(Machines):
    def __init__(self, folder, data=None, objects=None):
        super().__init__(folder)
        self.objects = objects
        self.folder, self.data = folder, data or folder / "cloud-data"
        self.owner = Owner.create(folder / "owner", free_address(), folder / "cloud.bundle")

    def __enter__(self):
        try:
            self.start_cloud()
        except BaseException:
            self.__exit__()
            raise
        return self

    def start_cloud(self, *options, name="cloud"):
        places = "--bundle", self.folder / "cloud.bundle", "--data", self.data
        places += ("--objects", self.objects) if self.objects else ()
        self.start(name, "cloud", "serve", *places, "--workers", 1, *options)
        self.wait(lambda: self.devices() is not None, "the cloud", 60)

    def log(self, name):
        path = self.folder / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def pid(self, name):
        return self._running[name].pid

    def kill(self, name):
        self._running[name].kill()
        self.stop(name)

    def enroll(self, name, read=POLICY, signal="role:owner", tags=(), **settings):
        members.enroll(self.owner, name, read, signal, self.folder / f"{name}.bundle", tags)
        text = tomli_w.dumps({"bundle": f"{name}.bundle", **settings})
        (self.folder / f"{name}.toml").write_text(text)
        return DeviceBundle.load(self.folder / f"{name}.bundle")

    def grant(self, name, *attributes):
        members.grant(self.owner, name, attributes, self.folder / f"{name}.bundle")
        return Reader(self.folder / f"{name}.bundle")

    def release_untrained(self):
        files.write(self.owner.model_path, untrained_model().to_bytes(), replace=True)
        return self.release_model()

    def release_model(self):
        with mock.patch("hushfleet_owner.tuned_plan.for_release", return_value=untrained_plan()):
            return releases.release(self.owner)

    def replay(self, name):
        """Run a device until the cloud has answered it, and return its local answers."""
        printed = hushfleet("edge", "run", self.folder / f"{name}.toml", "--once").stdout
        self.settle()
        return json_lines(printed)

    def devices(self):
        return devices(self.owner)

    def settle(self):
        self.wait(lambda: not any(d.waiting for d in self.devices()), "answers", 120)
