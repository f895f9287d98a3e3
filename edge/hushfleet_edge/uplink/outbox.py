"""The device's durable state: its unsent records, their keys, and how far it has read.

A record is written first, and then the state that counts it. Only then may it be sent. So after a
crash, a record that the state does not count was never seen, and is made again.
"""

import itertools
import logging
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from hushfleet.support.errors import Error, InputError
from hushfleet.support.formats import Document
from hushfleet_edge.health import warn
from hushfleet_edge.storage import ABFile, Spool
from hushfleet_edge.uplink.sealing import NewKey, Period, Sealed

D = TypeVar("D", bound=Document)

SECOND_TRY_S = 86_400

log = logging.getLogger(__name__)


class State(Document, frozen=True):
    KIND = "device state"

    records: int = 0  # ever queued, so also the next one's number
    keys: int = 0  # ever made, so also the number of the one in use
    dropped: int = 0
    documents: dict[str, bytes] = {}  # noqa: RUF012  (msgspec copies it) by kind


class Holder(Document, frozen=True):
    """Whose state this is. A replaced bundle keeps both."""

    KIND = "state holder"

    name: str
    owner: bytes


class QueuedRecord(Document, frozen=True):
    KIND = "queued record"

    number: int
    key: int
    header: bytes
    body: bytes


class QueuedKey(Document, frozen=True):
    KIND = "queued key"

    first_record: int
    note: bytes
    evaluation_bytes: int


