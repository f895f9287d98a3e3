"""Moving keys and releases a piece at a time, so that a link that drops costs only one piece."""

from collections.abc import Iterator
from contextlib import contextmanager

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import IntegrityError
from hushfleet.transport import CALL_TIMEOUT_S, MAX_MESSAGE_BYTES, SMALLEST_PIECE_BYTES, Link
from hushfleet_protos.releases_pb2 import ReleaseQuery

LARGEST_PIECE_BYTES = 2**20
SLOWEST_BYTES_A_SECOND = 1000  # a call's deadline allows for this. Pings find a dead link.
_PIECE_S = 4


def deadline_s(size: int) -> float:
    return CALL_TIMEOUT_S + size / SLOWEST_BYTES_A_SECOND


class PieceSize:
    """A size that starts small, and doubles or halves so that a piece takes a few seconds."""

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self.bytes = SMALLEST_PIECE_BYTES

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = self._clock.monotonic()
        yield
        seconds = self._clock.monotonic() - began
        if seconds < _PIECE_S / 2:
            self.bytes = min(self.bytes * 2, LARGEST_PIECE_BYTES)
        elif seconds > _PIECE_S * 2:
            self.bytes = max(self.bytes // 2, SMALLEST_PIECE_BYTES)


class ReleaseDownload:
    """What has come of a release so far. It is kept in memory from one link to the next."""

    def __init__(self) -> None:
        self._version = 0
        self._received = bytearray()

    def finish(self, cloud: Link, version: int) -> bytes:
        """Fetch the rest of a signed release, and return the whole. The caller must verify it."""
        if version != self._version:
            self._version = version
            self._received.clear()
        size = PieceSize()
        while True:
            query = ReleaseQuery(version=version, offset=len(self._received), limit=size.bytes)
            with size.timing():
                piece = cloud.releases.Fetch(query, timeout=deadline_s(size.bytes))
            self._received += piece.release
            if len(self._received) >= piece.size:
                whole = bytes(self._received)
                self._received.clear()
                return whole
            if not piece.release or piece.size > MAX_MESSAGE_BYTES:
                self._received.clear()
                raise IntegrityError(f"the cloud sends release {version} without end")
