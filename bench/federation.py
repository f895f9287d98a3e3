"""Federated training: its accuracy beside pooling and with a liar, its upload, and its cost.

Accuracy runs the real apps and secure sum in one thread, with default settings, on sites that
never train or validate. Each figure is the mean of three seeds. The runs share the cores.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import tomli_w
from msgspec.structs import replace

import harness  # first: it sets the thread count
import hushfleet as hf
from harness import Row, at_least, at_most
from hushfleet.data.options import ReadOptions
from hushfleet.data.recordings import Recording, read_recordings
from hushfleet.data.schema import Schema
from hushfleet.data.tables import find_tables, read_table
from hushfleet.federation import pooled, updates
from hushfleet.job import TrainedModel
from hushfleet.ml import cloud_plan, export, training
from hushfleet.ml.config import JobConfig
from hushfleet.ml.job_file import DataTable, ModelTable, TrainingTable, job_config_for
from hushfleet.support import logs, processes
from hushfleet_cli.demo.machines import Machines, free_address
from hushfleet_cli.demo.study import SHOULDER
from hushfleet_owner import members
from hushfleet_owner.folder import Owner
from hushfleet_owner.training import train
from liars import Lie, lying, reversed_update, sign_flip
from peers import superlink
from simulation import Simulation
from support import ROOT, devices

Split = tuple[
    JobConfig, list[Path], list[Path]
]  # the job, the sites that train, and those that test

T = TypeVar("T")

SEEDS, FOLDS = (0, 1, 2), 5
TARGETS = {"shoulder": 0.90, "motionsense": 0.95, "heart_hospitals": 0.81}
AXES = ("ax", "ay", "az", "wx", "wy", "wz")
EXERCISES = DataTable(AXES, "exercise", ("ABD", "ER", "FEL", "IR", "PEN", "ROW", "TRAP")).signed()
ACTIVITIES = DataTable(AXES, "activity", ("dws", "jog", "sit", "std", "ups", "wlk")).signed()
HEART = Schema(
    tuple(map(str, range(1, 14))),
    "14",
    (0, 1),
    1,
    read=ReadOptions(missing=("5=0",)),  # cholesterol
    aliases=dict.fromkeys("234", 1),
)
RECORDING = SHOULDER / "s01" / "pen_left.csv.gz"
RELEASED_COMMIT = "5435260"
# Each of these fleets has nine devices. With `min_devices` at 4 they are too few for buckets.
LIAR_TRIALS: dict[str, tuple[int, Lie]] = {
    "one sum": (4, lambda number, arrays: arrays),
    "buckets": (3, lambda number, arrays: arrays),
    "a step of length 30": (3, reversed_update(length=30, devices=9)),
    "its update, reversed and doubled": (3, sign_flip(2)),
}
# About 100,000 parameters, and as little training as a job can ask for.
IDLE = job_config_for(
    EXERCISES,
    ModelTable(filters=70).signed(),
    TrainingTable(steps=1, batch=1, validation=0).signed(),
)


def measure(data: Path | None) -> Iterator[Row]:
    logs.start()
    yield from overhead()  # by the clock, so before anything else runs
    yield from round_costs()
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        studies = {"shoulder": by_person(data / "shoulder" if data else SHOULDER, EXERCISES, 2)}
        if data:
            studies["motionsense"] = by_person(data / "motionsense", ACTIVITIES, 6)
            studies["heart_hospitals"] = by_fold(data / "heart_hospitals", Path(scratch))
        sent = pool.submit(in_own_process, upload)
        queued = {
            name: [
                [pool.submit(in_own_process, trial, *split, local) for local in (False, True)]
                for split in splits
            ]
            for name, splits in studies.items()
        }
        lied_to = {
            name: [pool.submit(in_own_process, liar_trial, data, name, seed) for seed in SEEDS]
            for name in (LIAR_TRIALS if data else ())
        }
        yield from sent.result()
        for name, runs in queued.items():
            fleet, local = zip(*([run.result() for run in pair] for pair in runs), strict=True)
            print(f"{name}, each run: {fleet}; pooled: {local}", file=sys.stderr, flush=True)
            yield from summary(name, *np.mean(fleet, 0), np.mean(local, 0)[1])
        if lied_to:
            yield from liar_summary({n: [r.result() for r in runs] for n, runs in lied_to.items()})


def in_own_process(work: Callable[..., T], *arguments: object) -> T:
    with processes.Child() as child:
        child.submit(logs.start)
        return child.submit(work, *arguments).result()


def trial(job_config: JobConfig, seen: list[Path], unseen: list[Path], local: bool) -> list[float]:
    """Train on some sites, as a fleet or pooled, and test on others."""
    if local:
        model = pooled.train(
            job_config, {str(s): read_recordings(s, job_config.data) for s in seen}
        )
    else:
        with tempfile.TemporaryDirectory() as folder:
            model = Simulation(Path(folder), seen).train(job_config)
    test = [read_recordings(site, job_config.data) for site in unseen]
    return accuracies(model, test, encrypted=not local and job_config.data.window > 1)


def liar_trial(data: Path, name: str, seed: int) -> list[float]:
    """Train on nine people of motionsense, and return the cloud's accuracy and the suspect sums."""
    min_devices, lie = LIAR_TRIALS[name]
    people = sorted(path for path in (data / "motionsense").iterdir() if path.is_dir())
    settings = TrainingTable(seed=seed, min_devices=min_devices).signed()
    with tempfile.TemporaryDirectory() as folder, lying(lie):
        fleet = Simulation(Path(folder), people[:9])
        model = fleet.train(job_config_for(ACTIVITIES, training=settings))
    test = [read_recordings(site, ACTIVITIES) for site in people[-6:]]
    return [accuracies(model, test, encrypted=False)[1], len(model.suspects)]


