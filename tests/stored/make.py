"""Write a sample of every stored format, with throwaway keys: python tests/stored/make.py FOLDER

Run it once for each release that changes a format, and never change a folder that it has made.
"""

import shutil
import sys
from datetime import timedelta
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import hushfleet as hf
from hushfleet.access.pki import certificates
from hushfleet.data.schema import Schema
from hushfleet.ml import cloud_plan
from hushfleet.ml.config import JobConfig, ModelConfig
from hushfleet.support import files
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_owner import backup, changes, releases
from support import CLASSES, Fleet, hushfleet, untrained_model, write_site

JOB_CONFIG = JobConfig(
    Schema(("x", "y", "z"), "activity", CLASSES, window=16),
    ModelConfig(filters=4, blocks=1, latent=2, cloud_blocks=1, cloud_kernel=2),
)
KEPT = """owner owner.backup cloud.bundle pi.bundle physio.bundle pi.toml pi.state cloud.backup
    answers.csv recordings walk.hfz walk.model plan key request sealed"""


def main(folder):
    certificates.LIFETIME = timedelta(days=7000)
    cloud_plan.usual_windows = lambda job_config: 15  # a short request needs few keys
    folder.mkdir()
    site = write_site(folder / "recordings", 0, rows=64)
    (site / "walk.csv").rename(folder / "walk.csv")
    with Fleet(folder) as fleet:
        files.write(fleet.owner.model_path, untrained_model(JOB_CONFIG).to_bytes())
        releases.release(fleet.owner)
        fleet.enroll("pi", source={"files": ["recordings"]})
        physio = fleet.grant("physio", "role:physio", "site:test")
        fleet.grant("leaver", "role:physio")
        changes.revoke(fleet.owner, "leaver")
        fleet.replay("pi")
        physio.answers().write_csv(folder / "answers.csv")
        hushfleet("cloud", "backup", "cloud.backup", cwd=folder)
        backup.back_up(fleet.owner, folder / "owner.backup")

        fleet.stop("cloud")  # so that one record stays in the device's queue
        (folder / "walk.csv").rename(site / "walk.csv")
        fleet.start("pi", "edge", "run", folder / "pi.toml")
        fleet.wait(lambda: Outbox(folder / "pi.state").backlog, "a queued record", 60)

    compress = "compress", site / "walk.csv", "--max-error", 0.01
    hushfleet(*compress, "--fit", "walk.model", "-o", "walk.hfz", cwd=folder)
    total = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(total.weight)
    plan = hf.compile(total, [[0, 1], [1, 0]])
    key = hf.SecretKey.generate(plan)
    for name, data in {
        "plan": plan.to_bytes(),
        "key": key.to_bytes(),
        "request": key.encrypt([[0.5, 0.25]]),
        "sealed": hf.seal(b"data", "role:physio", fleet.owner.ledger.generations[0].public),
    }.items():
        (folder / name).write_bytes(data)
    for path in folder.iterdir():
        if path.name not in KEPT.split():
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
