"""What a command or a call costs, and how that grows when its input grows tenfold."""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import Row, at_most

TIMES = 10
SLACK = 1.3  # for caches that the larger input no longer fits, and for noise

# A child's peak memory starts at its parent's, so the parent is this small process.
_TIMER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1e3)
sys.exit(code)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def command(*arguments: object, cwd: Path | None = None) -> Cost:
    """The processor time and peak memory of `hushfleet ...`, with the children that it awaits."""
    line = [sys.executable, "-c", _TIMER, sys.executable, "-m", "hushfleet_cli", *arguments]
    done = subprocess.run(list(map(str, line)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return Cost(*map(float, done.stdout.split()))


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
