"""Numbering windows, so that no crash makes one number stand for two of them."""

import msgspec
import numpy as np

from hushfleet.support.arrays import Ints
from hushfleet.support.formats import Document
from hushfleet_edge.uplink.outbox import Outbox

_RESERVED_AHEAD = 4096


class Reservation(Document, frozen=True):
    """Saved before any of its numbers is used."""

    KIND = "window numbers"

    until: int = 0  # no number from this one on has been used
    skips: dict[int, int] = msgspec.field(default_factory=dict)  # from where to where, in crashes


class WindowNumbers:
    """Gives numbers from `first`, which is that of the first window that no record holds.

    Rows that are read again after a crash get the numbers that they had. But a live sensor's last
    rows may be gone, though they were answered, so new rows skip all that was reserved. Files need
    no reservation, since all of their rows are read again.
    """

    def __init__(self, outbox: Outbox, first: int, *, reserves: bool) -> None:
        self.next = first
        self._outbox = outbox
        self._reserves = reserves
        saved = outbox.load(Reservation) or Reservation()
        self._until = self._used_by_earlier_runs = saved.until
        self._skips = {start: end for start, end in saved.skips.items() if start >= first}

    def skip_lost(self) -> bool:
        """Before a new window, skip the numbers that a crash lost. Return whether any were."""
        if self.next >= self._used_by_earlier_runs:
            return False
        self._skips[self.next] = self._used_by_earlier_runs
        self.next = self._used_by_earlier_runs
        self._save(until=self.next)
        return True

    def take(self, count: int) -> Ints:
        numbers = np.arange(self.next, self.next + count)
        for start, end in sorted(self._skips.items()):
            if self.next <= start:
                numbers[numbers >= start] += end - start
        self.next = int(numbers[-1]) + 1
        if self._reserves and self.next > self._until:
            self._save(until=self.next + _RESERVED_AHEAD)
        return numbers

    def close(self) -> None:
        """Give back the numbers that were not used."""
        if self._until > max(self.next, self._used_by_earlier_runs):
            self._save(until=max(self.next, self._used_by_earlier_runs))

    def _save(self, until: int) -> None:
        self._until = until
        self._outbox.save(Reservation(until, self._skips))
