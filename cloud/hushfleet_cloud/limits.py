"""What one device, and all of them together, may ask. Past a limit they are told to come back."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import InputError, Overloaded

MAX_RECORD_BYTES = 16 * 2**20
MAX_KEY_BYTES = 256 * 2**20
MAX_KEYS_A_DAY = 100
# A token bucket for each device, on each replica.
RECORDS_A_SECOND = 20
RECORD_BURST = 1000
MAX_WAITING = 100_000  # records with no result yet
OPEN_CALLS = 32  # of any kind, for each caller
UPLOAD_IDLE_S = 300


@dataclass
class Slots:
    """Bounds the calls under way, in all and for each caller.

    It refuses where a semaphore would queue, since each waiting call holds its bytes.
    """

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


class Limits:
    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._calls = Slots(total=64, each=8)
        self._bulk = Slots(total=48)
        self._uploads = Slots(total=16, each=1)
        self._refilled_at: dict[str, float] = {}  # when each device's bucket will be full again

    @contextmanager
    def admitting(self, device: str, size: int) -> Iterator[None]:
        """Let a request of this many bytes run, unless it is too large, too soon or too many."""
        if size > MAX_RECORD_BYTES:
            raise InputError(f"a request may take at most {MAX_RECORD_BYTES >> 20} MiB")
        now = self._clock.monotonic()
        due = max(self._refilled_at.get(device, 0), now) + 1 / RECORDS_A_SECOND
        if due - now > RECORD_BURST / RECORDS_A_SECOND:
            raise Overloaded(f"a device may send {RECORDS_A_SECOND} requests a second")
        with self._calls.taken(device):
            self._refilled_at[device] = due
            yield

    def storing_in_bulk(self, device: str) -> AbstractContextManager[None]:
        """Let a request wait for the object store, unless that would leave reports no room."""
        return self._bulk.taken(device)

    async def gather_keys(self, device: str, pieces: AsyncIterator[bytes]) -> bytes:
        """Join the pieces of an upload of evaluation keys."""
        with self._uploads.taken(device):
            whole = bytearray()
            while (piece := await _next(pieces)) is not None:
                whole += piece
                check_key_size(len(whole))
            return bytes(whole)


def check_key_size(size: int) -> None:
    if size > MAX_KEY_BYTES:
        raise InputError(f"evaluation keys may take at most {MAX_KEY_BYTES >> 20} MiB")


async def _next(pieces: AsyncIterator[bytes]) -> bytes | None:
    try:
        return await asyncio.wait_for(anext(pieces, None), UPLOAD_IDLE_S)
    except TimeoutError:
        raise Overloaded("the upload has stalled") from None
