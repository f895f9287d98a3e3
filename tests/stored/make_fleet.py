"""Write 0.1.0-fleet: a fleet in mid-life, and each stored kind that the folder 0.1.0 lacks.

This runs against commit 5435260, and not against today's code. Unpack that commit with
`git archive`, put its seven package folders on PYTHONPATH, and run:

    python tests/stored/make_fleet.py FOLDER

The keys are throwaways. Never change a folder that this has made.
"""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import tomli_w
from hushfleet.federation.job import Checkpoint
from hushfleet.owner import keys
from hushfleet.owner.folder import Owner
from hushfleet_edge.outbox import Outbox
from PIL import Image

import hushfleet as hf
from hushfleet import processes
from hushfleet.access import certificates
from hushfleet.access.bundles import CloudBundle
from hushfleet.codecs import container
from hushfleet.codecs.anomaly import Detector, Monitor
from hushfleet.codecs.cells import Packer
from hushfleet.codecs.segments import Segment
from hushfleet_cli.demo.machines import Machines
from hushfleet_cli.demo.run import devices
from hushfleet_cli.main import hushfleet
from hushfleet_cloud import server
from hushfleet_cloud.store import Store
from hushfleet_edge.archive import Archived

# A loopback address that nothing else uses, so that tests can serve where the bundles point.
ADDRESS = "127.54.35.26:17450"
PASSPHRASE = "throwaway"
HOMES = ("home-1", "home-2", "home-3")
ARCHIVING = HOMES[:2]
CLASSES = ("rest", "walk", "run")
FIRST_NOON = 1_772_366_400  # 2026-03-01, in UTC
ROWS_A_DAY = 240
DATA = {"channels": ["x", "y", "z"], "label": "activity", "classes": CLASSES, "window": 16}
SHAPE = {"filters": 8, "blocks": 1, "latent": 4, "cloud_blocks": 1, "cloud_kernel": 2}
JOBS = {
    "first": {"training": {"rounds": 2, "steps": 6}},
    "cloud-stage": {"training": {"rounds": 2, "steps": 4, "validation": 0}},
    "poor": {"training": {"rounds": 1, "steps": 1, "learning_rate": 1e-6}},
    "private": {
        "data": DATA | {"ranges": dict.fromkeys("xyz", (-3, 3))},
        "training": {"rounds": 2},
        "privacy": {"epsilon": 3},
    },
    "regression": {
        "data": {"channels": ["x", "y"], "label": "z", "regression": True, "window": 16},
        "training": {"rounds": 2, "steps": 6},
    },
    "pending": {"training": {"rounds": 8, "steps": 4, "validation": 0}},
}
KEPT = """owner cloud-data cloud.bundle engineer.bundle inspector.bundle leaver.bundle
    home-?.bundle home-?.toml home-?.state home-3.terms jobs labelled sensed expected files"""


def run(*arguments):
    """Run a command in this process, where certificates are long-lived."""
    hushfleet.main(list(map(str, arguments)), standalone_mode=False)


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)


def waves(activity, rows, rng):
    """Readings whose speed and size tell the activity."""
    index = CLASSES.index(activity)
    phase = np.arange(rows)[:, None] * 0.25 * (index + 1) + rng.uniform(0, 6, 3)
    return (0.2 + index) * np.sin(phase) + rng.normal(0, 0.1, (rows, 3))


def label(device, rng):
    for activity in CLASSES:
        lines = [f"{x:.2f},{y:.2f},{z:.2f},{activity}\n" for x, y, z in waves(activity, 400, rng)]
        write(f"labelled/{device}/{activity}.csv", "x,y,z,activity\n" + "".join(lines))


