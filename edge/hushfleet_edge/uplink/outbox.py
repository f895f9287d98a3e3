"""The device's durable state: its unsent records, their keys, and how far it has read.

A record is written first, and then the state that counts it. Only then may it be sent. So after a
crash, a record that the state does not count was never seen, and is made again.
"""

import itertools
import logging
import math
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from hushfleet.access.bundles import Credentials
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import Error, InputError, StorageError
from hushfleet.support.formats import Document
from hushfleet.support.retry import Backoff
from hushfleet_edge.health import warn
from hushfleet_edge.storage import ABFile, Spool
from hushfleet_edge.uplink.periods import NewKey, Period
from hushfleet_protos.devices_pb2 import Record

D = TypeVar("D", bound=Document)

_LARGEST_URGENT_BYTES = 2**13  # a larger record is not opened at a start, to see if it is a report
SECOND_TRY_S = 86_400  # after the cloud has rejected a record

log = logging.getLogger(__name__)


class DeviceState(Document, frozen=True):
    KIND = "device state"

    records: int = 0  # ever queued, so also the next one's number
    keys: int = 0  # ever made, so also the number of the one in use
    dropped: int = 0
    documents: dict[str, bytes] = msgspec.field(default_factory=dict)  # what `save` got, by kind


class StateHolder(Document, frozen=True):
    """Which device a state folder belongs to. Neither field changes when its bundle is replaced."""

    KIND = "state holder"

    name: str
    owner: bytes


class QueuedRecord(Document, frozen=True):
    KIND = "queued record"

    number: int
    key: int  # the number of the key that it was sealed under
    header: bytes
    body: bytes
    urgent: bool = False


class QueuedKey(Document, frozen=True):
    KIND = "queued key"

    first_record: int
    wrapped_keys: bytes = msgspec.field(name="note")
    evaluation_bytes: int


@dataclass
class _Retry:
    """When a record may be sent, if it is early or the cloud did not take it."""

    not_before: float = 0
    early: bool = False  # whether it only waits for its first sending
    rejected: bool = False
    backoff: Backoff = field(default_factory=lambda: Backoff(first_s=1, longest_s=3 * 3600))