class Outbox:
    """Anyone may look. Only the agent that holds the folder may `open` it, and then write."""

    def __init__(self, folder: Path, limit_bytes: float = math.inf) -> None:
        self._twin, self._limit = ABFile(folder / "state"), limit_bytes
        self._records, self._keys = Spool(folder / "queue"), Spool(folder / "keys")
        self._evaluations = Spool(folder / "evaluation")  # megabytes, so not copied into a Key
        saved = self._twin.read()
        self._state = State.from_bytes(saved, str(self._twin.path)) if saved else State()
        self._lock = threading.RLock()
        self._postponed = dict[int, tuple[float, float]]()  # until when, and for how long
        self._rejected = set[int]()
        self._first_records = dict[int, int]()  # of each key
        self._fresh_turn = False

    def open(self) -> None:
        self._twin.mend()
        self._records.open()
        self._keys.open()
        self._evaluations.open()
        if not self._twin.read():
            if self._keys.sizes:
                log.warning("both copies of %s are lost: starting a new stream", self._twin.path)
            records, keys = max(self._records.sizes, default=-1), max(self._keys.sizes, default=0)
            self._state = State(records + 1, keys)
        for number in [n for n in self._records.sizes if n >= self._state.records]:
            self._records.remove(number)
        for number in sorted({*self._keys.sizes, *self._evaluations.sizes}):
            sound = number <= self._state.keys and self._evaluations.get(number) is not None
            if sound and (key := self.key(number)):
                self._first_records[number] = key.first_record
            else:
                self._forget_key(number)
        if self._state.keys not in self._first_records:  # the cloud may never have got it
            self._state.documents.pop(Period.KIND, None)
        self.save()

    @property
    def backlog(self) -> int:
        return len(self._records.sizes)

    @property
    def rejected(self) -> int:
        with self._lock:
            return len(self._rejected & self._records.sizes.keys())

    @property
    def dropped(self) -> int:
        return self._state.dropped

    def has_room(self, size: int) -> bool:
        """For a record of about this size. Those that are set aside are not worth waiting for."""
        return self._records.total + 1.1 * size <= self._limit or self.backlog == self.rejected

    def load(self, kind: type[D]) -> D | None:
        data = self._state.documents.get(kind.KIND)
        return kind.from_bytes(data) if data else None

    def save(self, *documents: Document) -> None:
        with self._lock:
            self._state.documents.update({each.KIND: each.to_bytes() for each in documents})
            try:
                self._twin.write(self._state.to_bytes())
            except InputError as error:
                warn(error)

    def add_key(self, key: NewKey) -> None:
        with self._lock:
            number, first = self._state.keys + 1, self._state.records
            self._evaluations.put(number, key.evaluation)
            self._keys.put(number, QueuedKey(first, key.note, len(key.evaluation)).to_bytes())
            self._first_records[number] = first
            self._state = replace(self._state, keys=number)
            self.save(key.period)

    def key(self, number: int) -> QueuedKey | None:
        data = self._keys.get(number)
        return QueuedKey.from_bytes(data) if data else None

    def evaluation_keys(self, number: int, piece_bytes: int) -> Iterator[bytes]:
        """The cloud checks them against their note."""
        return self._evaluations.pieces(number, piece_bytes)

    def add(self, record: Sealed, *progress: Document) -> None:
        """Queue a record that was sealed under the newest key, with what it stands for."""
        with self._lock:
            number = self._state.records
            queued = QueuedRecord(number, self._state.keys, record.header, record.body)
            for spool in (self._evaluations, self._keys, self._records):
                spool.settle()
            self._records.put(number, queued.to_bytes())
            if dropped := self._records.trim(self._limit):
                warn("the queue is full, so its oldest records are being dropped")
            self._state = replace(self._state, records=number + 1, dropped=self.dropped + dropped)
            self.save(*progress)
            self._tidy()

    def oldest(self) -> int | None:
        """The oldest record on disk, counted from 1."""
        return next((number + 1 for number in self._records.listed()), None)

    def take(self) -> QueuedRecord | None:
        """The newest and the oldest record in turn, so that neither starves. It stays queued."""
        with self._lock:
            self._fresh_turn, now = not self._fresh_turn, time.monotonic()
            while True:
                numbers = self._records.sizes
                order = reversed(numbers) if self._fresh_turn else iter(numbers)
                number = next((n for n in order if self._postponed.get(n, (0, 0))[0] <= now), None)
                if number is None:
                    return None
                if data := self._records.get(number):
                    return QueuedRecord.from_bytes(data)
                self._drop(number, "its file is damaged")

    def remove(self, record: QueuedRecord) -> None:
        with self._lock:
            self._records.remove(record.number)

    def postpone(self, record: QueuedRecord) -> None:
        """Let the others go first, for twice as long as last time."""
        with self._lock:
            _, last = self._postponed.get(record.number, (0, 0.5))
            pause = min(2 * last, SECOND_TRY_S / 8)
            self._postponed[record.number] = time.monotonic() + pause, pause

    def reject(self, record: QueuedRecord, cause: Error) -> None:
        """The cloud will not have it. In case the fault is the cloud's, it gets one more try."""
        with self._lock:
            if record.number in self._rejected:
                self._drop(record.number, cause)
            else:
                log.warning("record %d is set aside for a day: %s", record.number, cause)
                self._rejected.add(record.number)
                self._postponed[record.number] = time.monotonic() + SECOND_TRY_S, SECOND_TRY_S

    def count_dropped(self, *progress: Document) -> None:
        with self._lock:
            self._state = replace(self._state, dropped=self.dropped + 1)
            self.save(*progress)

    def _drop(self, number: int, cause: object) -> None:
        if number in self._records.sizes:
            log.warning("record %d is dropped: %s", number, cause)
            self._records.remove(number)
            self.count_dropped()

    def _forget_key(self, number: int) -> None:
        self._keys.remove(number)
        self._evaluations.remove(number)
        self._first_records.pop(number, None)

    def _tidy(self) -> None:
        """A key can go once every record from before the next key has."""
        oldest = next(iter(self._records.sizes), self._state.records)
        for number, following in itertools.pairwise(list(self._first_records)):
            if self._first_records[following] <= oldest:
                self._forget_key(number)
        self._postponed = {n: at for n, at in self._postponed.items() if n in self._records.sizes}
        self._rejected &= self._postponed.keys()
