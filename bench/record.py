"""One record of a real cloud stage, beside version 0.1.0 and OpenFHE packed by hand.

Times are processor time on one thread, from request bytes to reply bytes. Version 0.1.0 comes from
this repository's history.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Row, at_least, at_most, main

# isort: split
import numpy as np

from peers import environments, models

RELEASED = "5435260"
SHOWN = ("server_ms", "rekey_ms", "request_bytes", "reply_bytes", "error")


def released(folder: Path) -> dict:
    archive = subprocess.check_output(["git", "archive", RELEASED, "core"], cwd=environments.ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    path = str(folder / "core")
    return environments.run(sys.executable, "with_hushfleet.py", "record", PYTHONPATH=path)


def openfhe(folder: Path) -> dict:
    module, samples, _ = models.record()
    arrays = {name: weights.numpy() for name, weights in module.state_dict().items()}
    x = samples[-1:]
    np.savez(folder / "record.npz", x=x[0].numpy(), y=module(x)[0].detach().numpy(), **arrays)
    python = environments.openfhe_python()
    return environments.run(python, "record_with_openfhe.py", folder / "record.npz")


def measure(_: Path | None) -> Iterator[Row]:
    ours = environments.run(sys.executable, "with_hushfleet.py", "record")
    yield Row("a record: ms", ours["server_ms"])
    yield Row("a record: ms more, if its keys must be loaded", ours["rekey_ms"])
    yield at_most("a record: error", ours["error"], ours["max_error"])
    for name, most in (("request", 90_000), ("reply", 45_000), ("key", 16_000_000)):
        yield at_most(f"a record: {name} bytes", ours[f"{name}_bytes"], most)
    with tempfile.TemporaryDirectory() as scratch:
        for name, peer, target in (("version 0.1.0", released, 3), ("OpenFHE", openfhe, 10)):
            theirs = peer(Path(scratch))
            yield from (
                Row(f"{name}: {key}", value) for key, value in theirs.items() if key in SHOWN
            )
            lead = theirs["server_ms"] / ours["server_ms"]
            yield at_least(f"a record: times as fast as {name}", lead, target)


if __name__ == "__main__":
    main(__doc__, measure)
