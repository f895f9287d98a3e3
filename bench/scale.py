"""Every command, Python name and gRPC call, on a usual input and on one ten times as large.

Inputs are generated, in shapes that no default was chosen on. A module in `scaling/` covers each
area, and `python -m scaling.AREA`, in this folder, runs it alone.
"""

import importlib
from collections.abc import Iterator
from pathlib import Path

from harness import Row, main

AREAS = ("inference", "files", "training", "agent", "fleet")


def measure(data: Path | None) -> Iterator[Row]:
    for area in AREAS:
        yield from importlib.import_module(f"scaling.{area}").measure(data)


if __name__ == "__main__":
    main(__doc__, measure)
