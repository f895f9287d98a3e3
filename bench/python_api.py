"""`hf.Client` and `hf.Agent`, by the clock, on the release that the demo trains.

The client's time runs from readings to a frame: the device stage, encryption, a call over gRPC on
loopback, and decryption. The engine's is `Runner.run` alone, in this process. They take turns.
The agent's runs from a push to its answers, while it seals and sends what came before.
"""

import statistics
import tempfile
import time
from functools import partial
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


def readings(release, windows):
    schema = release.job_config.data
    rows = schema.window + (windows - 1) * schema.hop
    return np.random.default_rng(0).normal(size=(rows, len(schema.channels)))


def direct_calls(release, bundle):
    key = hf.SecretKey.generate(release.plan)
    runner = hf.Runner(release.plan, key.evaluation_keys())
    request = key.encrypt(np.zeros((1, *release.plan.contract.request.shape)))
    with hf.Client(bundle) as client:
        first = seconds(lambda: client.infer(readings(release, 1)))
        yield Row("infer: the first call, with its keys, s", first)
        full = release.windows_per_request
        for windows, requests in ((1, 1), (full, 1), (10 * full, 10)):
            rows = readings(release, windows)
            pairs = [
                (seconds(partial(client.infer, rows)), seconds(partial(runner.run, request)))
                for _ in range(TURNS if requests == 1 else 5)
            ]
            added = statistics.median(ours / (requests * bare) - 1 for ours, bare in pairs)
            name = f"infer, {windows} windows"
            yield Row(f"{name}: ms", 1e3 * statistics.median(ours for ours, _ in pairs))
            yield at_most(f"{name}: added to the engine's time", added, 0.2)


def pushes(release, bundle):
    hop = release.job_config.data.hop
    with hf.Agent(bundle) as agent:
        agent.push(readings(release, 1))
        for windows, count in ((1, 2000), (64, 40)):
            rows = readings(release, windows)[-windows * hop :]
            each = [1e3 * seconds(partial(agent.push, rows)) / windows for _ in range(count)]
            yield Row(f"push, {windows} windows: median, ms a window", statistics.median(each))
            yield Row(f"push, {windows} windows: mean, ms a window", statistics.mean(each))


def measure(data):
    with tempfile.TemporaryDirectory() as scratch:
        hushfleet("demo", "--out", demo := Path(scratch, "demo"))
        with Fleet(folder := Path(scratch, "direct")):
            fleet = hf.Fleet(folder / "owner")
            release = fleet.release(demo / "fleet/owner/model")
            yield from direct_calls(release, fleet.enroll("direct", read="role:reader"))
            yield from pushes(release, fleet.enroll("pushing", read="role:reader"))


if __name__ == "__main__":
    main(__doc__, measure)
