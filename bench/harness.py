"""What every benchmark shares: its options, its clock and its output. Import it first."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

# One thread everywhere, the peers' processes too. The libraries read this when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
sys.path.append(str(Path(__file__).parent.parent / "tests"))  # for the test kit

import hushfleet  # noqa: F401  (it turns telemetry off)


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    target: float | None = None
    met: bool | None = None


def at_least(name: str, value: float, target: float) -> Row:
    return Row(name, float(value), target, bool(value >= target))


def at_most(name: str, value: float, target: float) -> Row:
    return Row(name, float(value), target, bool(value <= target))


def cpu_ms(work: Callable[[], object], repeats: int = 9) -> float:
    """The median processor time of a call."""
    spent = []
    for _ in range(repeats):
        began = time.process_time()
        work()
        spent.append(time.process_time() - began)
    return statistics.median(spent) * 1e3


def main(description: str | None, measure: Callable[[Path | None], Iterable[Row]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="the folder of data sets")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    rows = measure(options.data)
    if options.json:
        print(json.dumps([asdict(row) for row in rows]))
        return
    for row in rows:
        verdict = "" if row.met is None else f"{'met' if row.met else 'MISSED'} ({row.target:,g})"
        print(
            f"{row.name:66}{row.value:>14,.{0 if row.value >= 1e3 else 4}f}  {verdict}", flush=True
        )
