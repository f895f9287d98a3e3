"""The demo's steps, in the order of the tutorial."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import tomli_w

from hushfleet.support import files
from hushfleet.support.errors import AccessDenied, Error, InputError, Unreachable
from hushfleet_cli import output
from hushfleet_cli.commands.training import show_far_devices, show_round
from hushfleet_cli.demo.machines import Machines, free_address
from hushfleet_cli.demo.outcome import Outcome, compare
from hushfleet_cli.demo.study import Site, Study, shared_out
from hushfleet_owner import members, releases, training
from hushfleet_owner.folder import Owner
from hushfleet_owner.status import DeviceStatus, status
from hushfleet_reader.reader import Reader

READ_POLICY, SIGNAL_POLICY = "role:physio and site:demo", "role:owner"
READERS = {"physio": ["role:physio", "site:demo"], "billing": ["role:billing"]}
_MARKER = "made-by-hushfleet-demo"


def run(study: Study, out: Path) -> Outcome:
    folder, seconds = _fresh_folder(out / "fleet"), dict[str, float]()
    data = study.job_config.data
    output.progress(
        f"Predicting {data.label!r} ({len(data.classes)} classes) from {', '.join(data.channels)}, "
        f"in windows of {data.window}." + (f" Ignoring {study.ignored}." if study.ignored else "")
    )

    @contextmanager
    def step(name: str, text: str) -> Iterator[None]:
        output.progress(f"[{len(seconds) + 1}/5] {text}")
        began = time.monotonic()
        yield
        seconds[name] = time.monotonic() - began

    with Machines(folder) as machines:
        with step("set up", "Creating an owner, starting the cloud, enrolling a device a site"):
            owner = Owner.create(folder / "owner", free_address(), folder / "cloud.bundle")
            serve = "--bundle", folder / "cloud.bundle", "--data", folder / "cloud-data"
            machines.start("cloud", "cloud", "serve", *serve)
            trainers, testers = _enroll(owner, study, folder)
            for name, held in READERS.items():
                members.grant(owner, name, held, folder / f"{name}.bundle")
            machines.wait(lambda: devices(owner), "the cloud", 120)
            for name in trainers:
                machines.start(name, "edge", "run", folder / f"{name}.toml")
            machines.wait(
                lambda: sum(d.connected for d in status(owner).devices) == len(trainers),
                "devices",
                600,
            )

        with step("train", f"Training on {len(trainers)} devices, through Flower"):
            model = training.train(
                owner, study.job_config, lambda report: show_round(report, study.job_config)
            )
            show_far_devices(model)
            machines.stop(*trainers)

        with step("release", "Compiling the cloud stage for CKKS, and signing the release"):
            release = releases.release(owner)

        with step("answer", f"Replaying {len(testers)} unseen sites, and answering on ciphertext"):
            for name in testers:
                machines.start(name, "edge", "run", folder / f"{name}.toml", "--once")
            machines.wait(lambda: all(map(machines.finished, testers)), "the replays")
            machines.wait(lambda: not any(d.waiting for d in status(owner).devices), "the answers")

        with step("read", f"Reading as a physiotherapist and as billing, under {READ_POLICY!r}"):
            answers, denial = _read(folder)

    streams = [compare(release, site, name, folder, answers) for name, site in testers.items()]
    return Outcome(study, folder, model, release, streams, denial, seconds)


def _fresh_folder(folder: Path) -> Path:
    if (folder / _MARKER).exists():
        shutil.rmtree(folder)
    elif folder.exists():
        raise InputError(f"{folder} exists, and the demo did not make it", "Pass another --out.")
    files.write(folder / _MARKER, b"The next demo replaces this folder.\n")
    return folder


def _enroll(owner: Owner, study: Study, folder: Path) -> tuple[dict[str, Site], dict[str, Site]]:
    """Return the training and the test sites, by the names of their devices."""
    trainers, testers = {}, {}
    sites = shared_out(study, folder.resolve() / "parts")
    if sites != study.training:
        output.progress("A secure sum needs three devices, so three share each training site.")
    for number, site in enumerate(sites + study.test, 1):
        name = f"pi{number}-" + re.sub(r"[^\w.-]", "_", site.name)[:14]
        members.enroll(owner, name, READ_POLICY, SIGNAL_POLICY, folder / f"{name}.bundle")
        settings: dict[str, object] = {"bundle": f"{name}.bundle"}
        if site in sites:
            trainers[name], settings["training"] = site, {"data": str(site.path)}
        else:
            # The recordings are shuffled, so their own times would put the answers in disorder.
            source = {"files": list(map(str, site.recordings)), "read": {"time": []}}
            testers[name], settings["source"] = site, source
        files.write(folder / f"{name}.toml", tomli_w.dumps(settings).encode())
    return trainers, testers


def devices(owner: Owner) -> list[DeviceStatus] | None:
    """None until the cloud is up."""
    try:
        return status(owner).devices
    except Unreachable:
        return None


def _read(folder: Path) -> tuple[pl.DataFrame, str]:
    physio, billing = (Reader(folder / f"{name}.bundle") for name in READERS)
    answers = physio.answers()
    for item in physio.unread:
        raise item.cause
    try:
        billing.answers()
    except AccessDenied:
        return answers, str(billing.unread[0].cause)
    raise Error("billing was not denied", "This is a fault in Hushfleet: please report it.")
