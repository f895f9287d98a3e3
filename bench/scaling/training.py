"""`train` and `release`, and a round's secure sum, as devices, data and the model grow."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import tomli_w
from flwr.app import Message

from harness import Row, main
from hushfleet.federation import messages
from hushfleet.ml import job_file
from hushfleet.secagg import protocol
from hushfleet.support import logs
from hushfleet_cli.demo.machines import Machines, free_address
from hushfleet_owner.folder import Owner
from scaling import costs
from simulation import Simulation
from support import devices


@dataclass(frozen=True)
class Case:
    sites: int = 3
    files: int = 8  # at each site
    rows: int = 4000  # in each file
    channels: int = 5
    classes: int = 4
    filters: int = 48
    window: int = 100
    rounds: int = 3
    steps: int = 24
    validation: float = 0.15

    def write(self, folder: Path) -> Path:
        """The sites' data, and beside it the job, which is returned."""
        rng, names = np.random.default_rng(0), [f"c{n}" for n in range(self.channels)]
        for site, file in np.ndindex(self.sites, self.files):
            labels = (file + np.arange(self.rows) // 1000) % self.classes
            values = rng.normal(labels[:, None], 1, (self.rows, self.channels))
            (path := folder / "data" / str(site) / f"{file}.csv").parent.mkdir(0o700, True, True)
            pl.DataFrame(values, names).with_columns(y=labels).write_csv(path, float_precision=3)
        data = {"channels": names, "label": "y", "classes": [*range(self.classes)]}
        job = {
            "data": data | {"window": self.window},
            "model": {"filters": self.filters},
            "training": {"rounds": self.rounds, "steps": self.steps, "validation": self.validation},
        }
        (folder / "job.toml").write_text(tomli_w.dumps(job))
        return folder / "job.toml"


USUAL, TABLE = Case(), Case(window=1, files=1, rows=20_000)
ROUND = Case(sites=10, files=1, rounds=1, steps=1, validation=0)
TENFOLD = {
    "rows": replace(USUAL, rows=40_000),
    "files": replace(USUAL, files=80),
    "channels": replace(USUAL, channels=50),
    "classes": replace(USUAL, classes=40),
    "parameters": replace(USUAL, filters=176),
}


def local(case: Case, model: Path) -> costs.Cost:
    with tempfile.TemporaryDirectory() as scratch:
        job = case.write(Path(scratch))
        model.unlink(missing_ok=True)
        return costs.command("train", job, "--local", "--data", job.parent / "data", "-o", model)


def fleet_round(case: Case, dropping: int = 0) -> costs.Cost:
    """A device's share of a round with one step, the cloud's work included."""

    class Fleet(Simulation):
        def deliver(self, message: Message) -> Message | None:
            masks = len(marks) > 1 and isinstance(messages.request(message), protocol.Delivered)
            dropped = masks and message.metadata.dst_node_id < 2 + dropping
            return None if dropped else super().deliver(message)

    with tempfile.TemporaryDirectory() as scratch:
        folder, marks = Path(scratch), list[float]()
        job_config, _ = job_file.read(case.write(folder))
        fleet = Fleet(folder, sorted((folder / "data").iterdir()))
        whole = costs.call(
            lambda: fleet.train(job_config, lambda _: marks.append(time.process_time()))
        )
    return costs.Cost((marks[2] - marks[1]) / case.sites, whole.megabytes / case.sites)


def measure(data: Path | None) -> Iterator[Row]:
    logs.start()
    with tempfile.TemporaryDirectory() as scratch, Machines(Path(scratch)) as machines:
        folder = Path(scratch)
        owner = Owner.create(folder / "owner", free_address(), folder / "cloud.bundle")
        places = "--bundle", folder / "cloud.bundle", "--data", folder / "cloud-data"
        machines.start("cloud", "cloud", "serve", *places, "--workers", 1)
        machines.wait(lambda: devices(owner) is not None, "the cloud", 120)
        trained = local(USUAL, owner.model_path)
        released = costs.command("release", cwd=folder)
        for name, case in TENFOLD.items():
            yield from costs.growth(
                f"train --local, {name}", trained, local(case, owner.model_path)
            )
            if name in ("classes", "parameters"):
                larger = costs.command("release", cwd=folder)
                yield from costs.growth(f"release, {name}", released, larger)
        tables = (local(case, owner.model_path) for case in (TABLE, replace(TABLE, rows=200_000)))
        yield from costs.growth("train --local, a table's rows", *tables)

    fleet_round(replace(ROUND, sites=3))  # loads torch
    usual, hundred = fleet_round(ROUND), replace(ROUND, sites=100)
    yield from costs.growth("a round for each device, devices", usual, fleet_round(hundred))
    dropouts = fleet_round(ROUND, 1), fleet_round(hundred, 10)
    yield from costs.growth("the same with a tenth dropping out", *dropouts)
    for name, case in {
        "rows": replace(ROUND, rows=40_000),
        "parameters": replace(ROUND, filters=176),
    }.items():
        yield from costs.growth(f"a round for each device, {name}", usual, fleet_round(case))


if __name__ == "__main__":
    main(__doc__, measure)
