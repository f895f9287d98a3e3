"""What a device had stored when it was revoked, so that its key can add and replace nothing.

The cloud lists the digests of the device's records, one list for each of its key periods. The owner
signs one digest of all those lists, the pin, into every reader's grant.
"""

from collections.abc import Mapping

from hushfleet.records import sha256
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document
from hushfleet.support.hashing import digest

RECORD_DIGEST_BYTES = 20


def record_digest(signed_header: bytes) -> bytes:
    return sha256(signed_header)[:RECORD_DIGEST_BYTES]


class Inventory(Document, frozen=True):
    """One period's list, with what ties it to the pin."""

    KIND = "inventory"

    records: bytes  # their digests, end to end
    periods: tuple[bytes, ...]  # the digest of each of the device's lists

    def checked(self, pin: bytes) -> frozenset[bytes]:
        """Return the records' digests, if this is part of what the owner has pinned."""
        if digest(*self.periods) != pin or sha256(self.records) not in self.periods:
            raise IntegrityError("the list of its records is not the one that the owner pinned")
        starts = range(0, len(self.records), RECORD_DIGEST_BYTES)
        return frozenset(self.records[start : start + RECORD_DIGEST_BYTES] for start in starts)


class PinnedRecords(Document, frozen=True):
    """The owner's copy of all the lists of one revoked key."""

    KIND = "pinned records"

    by_key_id: dict[bytes, bytes]

    @property
    def pin(self) -> bytes:
        return digest(*self._periods())

    @property
    def count(self) -> int:
        """How many records there are. Each list also has its period's wrapped keys."""
        return sum(len(listed) // RECORD_DIGEST_BYTES - 1 for listed in self.by_key_id.values())

    def inventories(self) -> Mapping[bytes, Inventory]:
        periods = self._periods()
        return {key_id: Inventory(listed, periods) for key_id, listed in self.by_key_id.items()}

    def _periods(self) -> tuple[bytes, ...]:
        return tuple(sorted(map(sha256, self.by_key_id.values())))
