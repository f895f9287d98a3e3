"""A fleet on loopback for benchmarks, with a release of the default model's shape."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hushfleet.ml.job_file import DataTable, job_config_for
from hushfleet.release import Release
from hushfleet.support import files
from hushfleet_owner import releases
from support import Fleet, untrained_model

JOB_CONFIG = job_config_for(
    DataTable(("ax", "ay", "az", "wx", "wy", "wz"), "exercise", tuple("abcdefg")).signed()
)


def release_demo_model(fleet: Fleet) -> Release:
    files.write(fleet.owner.model_path, untrained_model(JOB_CONFIG).to_bytes())
    return releases.release(fleet.owner)


@contextmanager
def demo_fleet() -> Iterator[tuple[Fleet, Release]]:
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        yield fleet, release_demo_model(fleet)