def liar_summary(runs: dict[str, list[list[float]]]) -> Iterator[Row]:
    print(f"nine devices, each run: {runs}", file=sys.stderr, flush=True)
    accuracy, suspects = ({n: np.mean(r, 0)[i] for n, r in runs.items()} for i in range(2))
    yield Row("nine honest devices in buckets: the cloud's accuracy", accuracy["buckets"])
    yield at_most("points behind one sum", 100 * (accuracy["one sum"] - accuracy["buckets"]), 1)
    yield Row("sums in which an honest bucket is named", suspects["buckets"])
    for name in list(runs)[2:]:
        yield at_most(f"points lost to {name}", 100 * (accuracy["buckets"] - accuracy[name]), 2)
        yield Row("sums in which a bucket is named", suspects[name])


def accuracies(model: TrainedModel, sites: list[list[Recording]], encrypted: bool) -> list[float]:
    """The device's and the cloud's. Each site is one stream, its recordings in a random order."""
    network = export.network_from(model.job_config, model.weights)
    rng = np.random.default_rng(model.job_config.training.seed)
    streams = [
        training.answer(
            network, [site[i].scaled(model.scaling) for i in rng.permutation(len(site))]
        )
        for site in sites
    ]
    cloud = [stream.cloud_scores for stream in streams]
    if encrypted:
        plan, context = cloud_plan.compile_stage(network), model.job_config.context
        key, steps = hf.SecretKey.generate(plan), plan.contract.request.shape[-1]
        runner, cloud = hf.Runner(plan, key.evaluation_keys()), []
        for stream in streams:
            count, latents = (
                len(stream.labels),
                np.pad(stream.latents.T, ((0, 0), (context, steps))),
            )
            for start in range(0, count, steps - context):
                reply = runner.run(key.encrypt(latents[None, :, start : start + steps]))
                cloud.append(key.decrypt(reply)[0].T[: count - start])
    truth = np.concatenate([stream.labels for stream in streams])
    both = [stream.edge_scores for stream in streams], cloud
    return [float((np.concatenate(scores).argmax(1) == truth).mean()) for scores in both]


def by_person(folder: Path, schema: Schema, held: int) -> Iterator[Split]:
    people = sorted(path for path in folder.iterdir() if path.is_dir())
    for seed in SEEDS:
        yield (
            job_config_for(schema, training=TrainingTable(seed=seed).signed()),
            people[:-held],
            people[-held:],
        )


def by_fold(folder: Path, scratch: Path) -> Iterator[Split]:
    """Each hospital is a device, and gives a fifth of its patients to each fold."""
    frames = [read_table(path).frame for path in find_tables(folder)]
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        folds = [rng.permutation(len(frame)) % FOLDS for frame in frames]
        for fold in range(FOLDS):
            seen, unseen = (scratch / f"{side}-{seed}-{fold}" for side in ("seen", "unseen"))
            for side in (seen, unseen):
                side.mkdir()
                for index, frame in enumerate(frames):
                    rows = frame.filter((folds[index] == fold) == (side is unseen))
                    rows.write_parquet(side / f"{index}.parquet")
            yield (
                job_config_for(HEART, training=TrainingTable(seed=seed).signed()),
                find_tables(seen),
                [unseen],
            )


