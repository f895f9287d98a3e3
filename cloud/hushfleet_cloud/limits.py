"""What one device, and all of them together, may ask. Past a limit they are told to come back."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from hushfleet.support.errors import InputError, Overloaded

MAX_RECORD_BYTES = 16 * 2**20
MAX_KEY_BYTES = 256 * 2**20
MAX_KEYS_A_DAY = 100
RECORDS_A_SECOND, RECORD_BURST = 20, 1000  # for each device, on each replica
MAX_WAITING = 100_000
OPEN_CALLS = 32  # of any kind, for each caller
CALLS_AT_ONCE, UPLOADS_AT_ONCE = (64, 8), (16, 1)  # in all, and for one device
UPLOAD_IDLE_S = 300


@dataclass
class Slots:
    """Refuses where a semaphore would queue, since each waiting call holds its bytes."""

    total: float = math.inf
    each: float = math.inf
    _taken: int = 0
    _held: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def taken(self, caller: str) -> Iterator[None]:
        if self._taken >= self.total or self._held[caller] >= self.each:
            raise Overloaded("it is busy")
        self._taken += 1
        self._held[caller] += 1
        try:
            yield
        finally:
            self._taken -= 1
            self._held[caller] -= 1


@dataclass(frozen=True)
class Limits:
    calls: Slots = field(default_factory=lambda: Slots(*CALLS_AT_ONCE))
    uploads: Slots = field(default_factory=lambda: Slots(*UPLOADS_AT_ONCE))
    _paid_until: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def admitting(self, device: str, size: int) -> Iterator[None]:
        if size > MAX_RECORD_BYTES:
            raise InputError(f"a request may take at most {MAX_RECORD_BYTES >> 20} MiB")
        now = time.monotonic()
        due = max(self._paid_until.get(device, 0), now) + 1 / RECORDS_A_SECOND
        if due - now > RECORD_BURST / RECORDS_A_SECOND:
            raise Overloaded(f"a device may send {RECORDS_A_SECOND} requests a second")
        with self.calls.taken(device):
            self._paid_until[device] = due
            yield

    async def gather_keys(self, device: str, pieces: AsyncIterator[bytes]) -> bytes:
        with self.uploads.taken(device):
            whole = bytearray()
            while (piece := await _next(pieces)) is not None:
                whole += piece
                if len(whole) > MAX_KEY_BYTES:
                    raise InputError(f"evaluation keys may take at most {MAX_KEY_BYTES >> 20} MiB")
            return bytes(whole)


async def _next(pieces: AsyncIterator[bytes]) -> bytes | None:
    try:
        return await asyncio.wait_for(anext(pieces, None), UPLOAD_IDLE_S)
    except TimeoutError:
        raise Overloaded("the upload has stalled") from None
