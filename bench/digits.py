"""The three MNIST shapes of Orion's paper, beside Orion: one thread, processor time.

Orion's time leaves out reading the request and writing the reply, and it promises no error.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from harness import Row, at_least, at_most, main
from peers import environments

SHAPES = {"mlp": ("MLP", 8), "lola": ("LoLA", 6), "lenet": ("LeNet", 4)}  # Orion's name, the target


def measure(_: Path | None) -> Iterator[Row]:
    for name, (orions_name, target) in SHAPES.items():
        ours = environments.run(sys.executable, "with_hushfleet.py", name)
        if "refused" in ours:
            print(f"{name}: {ours['refused']}", file=sys.stderr)
            yield at_least(f"{name}: times as fast as Orion", 0, target)
            continue
        theirs = environments.run(environments.orion_python(), "with_orion.py", orions_name)
        yield Row(f"{name}: ms", ours["server_ms"])
        yield at_most(f"{name}: error", ours["error"], ours["max_error"])
        yield at_most(f"{name}: peak memory, GiB", ours["peak_gib"], 4)
        yield Row(f"{name}: Orion's ms", theirs["server_ms"])
        yield Row(f"{name}: Orion's error", theirs["error"])
        lead = theirs["server_ms"] / ours["server_ms"]
        yield at_least(f"{name}: times as fast as Orion", lead, target)


if __name__ == "__main__":
    main(__doc__, measure)
