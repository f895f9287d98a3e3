"""The reference head, 32 -> 64 -> square -> 6, and the measurement that every peer shares."""

import json
import statistics
import time

import numpy as np

_rng = np.random.default_rng(0)
W1, B1 = (_rng.uniform(-1, 1, shape) / 32**0.5 for shape in ((64, 32), 64))
W2, B2 = (_rng.uniform(-1, 1, shape) / 64**0.5 for shape in ((6, 64), 6))
INPUTS = _rng.normal(size=(4096, 32))


def head(x):
    return (x @ W1.T + B1) ** 2 @ W2.T + B2


def measure(peer, batch, encrypt, serve, decrypt, key_bytes):
    """Print one JSON line of median CPU times. Requests and replies are lists of bytes."""
    x = INPUTS[:batch]
    times = {"encrypt_ms": [], "server_ms": [], "decrypt_ms": []}
    for _ in range(9 if batch < 100 else 3):
        values = [x]
        for step, spent in zip((encrypt, serve, decrypt), times.values(), strict=True):
            start = time.process_time()
            values.append(step(values[-1]))
            spent.append((time.process_time() - start) * 1e3)
    _, request, reply, y = values
    row = {name: round(statistics.median(spent), 2) for name, spent in times.items()}
    row |= {
        "request_bytes": sum(map(len, request)),
        "reply_bytes": sum(map(len, reply)),
        "key_bytes": key_bytes,
        "max_error": float(abs(np.asarray(y) - head(x)).max()),
    }
    print(json.dumps({"peer": peer, "batch": batch} | row), flush=True)
