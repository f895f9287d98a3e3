"""What a command or a call costs, and how that grows when its input grows tenfold."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import Row, at_most

TIMES = 10
SLACK = 1.3  # for caches that the larger input no longer fits, and for noise


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def command(*arguments: object, cwd: Path | None = None) -> Cost:
    """The processor time and peak memory of `hushfleet ...`, with the children that it awaits."""
    line = [sys.executable, "-m", "hushfleet_cli", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(line, cwd=cwd, stdout=subprocess.DEVNULL, stderr=errors)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            errors.seek(0)
            raise RuntimeError(errors.read())
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)


def call(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> Cost:
    """The time of one call, and how far it raises this process's resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, began = _peak_megabytes(), clock()
    work()
    return Cost(clock() - began, _peak_megabytes() - before)


def _peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def growth(name: str, usual: Cost, tenfold: Cost, needs: float = TIMES) -> Iterator[Row]:
    """`needs` is how many times more work the larger job is: 1 if its size should not matter."""
    yield Row(f"{name}: seconds", usual.seconds)
    yield Row(f"{name}: MB", usual.megabytes)
    yield at_most(f"{name}, tenfold: times as long", tenfold.seconds / usual.seconds, needs * SLACK)
    yield Row(f"{name}, tenfold: MB", tenfold.megabytes)
