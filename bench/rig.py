"""A fleet on loopback for benchmarks, with a release of the default model's shape."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for its fleet and its devices

from hushfleet import files
from hushfleet.models.job_file import DataTable, recipe_for
from hushfleet.owner import releases
from hushfleet.release import Release
from support import Fleet, untrained_model

RECIPE = recipe_for(
    DataTable(("ax", "ay", "az", "wx", "wy", "wz"), "exercise", tuple("abcdefg")).signed()
)


@contextmanager
def demo_fleet() -> Iterator[tuple[Fleet, Release]]:
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        files.write(fleet.owner.model_path, untrained_model(RECIPE).to_bytes())
        yield fleet, releases.release(fleet.owner)
