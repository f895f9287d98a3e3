"""Verifying a long download's signatures in a second process, while the first one decrypts.

They take as long as all else together. The second process is given only public keys and signed
headers, as they arrive. Whatever it has not vouched for in time, the first verifies itself.
"""

from concurrent.futures import Future

from hushfleet.access.pki import signing
from hushfleet.support import processes

_AT_ONCE = 2000  # a shorter download is not worth a process


class Signatures:
    def __init__(self) -> None:
        self._child: processes.Child | None = None
        self._batch: dict[int, tuple[bytes, bytes]] = {}
        self._signers: dict[int, bytes] = {}  # of each header that is verified, by its place

    def add(self, place: int, signed: bytes, public_key: bytes) -> None:
        """Have a header verified, if there prove to be many."""
        self._batch[place] = signed, public_key
        if len(self._batch) == _AT_ONCE:
            self._child = self._child or processes.Child()
            self._child.submit(_signers, self._batch).add_done_callback(self._note)
            self._batch = {}

    def finish(self) -> None:
        """Let the process exit once it has verified what it was given."""
        if self._child:
            self._child.finish()

    def vouches_for(self, place: int, public_key: bytes) -> bool:
        """Whether the header at this place is known to be signed by this key."""
        return self._signers.pop(place, None) == public_key

    def _note(self, done: Future[dict[int, bytes]]) -> None:
        if not done.exception():
            self._signers.update(done.result())


def _signers(batch: dict[int, tuple[bytes, bytes]]) -> dict[int, bytes]:
    return {place: key for place, (signed, key) in batch.items() if signing.is_signed(signed, key)}