class Outbox:
    """Any process may read one. Only the agent that holds the folder may `open` it, and write."""

    def __init__(
        self, folder: Path, limit_bytes: float = math.inf, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._clock = clock
        self._state_file = ABFile(folder / "state")
        self._records = Spool(folder / "queue")
        self._keys = Spool(folder / "keys")
        self._evaluation_keys = Spool(folder / "evaluation")  # megabytes, so not in a QueuedKey
        self.new_key_path = folder / "evaluation" / "new"  # where a child process writes them
        saved = self._state_file.read()
        source = str(self._state_file.path)
        self._state = DeviceState.from_bytes(saved, source) if saved else DeviceState()
        self._lock = threading.RLock()
        self._retries = dict[int, _Retry]()  # by record
        self._first_records = dict[int, int]()  # by key
        self._newest_first = False
        self._urgent = dict[int, int]()  # the sizes of the queued reports, by number

    def check_holder(self, credentials: Credentials) -> StateHolder:
        """Return the holder to save, or raise if the state is another device's.

        The cloud would refuse that one's keys and records, and its cursors would skip our data.
        """
        ours = StateHolder(credentials.name, credentials.owner)
        found = self.load(StateHolder) or ours
        if found != ours:
            whose = f"the device {found.name!r}" if found.owner == ours.owner else "another fleet"
            fault = f"{self._folder} is the state of {whose}"
            raise InputError(fault, "Move it away, or set `state`.")
        return ours

    def open(self) -> None:
        """Recover from any crash or damage, and get ready to write."""
        self._state_file.mend()
        for spool in (self._records, self._keys, self._evaluation_keys):
            spool.open()
        if not self._state_file.read():
            if self._keys.sizes:
                path = self._state_file.path
                log.warning("both copies of %s are lost: starting a new stream", path)
            self._state = DeviceState(
                records=max(self._records.sizes, default=-1) + 1,
                keys=max(self._keys.sizes, default=0),
            )
        for number in [n for n in self._records.sizes if n >= self._state.records]:
            self._records.remove(number)
        for number, size in self._records.sizes.items():
            data = self._records.get(number) if size <= _LARGEST_URGENT_BYTES else None
            if data and QueuedRecord.from_bytes(data).urgent:
                self._urgent[number] = size
        for number in sorted({*self._keys.sizes, *self._evaluation_keys.sizes}):
            sound = number <= self._state.keys and self._evaluation_keys.get(number) is not None
            if sound and (key := self.key(number)):
                self._first_records[number] = key.first_record
            else:
                self._forget_key(number)
        if self._state.keys not in self._first_records:  # the cloud may never have got it
            self._state.documents.pop(Period.KIND, None)
        self.save()

    @property
    def backlog(self) -> int:
        """How many records are queued."""
        return len(self._records.sizes)

    @property
    def shown_backlog(self) -> int:
        """The same, without those whose time has not come."""
        with self._lock:
            now = self._clock.monotonic()
            queued = self._records.sizes
            waiting = (
                n for n, retry in self._retries.items() if retry.early and retry.not_before > now
            )
            return len(queued) - sum(number in queued for number in waiting)

    @property
    def rejected(self) -> int:
        """How many of the queued records are set aside, since the cloud rejected them."""
        with self._lock:
            queued = self._records.sizes
            return sum(retry.rejected for n, retry in self._retries.items() if n in queued)

    @property
    def delivered(self) -> bool:
        """Whether the cloud has every record, apart from those that are set aside."""
        return self.backlog == self.rejected

    @property
    def dropped(self) -> int:
        return self._state.dropped

    def has_room(self, size: int) -> bool:
        """Return whether a record of about this size fits, or waiting would make no room."""
        return self._records.total + 1.1 * size <= self._limit_bytes or self.delivered

    def load(self, kind: type[D]) -> D | None:
        """Return the last document of this kind that was saved."""
        data = self._state.documents.get(kind.KIND)
        return kind.from_bytes(data) if data else None

    def save(self, *documents: Document) -> None:
        """Write the state, with these documents in it, in one atomic step."""
        with self._lock:
            self._state.documents.update({each.KIND: each.to_bytes() for each in documents})
            try:
                self._state_file.write(self._state.to_bytes())
            except StorageError as error:
                warn(error)

    def add_key(self, key: NewKey) -> None:
        """Keep a new key until the cloud has every record that is sealed under it."""
        with self._lock:
            number = self._state.keys + 1
            if isinstance(key.evaluation, Path):
                size = self._evaluation_keys.adopt(number, key.evaluation)
            else:
                size = len(key.evaluation)
                self._evaluation_keys.put(number, key.evaluation)
            queued = QueuedKey(
                first_record=self._state.records,
                wrapped_keys=key.note,
                evaluation_bytes=size,
            )
            self._keys.put(number, queued.to_bytes())
            self._first_records[number] = queued.first_record
            self._state = replace(self._state, keys=number)
            self.save(key.period)

    def key(self, number: int) -> QueuedKey | None:
        data = self._keys.get(number)
        return QueuedKey.from_bytes(data) if data else None

    def evaluation_keys(self, number: int, offset: int, length: int) -> bytes:
        """Return a piece of a key's evaluation keys, unchecked. The cloud checks their digest."""
        return self._evaluation_keys.piece(number, offset, length)

    def add(
        self, record: Record, *progress: Document, urgent: bool = False, not_before: float = 0
    ) -> None:
        """Queue a record that was sealed under the newest key, and save the progress with it.

        Until `not_before`, by the monotonic clock, it is neither sent nor shown to the cloud.
        """
        with self._lock:
            number = self._state.records
            queued = QueuedRecord(number, self._state.keys, record.header, record.body, urgent)
            for spool in (self._evaluation_keys, self._keys, self._records):
                spool.retry_writes()
            self._records.put(number, queued.to_bytes())
            if dropped := self._records.trim(self._limit_bytes):
                warn("the queue is full, so its oldest records are being dropped")
            self._state = replace(self._state, records=number + 1, dropped=self.dropped + dropped)
            self.save(*progress)
            if not_before:
                self._retries[number] = _Retry(not_before, early=True)
            if urgent:
                self._urgent[number] = len(record.body)
            self._tidy()

    def take(self, *, only_urgent: bool = False) -> QueuedRecord | None:
        """Return the next record to send, which stays queued until it is removed.

        Urgent ones go first. Of either sort it is the newest and the oldest in turn, so that fresh
        answers and a backlog both move.
        """
        with self._lock:
            self._newest_first = not self._newest_first
            now = self._clock.monotonic()
            postponed = {n for n, retry in self._retries.items() if retry.not_before > now}
            while True:
                sorts = [self._urgent.keys()] + (
                    [] if only_urgent else [self._records.sizes.keys()]
                )
                order = itertools.chain(*(reversed(s) if self._newest_first else s for s in sorts))
                number = next((n for n in order if n not in postponed), None)
                if number is None:
                    return None
                if data := self._records.get(number):
                    return QueuedRecord.from_bytes(data)
                self._drop(number, "its file is damaged")

    def remove(self, record: QueuedRecord) -> None:
        with self._lock:
            self._records.remove(record.number)
            self._urgent.pop(record.number, None)

    def postpone(self, record: QueuedRecord) -> None:
        """Let the other records go first, for longer after each failure."""
        with self._lock:
            retry = self._retries.setdefault(record.number, _Retry())
            retry.early = False
            retry.not_before = self._clock.monotonic() + retry.backoff.next_pause()

    def reject(self, record: QueuedRecord, cause: Error) -> None:
        """Set aside a record that the cloud finds invalid, or drop it if this is the second time.

        It gets that second try in case the fault is the cloud's.
        """
        with self._lock:
            retry = self._retries.setdefault(record.number, _Retry())
            if retry.rejected:
                self._drop(record.number, cause)
            else:
                log.warning("record %d is set aside for a day: %s", record.number, cause)
                retry.rejected = True
                retry.early = False
                retry.not_before = self._clock.monotonic() + SECOND_TRY_S

    def count_dropped(self, *progress: Document) -> None:
        """Count one record that will never be sent, and save the progress with that."""
        with self._lock:
            self._state = replace(self._state, dropped=self.dropped + 1)
            self.save(*progress)

    def _drop(self, number: int, cause: object) -> None:
        self._urgent.pop(number, None)
        if number in self._records.sizes:
            log.warning("record %d is dropped: %s", number, cause)
            self._records.remove(number)
            self.count_dropped()

    def _forget_key(self, number: int) -> None:
        self._keys.remove(number)
        self._evaluation_keys.remove(number)
        self._first_records.pop(number, None)

    def _tidy(self) -> None:
        """Forget the keys and the retries of records that are no longer queued."""
        oldest = next(iter(self._records.sizes), self._state.records)
        for number in list(itertools.takewhile(lambda n: n < oldest, self._urgent)):
            del self._urgent[number]
        for number, following in itertools.pairwise(list(self._first_records)):
            if self._first_records[following] <= oldest:
                self._forget_key(number)
        self._retries = {n: retry for n, retry in self._retries.items() if n in self._records.sizes}
