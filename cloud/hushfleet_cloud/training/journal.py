"""Where a job's checkpoint and history are kept."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from hushfleet.job import Checkpoint


class Journal(Protocol):
    def save(self, checkpoint: Checkpoint, entries: Sequence[bytes] = ()) -> None:
        """Keep a checkpoint, and at once the entries that it has added to the history."""

    def entry(self, position: int) -> bytes: ...


class InlineJournal:
    """Keeps the history inside each checkpoint, so that one file holds a whole job."""

    def __init__(self, first: Checkpoint, write: Callable[[Checkpoint], None]) -> None:
        self.last = first
        self._write = write

    def save(self, checkpoint: Checkpoint, entries: Sequence[bytes] = ()) -> None:
        self.last = replace(checkpoint, history=(*self.last.history, *entries))
        self._write(self.last)

    def entry(self, position: int) -> bytes:
        return self.last.history[position]
