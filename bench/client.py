"""What `hf.Client` adds to the engine, by the clock, on the release that the demo trains.

The client's time runs from readings to a frame: the device stage, encryption, a call over gRPC on
loopback, and decryption. The engine's is `Runner.run` alone, in this process. They take turns.
"""

import statistics
import tempfile
import time
from pathlib import Path

from harness import Row, at_most, main
from rig import Fleet

# isort: split
import numpy as np

import hushfleet as hf
from support import hushfleet

TURNS = 21


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def direct_calls(model, folder):
    with Fleet(folder):
        fleet = hf.Fleet(folder / "owner")
        release = fleet.release(model)
        schema = release.job_config.data
        key = hf.SecretKey.generate(release.plan)
        runner = hf.Runner(release.plan, key.evaluation_keys())
        request = key.encrypt(np.zeros((1, *release.plan.contract.request.shape)))
        rng = np.random.default_rng(0)

        def readings(windows):
            return rng.normal(
                size=(schema.window + (windows - 1) * schema.hop, len(schema.channels))
            )

        client = hf.Client(fleet.enroll("direct", read="role:reader"))
        yield Row("the first call, with its keys, s", seconds(lambda: client.infer(readings(1))))
        full = release.windows_per_request
        for windows, requests in ((1, 1), (full, 1), (10 * full, 10)):
            rows = readings(windows)
            pairs = [
                (
                    seconds(lambda rows=rows: client.infer(rows)),
                    seconds(lambda: runner.run(request)),
                )
                for _ in range(TURNS if requests == 1 else 5)
            ]
            added = statistics.median(ours / (requests * bare) - 1 for ours, bare in pairs)
            yield Row(f"{windows} windows: ms", 1e3 * statistics.median(ours for ours, _ in pairs))
            yield at_most(f"{windows} windows: added to the engine's time", added, 0.2)


def measure(data):
    with tempfile.TemporaryDirectory() as scratch:
        hushfleet("demo", "--out", demo := Path(scratch, "demo"))
        yield from direct_calls(demo / "fleet/owner/model", Path(scratch, "direct"))


if __name__ == "__main__":
    main(__doc__, measure)