def sense(device, day, rng):
    """Give a device the recording of one more day."""
    readings = np.concatenate([waves(activity, ROWS_A_DAY // 3, rng) for activity in CLASSES])
    noon = FIRST_NOON + 86_400 * (day - 1)
    lines = [f"{noon + row},{x:.3f},{y:.3f},{z:.3f}\n" for row, (x, y, z) in enumerate(readings)]
    write(f"sensed/{device}/day-{day}.csv", "timestamp,x,y,z\n" + "".join(lines))


def configure(device, every=1):
    # A device keeps its place in a file by absolute path. This one holds wherever the folder is.
    source = {"files": [f"/proc/self/cwd/sensed/{device}"]}
    settings = {"bundle": f"{device}.bundle", "source": source}
    if device in HOMES:
        settings["training"] = {"data": f"labelled/{device}"}
    if device in ARCHIVING:
        settings["archive"] = {"max_error": 0.01, "every": every, "cell_bytes": 1024}
    if device == "home-3":
        settings["uplink"] = {"monthly_mb": 3000}
    write(f"{device}.toml", tomli_w.dumps(settings))


def serve_with_no_workers():
    settings = server.Settings("cloud-data", 0, None, None, None)
    asyncio.run(server.serve(CloudBundle.load("cloud.bundle"), settings))


class Fleet(Machines):
    def status(self):
        return devices(Owner.open(Path("owner")))

    def start_cloud(self):
        self.start("cloud", "cloud", "serve", "--workers", 1)
        self.wait(lambda: self.status() is not None, "the cloud")

    def start_agents(self, *names):
        for name in names:
            self.start(name, "edge", "run", f"{name}.toml")

    def connect_homes(self):
        self.start_agents(*HOMES)
        self.wait(lambda: sum(d.connected for d in self.status()) == len(HOMES), "the homes")

    def await_archive(self, name, days, *, in_cells=True):
        """Wait until so many days of signal are in a device's spool, or have left it in cells."""

        def done():
            archive = Outbox(Path(f"{name}.state")).load(Archived) or Archived()
            spooled = archive.raw_bytes == days * ROWS_A_DAY * 3 * 4
            return spooled and (archive.sent == archive.segments or not in_cells)

        self.wait(done, f"the archive of {name}", 120)

    def deliver(self, days):
        """Run devices until the cloud has answered so many days, and has all of their signal."""
        self.start_agents(*ARCHIVING)
        for name in ARCHIVING:
            self.await_archive(name, days)
        self.stop(*ARCHIVING)
        for name in HOMES:
            self.once(name)
        self.settle()

    def once(self, name):
        self.start(name, "edge", "run", f"{name}.toml", "--once")
        self.wait(lambda: self.finished(name), "the records")
        self.stop(name)

    def settle(self):
        self.wait(lambda: not any(device.waiting for device in self.status()), "answers")


def admit(rng):
    run("init", "--cloud", ADDRESS)
    for device in (*HOMES, "pump", "gone"):
        tags = ["--tag", "site:leeds"] if device == "home-1" else []
        run("enroll", device, "--read", "role:physio", "--signal", "role:engineer", *tags)
        configure(device)
        sense(device, day=1, rng=rng)
    for device in HOMES:
        label(device, rng)
    run("grant", "engineer", "role:engineer", "clearance=3")
    run("grant", "inspector", "--auditor", "site:leeds")
    run("grant", "leaver", "role:physio")
    for name, tables in JOBS.items():
        write(f"jobs/{name}.toml", tomli_w.dumps({"data": DATA, "model": SHAPE} | tables))


def make_history(fleet, rng):
    """Two days of answers, an erased device, a re-scoring, and a regression on trial."""
    run("revoke", "leaver")
    fleet.connect_homes()
    run("train", "jobs/first.toml")
    run("release")
    fleet.once("gone")
    fleet.settle()
    run("erase", "gone", "--yes")
    run("train", "jobs/cloud-stage.toml", "--cloud-stage-only")
    # A SuperLink leaves in its job file what the cloud leaves in its database.
    write("jobs/ended.checkpoint", Store("cloud-data").checkpoint())
    fleet.stop(*HOMES)
    fleet.deliver(days=1)

    run("release")
    run("rescore")
    for device in HOMES:
        sense(device, day=2, rng=rng)
    fleet.deliver(days=2)

    Path("owner/model").unlink()
    run("train", "jobs/regression.toml", "--local", "--data", "labelled", "-o", "owner/model")
    run("release", "--to", "pump")
    fleet.once("pump")
    fleet.settle()


def leave_jobs(fleet):
    """A withheld model, spent privacy, a tuned plan, and a job that is cut off in its middle."""
    fleet.connect_homes()
    with contextlib.suppress(hf.Error):
        run("train", "jobs/poor.toml")
    assert Path("owner/withheld-model").exists()
    run("train", "jobs/private.toml")
    run("train", "jobs/first.toml", "--superlink", "jobs/waiting.checkpoint")

    def checkpoint():
        return Checkpoint.from_bytes(Store("cloud-data").checkpoint())

    fleet.start("train", "train", "jobs/pending.toml", "--cloud-stage-only")
    fleet.wait(lambda: not checkpoint().ended and checkpoint().rounds, "a round")
    fleet.stop("train", *HOMES)
    assert not checkpoint().ended
    assert Path("owner/job").exists()
    run("doctor", "--profile", "files/machine.profile")
    run("tune", "--budget", 100, "--report", "tuning.html")


def leave_queues(fleet, rng):
    """A third day: unanswered in the cloud, queued on two devices, and still in one's spool."""
    for device in HOMES:
        sense(device, day=3, rng=rng)
    cloud = processes.spawn(serve_with_no_workers)
    fleet.wait(lambda: fleet.status() is not None, "the cloud")
    fleet.once("home-3")
    processes.stop(cloud)

    configure("home-2", every=3600)
    fleet.start_agents(*ARCHIVING)
    fleet.await_archive("home-1", days=3)
    fleet.await_archive("home-2", days=3, in_cells=False)
    fleet.stop(*ARCHIVING)
    configure("home-2")

    run("renew", "--carry", "carried")
    shutil.copy("carried/home-3.terms", "home-3.terms")


def save_reads(folder):
    Path(folder).mkdir(parents=True)
    shutil.copy("engineer.bundle", "reading.bundle")  # `read` would bring the sample's up to date
    reads = {
        "answers": [],
        "first-release": ["--release", 1],
        "daily": ["--summary", "day"],
        "signal": ["--signal"],
    }
    for name, options in reads.items():
        run("read", "reading.bundle", *options, "-o", f"{folder}/{name}.parquet")


def compress(rng):
    """A table and an image that hold their own models, and a table by each learned codec."""
    steps = np.arange(3000)
    flow = 50 * np.sin(steps / 3) + 30 * np.sin(steps / 1.3) + rng.normal(0, 0.02, len(steps))
    lines = [f"{FIRST_NOON + n},{v:.2f},{2 * v + 1:.2f},P{n // 999}\n" for n, v in enumerate(flow)]
    lines[7] = f"{FIRST_NOON + 7},,,\n"
    write("pump.csv", "time,flow,pressure,note\n" + "".join(lines))
    tiles = rng.integers(0, 256, (4, 4, 4), np.uint8)[rng.integers(0, 4, (32, 32))]
    Image.fromarray(tiles.transpose(0, 2, 1, 3).reshape(128, 128)).save("tiles.png")
    run("compress", "pump.csv", "--max-error", 0.05, "--codec", "predictor", "-o", "files/pump.hfz")
    run("compress", "tiles.png", "--max-error", 2, "-o", "files/tiles.hfz")
    for name, back in (("pump", "pump.parquet"), ("tiles", "tiles.png")):
        assert container.read(Path(f"files/{name}.hfz"))[0].model
        run("decompress", f"files/{name}.hfz", "-o", f"files/{back}")
    for codec in ("linear", "vae", "vq", "temporal"):
        model, out = f"files/{codec}.model", f"files/{codec}.hfz"
        options = "--max-error", 0.05, "--block", 64, "--codec", codec, "--fit", model, "-o", out
        run("compress", "labelled/home-1/walk.csv", *options)


def save_library_values(rng):
    """What a program can keep from the documented Python names."""
    import torch

    rows = rng.normal(32, 0.5, (300, 2)).round(2)
    rows[250:, 0] -= 2
    detector = Detector.fit(rows[:200])
    scores, alerts = Monitor(detector, threshold=1).feed(rows)
    times = 1_000_000 * (FIRST_NOON + np.arange(len(rows)))
    segment = Segment.of(rows, times, ["x", "y"], max_error=0.01).to_bytes()
    packer = Packer(cell_bytes=1024)
    for _ in range(3):
        packer.add(segment)

    class Square(torch.nn.Module):
        def forward(self, x):
            return x * x

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), Square(), torch.nn.Linear(2, 2))
    samples = torch.rand(20, 2)
    plan = hf.compile(module, samples, max_error=0.01)
    key = hf.SecretKey.generate(plan)
    evaluation_keys, request = key.evaluation_keys(), key.encrypt(samples[:1])
    reply = hf.Runner(plan, evaluation_keys).run(request)

    authority = hf.Authority.create()
    policy = "2 of (role:doctor, site:leeds, on-call) and clearance >= 3"
    saved = {
        "detector": detector.to_bytes(),
        "segment": segment,
        "cells": b"".join(packer.cell() for _ in range(4)),
        "plan": plan.to_bytes(),
        "secret-key": key.to_bytes(),
        "evaluation-keys": evaluation_keys,
        "request": request,
        "reply": reply,
        "authority": authority.to_bytes(),
        "public-key": authority.public.to_bytes(),
        "attribute-key": authority.issue(["role:doctor", "site:leeds", "clearance=4"]).to_bytes(),
        "auditor-key": authority.issue_auditor("site:leeds", "answer").to_bytes(),
        "sealed": hf.seal(b"data", policy, authority.public),
        "tagged": hf.seal_tagged(b"data", ["site:leeds", "kind:answer"], authority.public),
    }
    for name, data in saved.items():
        write(f"files/{name}", data)
    values = {"rows": rows, "times": times, "scores": scores, "alerts": alerts}
    np.savez_compressed("files/values.npz", decrypted=key.decrypt(reply), **values)


def main(out):
    from hushfleet.models import cloud_plan  # not at the top, where each child would load torch

    certificates.LIFETIME = timedelta(days=7000)
    cloud_plan.usual_windows = lambda recipe: 15  # a short request needs few keys
    rng = np.random.default_rng(0)
    admit(rng)
    save_library_values(rng)
    with Fleet(Path.cwd()) as fleet:
        fleet.start_cloud()
        make_history(fleet, rng)
        compress(rng)
        leave_jobs(fleet)
        save_reads("expected/stored")
        fleet.stop("cloud")
        leave_queues(fleet, rng)
        audit = sys.executable, "-m", "hushfleet_cli", "audit", "--offline", "--json"
        write("expected/actions.jsonl", subprocess.check_output(audit))

        out.mkdir()
        for path in (path for pattern in KEPT.split() for path in Path().glob(pattern)):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, out / path)
        keys.save(Owner.open(Path("owner")).keys, out / "owner/keys", PASSPHRASE, replace=True)

        # What this commit reads once the queues have been delivered.
        fleet.start_cloud()
        fleet.deliver(days=3)
        save_reads(out / "expected/delivered")


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    os.chdir(scratch := tempfile.mkdtemp())
    main(target)
    shutil.rmtree(scratch)  # after a failure it stays, with the logs
