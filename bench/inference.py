"""Encrypted inference beside TenSEAL's tensor API and OpenFHE: one thread, processor time."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import Row, at_least, at_most, cpu_ms, main

# isort: split
import numpy as np
import torch
from torch import nn

import hushfleet as hf
from peers import reference
from peers.environments import PEERS, openfhe_python

MAX_ERROR = 1e-3


class Square(nn.Module):
    def forward(self, x):
        return x * x


@dataclass(frozen=True)
class Timing:
    encrypt_ms: float
    server_ms: float
    decrypt_ms: float
    request_bytes: int
    reply_bytes: int
    key_bytes: int
    max_error: float


def peer(python: str | Path, script: str) -> dict[int, Timing]:
    printed = subprocess.check_output([python, "-B", PEERS / script], text=True)
    rows = [json.loads(line) for line in printed.splitlines()]
    return {row["batch"]: Timing(*(row[name] for name in Timing.__annotations__)) for row in rows}


def ours(module: nn.Module, samples: np.ndarray, x: np.ndarray) -> Timing:
    """Compile on the samples, and time on other inputs, from bytes to bytes."""
    plan = hf.compile(module, samples, batch=len(x), max_error=MAX_ERROR)
    key = hf.SecretKey.generate(plan)
    keys = key.evaluation_keys()
    runner, request = hf.Runner(plan, keys), key.encrypt(x)
    reply = runner.run(request)
    error = np.abs(key.decrypt(reply) - module.double()(torch.tensor(x)).detach().numpy()).max()
    return Timing(
        cpu_ms(lambda: key.encrypt(x)),
        cpu_ms(lambda: runner.run(request)),
        cpu_ms(lambda: key.decrypt(reply)),
        len(request),
        len(reply),
        len(keys),
        float(error),
    )


def dense(*widths: int) -> nn.Sequential:
    layers = [(nn.Linear(a, b), Square()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))[:-1]


def reference_head() -> nn.Module:
    head = dense(32, 64, 6).double()
    weights = reference.W1, reference.B1, reference.W2, reference.B2
    head.load_state_dict(dict(zip(head.state_dict(), map(torch.tensor, weights), strict=True)))
    return head


def basics(name: str, timing: Timing) -> Iterator[Row]:
    yield Row(f"{name}: server ms", timing.server_ms)
    yield at_most(f"{name}: error", timing.max_error, MAX_ERROR)


def measure(_: Path | None) -> Iterator[Row]:
    torch.manual_seed(0)
    rng = np.random.default_rng(1)
    peers = {
        "TenSEAL": peer(sys.executable, "with_tenseal.py"),
        "OpenFHE": peer(openfhe_python(), "with_openfhe.py"),
    }
    samples = rng.normal(size=(4096, 32))
    head = {n: ours(reference_head(), samples, reference.INPUTS[:n]) for n in (1, 8, 64, 512, 4096)}

    for batch, target in ((1, 10), (4096, 40)):
        name, timing = f"head, batch {batch}", head[batch]
        theirs = [timings[batch] for timings in peers.values()]
        for label, other in zip(peers, theirs, strict=True):
            yield Row(f"{name}: {label} server ms", other.server_ms)
        yield from basics(name, timing)
        lead = min(other.server_ms for other in theirs) / timing.server_ms
        yield at_least(f"{name}: times as fast as the faster peer", lead, target)
        fastest = min(other.encrypt_ms for other in theirs)
        yield at_most(f"{name}: encrypt ms, against the faster peer", timing.encrypt_ms, fastest)
        yield Row(f"{name}: decrypt ms", timing.decrypt_ms)
    yield at_most("head, batch 1: request bytes", head[1].request_bytes, 140_000)
    yield at_most("head, batch 1: reply bytes", head[1].reply_bytes, 80_000)
    yield at_most("head, batch 1: key bytes", head[1].key_bytes, 8_000_000)
    yield at_most("head, batch 4096: request bytes a sample", head[4096].request_bytes / 4096, 1100)

    each = {batch: timing.server_ms / batch for batch, timing in head.items()}
    for smaller, batch in itertools.pairwise(each):
        yield at_most(f"head, batch {batch}: server ms a sample", each[batch], each[smaller])

    stack = nn.Sequential(
        nn.Conv1d(32, 32, 2),
        Square(),
        nn.Conv1d(32, 32, 2, dilation=2),
        Square(),
        nn.Conv1d(32, 6, 1),
    )
    timing = ours(stack, rng.uniform(-1, 1, (32, 32, 128)), rng.uniform(-1, 1, (1, 32, 128)))
    yield from basics("convolutions, 128 steps", timing)
    ratio = timing.server_ms / peers["OpenFHE"][1].server_ms
    yield at_most("convolutions, 128 steps: against OpenFHE's one sample", ratio, 3)

    for widths in ((256, 256, 6), (32, 64, 64, 6)):
        module, samples = dense(*widths), rng.normal(size=(4096, widths[0]))
        for batch in (1, 4096):
            timing = ours(module, samples, rng.normal(size=(batch, widths[0])))
            yield from basics(f"{'-'.join(map(str, widths))}, batch {batch}", timing)


if __name__ == "__main__":
    main(__doc__, measure)
