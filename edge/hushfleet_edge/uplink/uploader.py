"""Delivering the outbox. A record leaves it only once the cloud has made it durable."""

import threading
from collections.abc import Callable
from typing import TypeVar

import grpc

from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import CloudError, Overloaded, Rejected, UnknownKey
from hushfleet.support.retry import Backoff
from hushfleet.transport import CALL_TIMEOUT_S, Link
from hushfleet_edge.health import warn
from hushfleet_edge.uplink.connection import MAX_BACKOFF_S
from hushfleet_edge.uplink.outbox import Outbox, QueuedKey, QueuedRecord
from hushfleet_edge.uplink.pieces import PieceSize, deadline_s
from hushfleet_edge.uplink.token_bucket import TokenBucket
from hushfleet_protos.devices_pb2 import KeyPart, Record, Report

T = TypeVar("T")

REPORT_S = 60  # between reports, while a backlog drains
_BEAT_S = 0.25


class Uploader:
    """Sends the queued records, and reports the device's status whenever that changes.

    `status` returns the acknowledgement and the release to report. While it returns None, the
    cloud has not accepted our protocol, and nothing is sent.
    """

    def __init__(
        self,
        outbox: Outbox,
        bucket: TokenBucket,
        status: Callable[[], tuple[bytes, int] | None],
        stopped: threading.Event,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._outbox = outbox
        self._bucket = bucket
        self._status = status
        self._stopped = stopped
        self._clock = clock
        self._overload_backoff = Backoff(first_s=0.5, longest_s=MAX_BACKOFF_S)
        self._last_report: Report | None = None  # on this connection
        self._reported_at = 0.0
        self._unfinished_keys = set[int]()  # the cloud has only part of their evaluation keys

    @property
    def connected(self) -> bool:
        """Whether the cloud has answered on the latest connection."""
        return self._last_report is not None

    @property
    def has_reported(self) -> bool:
        """Whether the cloud knows the device's present status."""
        return self.connected and self._last_report == self._report()

    def deliver(self, cloud: Link) -> None:
        """Send until the link fails or the agent stops."""
        # Each connection starts with a report, so no credit is spent on a link that is down.
        self._last_report = None
        while not self._stopped.is_set():
            report = self._report()
            # Alerts must get through, so reports leave even when the month's bytes are spent.
            capped = not self._bucket.has_credit()
            record = self._outbox.take(only_urgent=capped) if report else None
            if report and self._is_due(report, busy=record is not None):
                cloud.devices.CheckIn(report, timeout=CALL_TIMEOUT_S)
                self._last_report = report
                self._reported_at = self._clock.monotonic()
            if record:
                self._send(cloud, record)
            else:
                # On a beat, so that the cloud cannot time the work that made a record.
                self._stopped.wait(_BEAT_S - self._clock.monotonic() % _BEAT_S)

    def _report(self) -> Report | None:
        status = self._status()
        if not status:
            return None
        acknowledgement, release = status
        return Report(
            acknowledgement=acknowledgement,
            release=release,
            backlog=self._outbox.shown_backlog,
            dropped=self._outbox.dropped,
        )

    def _is_due(self, report: Report, *, busy: bool) -> bool:
        """Return whether to send this report now. Mere counts wait while records are being sent."""
        last = self._last_report
        if not last or report.acknowledgement != last.acknowledgement:
            return True
        if report.release != last.release:
            return True
        overdue = self._clock.monotonic() - self._reported_at > REPORT_S
        return report != last and (overdue or not busy)

    def _send(self, cloud: Link, record: QueuedRecord) -> None:
        # While its key is on the way, sending a request would only use up a link that may not last.
        awaits_key = not record.urgent and record.key in self._unfinished_keys
        fault = UnknownKey("its key is not whole") if awaits_key else self._submit(cloud, record)
        if isinstance(fault, UnknownKey) and (key := self._outbox.key(record.key)):
            fault = self._put_key(cloud, record, key) or self._submit(cloud, record)
        if isinstance(fault, Overloaded):
            warn(fault)
            self._outbox.postpone(record)
            self._stopped.wait(self._overload_backoff.next_pause())
        elif fault:
            self._outbox.reject(record, fault)
        else:
            self._overload_backoff.reset()
            self._outbox.remove(record)

    def _submit(self, cloud: Link, record: QueuedRecord) -> CloudError | None:
        message = Record(header=record.header, body=record.body)
        try:
            outcome = self._call(cloud, cloud.devices.Submit, message, size=message.ByteSize())
        except grpc.RpcError:
            self._outbox.postpone(record)  # in case it is this record that the cloud fails on
            raise
        return outcome if isinstance(outcome, CloudError) else None

    def _put_key(self, cloud: Link, record: QueuedRecord, key: QueuedKey) -> CloudError | None:
        """Put as much of its key as a record needs, going on from what the cloud already has.

        A report needs only the wrapped keys, so alerts do not wait for megabytes to cross.
        """
        self._unfinished_keys.add(record.key)
        piece_size = PieceSize(self._clock)
        offset = 0
        piece = b""  # the first call only asks where to start
        while True:
            part = KeyPart(
                note=key.wrapped_keys,
                evaluation_keys=piece,
                size=key.evaluation_bytes,
                offset=offset,
            )
            with piece_size.timing():
                stored = self._call(cloud, cloud.devices.PutKey, iter([part]), size=part.ByteSize())
            if isinstance(stored, CloudError):
                return stored
            if not stored.HasField("resume_at"):
                self._unfinished_keys.discard(record.key)
                return None
            if record.urgent:
                return None
            if report := self._outbox.take(only_urgent=True):
                self._send(cloud, report)
            offset = stored.resume_at
            if not (piece := self._outbox.evaluation_keys(record.key, offset, piece_size.bytes)):
                return Rejected("its evaluation keys cannot be read")

    def _call(
        self, cloud: Link, method: Callable[..., T], request: object, *, size: int
    ) -> T | CloudError:
        """Make a call, and return the reply, or the cloud's objection to this message.

        Any other trouble is raised, and ends the connection.
        """
        self._bucket.spend(size)
        try:
            return method(request, timeout=deadline_s(size))
        except grpc.RpcError as error:
            fault = cloud.translate(error)
            if not isinstance(fault, Rejected | UnknownKey | Overloaded):
                raise
            return fault
