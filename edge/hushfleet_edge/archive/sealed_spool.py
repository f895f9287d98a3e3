"""Where compressed segments wait for their cells, in a form that the card alone does not open."""

from pathlib import Path

from hushfleet.access.abe import envelope
from hushfleet.records import SealedSegment
from hushfleet_edge.storage import Spool
from hushfleet_edge.uplink.sealing import Sealer


class SealedSpool:
    """Seals each segment under a key that is only in memory, and stores it with that key wrapped.

    The run that sealed a segment opens it again, and sends it bare inside its cells. A later run
    cannot, and sends it as it is, for readers under the signal policy to open.
    """

    def __init__(self, folder: Path, sealer: Sealer) -> None:
        self.files = Spool(folder)
        self.files.open()
        self._sealer = sealer
        self._own_keys = dict[tuple[bytes, ...], bytes]()  # by their wrapped copies
        self._seal_bare_segments()

    def put(self, number: int, segment: bytes) -> None:
        key, wrapped = self._sealer.spool_key()
        self._own_keys[wrapped] = key
        sealed = SealedSegment(wrapped, envelope.encrypt(key, segment, b""))
        self.files.put(number, sealed.to_bytes())

    def get(self, number: int) -> bytes | None:
        """Return a segment as it is to be sent, or None if its file is gone or damaged."""
        if not (data := self.files.get(number)):
            return None
        sealed = SealedSegment.from_bytes(data)
        key = self._own_keys.get(sealed.wrapped_key)
        return sealed.opened(key) if key else data

    def _seal_bare_segments(self) -> None:
        """Seal what Hushfleet 0.1.0 left. The newest goes last, so it shows whether any is bare."""
        numbers = list(self.files.sizes)
        if not numbers or SealedSegment.is_kind_of(self.files.get(numbers[-1]) or b""):
            return
        for number in numbers:
            if (data := self.files.get(number)) and not SealedSegment.is_kind_of(data):
                self.put(number, data)