def summary(name: str, edge: float, cloud: float, local: float) -> Iterator[Row]:
    yield Row(f"{name}: the device's accuracy", float(edge))
    if name == "heart_hospitals":
        yield at_least(f"{name}: the cloud's accuracy", cloud, TARGETS[name])
    else:
        yield at_least(f"{name}: the cloud's accuracy, decrypted", cloud, TARGETS[name])
        yield at_least(f"{name}: fewer errors in the cloud", 1 - (1 - cloud) / (1 - edge), 0.25)
    yield at_most(f"{name}: points behind train --local", 100 * (local - cloud), 2)


def upload() -> list[Row]:
    """All six of a device's messages in a round, as Flower serialises them."""
    job_config, marks = replace(IDLE, training=replace(IDLE.training, rounds=1)), []
    with tempfile.TemporaryDirectory() as folder:
        fleet = Simulation(Path(folder), [RECORDING] * 50)
        model = fleet.train(job_config, lambda _: marks.append(fleet.upload_bytes))
    parameters = len(updates.flatten(model.weights))
    each = (marks[2] - marks[1]) / model.rounds[0].devices / parameters
    return [
        Row("parameters", parameters),
        at_most("upload with 50 devices, bytes a parameter", each, 4.3),
    ]


def round_costs() -> Iterator[Row]:
    """A round's processor time, the cloud's and every device's, beside Hushfleet 0.1.0's.

    Devices train on one window, so nearly all of the time is the protocol's.
    """
    script = Path(superlink.__file__).with_name("released_round.py")
    packages = "protos", "core", "edge", "cloud", "cli"
    with tempfile.TemporaryDirectory() as code:
        archive = subprocess.check_output(
            ["git", "-C", ROOT, "archive", RELEASED_COMMIT, *packages]
        )
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        released = os.environ | {"PYTHONPATH": os.pathsep.join(f"{code}/{p}" for p in packages)}
        for count in (10, 50):
            command = [sys.executable, str(script), str(count), str(RECORDING)]
            before = float(subprocess.check_output(command, env=released))
            now = in_own_process(round_seconds, count)
            yield Row(f"a round of {count} devices, processor seconds", now)
            yield at_most("as a share of version 0.1.0's", now / before, 2)


def round_seconds(count: int) -> float:
    marks: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        fleet = Simulation(Path(folder), [RECORDING] * count)
        job_config = replace(IDLE, training=replace(IDLE.training, rounds=6))
        fleet.train(job_config, lambda _: marks.append(time.process_time()))
    return float(np.median(np.diff(marks)[2:5]))  # rounds 2 to 4, before the cloud stage trains


def overhead() -> Iterator[Row]:
    """Three devices, each a process. Ours also trains one step and saves a checkpoint."""
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as scratch, Machines(Path(scratch)) as machines:
        folder = Path(scratch)
        owner = Owner.create(folder / "owner", free_address(), folder / "cloud.bundle")
        places = "--bundle", folder / "cloud.bundle", "--data", folder / "cloud-data"
        machines.start("cloud", "cloud", "serve", *places, "--workers", 1)
        for name in "abc":
            members.enroll(owner, name, "role:reader", None, folder / f"{name}.bundle")
            data = {"data": str(RECORDING)}
            settings = folder / f"{name}.toml"
            settings.write_text(tomli_w.dumps({"bundle": f"{name}.bundle", "training": data}))
            machines.start(name, "edge", "run", settings)
        machines.wait(lambda: sum(d.connected for d in devices(owner) or ()) == 3, "devices", 600)
        train(owner, IDLE, lambda update: update.round and ends.append(time.monotonic()))
    ours = statistics.median(np.diff(ends))

    with tempfile.TemporaryDirectory() as scratch:
        folder, out = Path(scratch), Path(scratch, "ends.json")
        (folder / "app").mkdir()
        shutil.copy(Path(superlink.__file__).with_name("plain_flower.py"), folder / "app")
        apps = {"serverapp": "plain_flower:server", "clientapp": "plain_flower:client"}
        nodes = [f"node={n}" for n in range(3)]
        superlink.run(
            folder, apps, {"out": str(out)}, nodes, lambda: out.exists() and out.read_text()
        )
        stock = statistics.median(np.diff(json.loads(out.read_text())))
    yield Row("a round with secure aggregation, seconds", ours)
    yield Row("a round on a stock SuperLink without it, seconds", stock)
    yield at_most("round overhead, as a share of SuperLink's", ours / stock, 0.05)


if __name__ == "__main__":
    import federation  # a child process cannot call into `__main__`

    harness.main(__doc__, federation.measure)
