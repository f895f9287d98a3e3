"""Delivering the outbox. A record leaves it only once the cloud has made it durable."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from hushfleet.access.bundles import Credentials
from hushfleet.support.errors import (
    CloudError,
    Error,
    Overloaded,
    Rejected,
    UnknownKey,
    Unreachable,
)
from hushfleet.support.formats import Document
from hushfleet.transport import CALL_TIMEOUT_S, KEY_CHUNK_BYTES, Link
from hushfleet_edge import checks
from hushfleet_edge.health import warn
from hushfleet_edge.uplink.outbox import Outbox, QueuedKey, QueuedRecord
from hushfleet_protos.devices_pb2 import KeyPart, Record, Report

SLOWEST_BYTES_A_SECOND = 1000  # a call's deadline allows for this. Pings find a dead link.
MAX_BACKOFF_S = 60
MONTH_S = 30 * 86_400
REPORT_S = 60  # between reports, while a backlog drains
_BEAT_S = 0.25

log = logging.getLogger(__name__)


def keep_connected(
    credentials: Callable[[], Credentials], work: Callable[[Link], None], stopped: threading.Event
) -> None:
    """Run `work` again and again, with backoff and jitter between failures."""
    backoff = 0.25
    while not stopped.is_set():
        began = time.monotonic()
        try:
            with Link(credentials()) as cloud:
                work(cloud)
        except Unreachable as error:
            # TLS fails alike for a wrong clock, an old certificate and an absent cloud.
            warn(checks.time_fault(credentials()) or error)
        except Error as error:
            warn(error)
        except Exception:
            log.exception("the connection failed unexpectedly")
        lasted = time.monotonic() - began > MAX_BACKOFF_S
        backoff = 0.5 if lasted else min(2 * backoff, MAX_BACKOFF_S)
        stopped.wait(random.uniform(backoff / 2, backoff))


class Credit(Document, frozen=True):
    KIND = "byte credit"

    bytes: float


class TokenBucket:
    """Spreads a month's bytes evenly, so that its last day has as many as its first.

    Credit builds up for at most a day, and only while the agent runs: a Pi's clock may jump.
    """

    def __init__(
        self, monthly: float | None, outbox: Outbox, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._rate, self._outbox, self._clock = (monthly or 0) / MONTH_S, outbox, clock
        saved = outbox.load(Credit)
        self._credit, self._at = saved.bytes if saved else self._rate * 86_400, clock()

    def open(self) -> bool:
        now = self._clock()
        self._credit = min(self._credit + (now - self._at) * self._rate, self._rate * 86_400)
        self._at = now
        return not self._rate or self._credit >= 0

    def spend(self, size: int) -> None:
        if self._rate:
            self._credit -= size
            self._outbox.save(Credit(self._credit))


class Uploader:
    """Sends records and reports. `standing` is None while the cloud's protocol is not ours."""

    def __init__(
        self,
        outbox: Outbox,
        allowance: TokenBucket,
        standing: Callable[[], tuple[bytes, int] | None],
        stopped: threading.Event,
    ) -> None:
        self._outbox, self._allowance = outbox, allowance
        self._standing, self._stopped = standing, stopped
        self._reported: Report | None = None
        self._backoff = _BEAT_S

    @property
    def in_touch(self) -> bool:
        return self._reported is not None

    @property
    def has_reported(self) -> bool:
        return self.in_touch and self._reported == self._report()

    def deliver(self, cloud: Link) -> None:
        # Each connection starts with a report, so no allowance is spent on a link that is down.
        self._reported, reported_at = None, 0.0
        while not self._stopped.is_set():
            record = None
            if report := self._report():
                record = self._outbox.take() if self._allowance.open() else None
                leisure = not record or time.monotonic() - reported_at > REPORT_S
                if report != self._reported and (leisure or _urgent(report, self._reported)):
                    cloud.devices.CheckIn(report, timeout=CALL_TIMEOUT_S)
                    self._reported, reported_at = report, time.monotonic()
            if record:
                self._send(cloud, record)
            else:
                # On a beat, so that the cloud cannot time the work that made a record.
                self._stopped.wait(_BEAT_S - time.monotonic() % _BEAT_S)

    def _report(self) -> Report | None:
        if not (standing := self._standing()):
            return None
        counts = {"backlog": self._outbox.backlog, "dropped": self._outbox.dropped}
        return Report(acknowledgement=standing[0], release=standing[1], **counts)

    def _send(self, cloud: Link, record: QueuedRecord) -> None:
        message = Record(header=record.header, body=record.body)

        def submit() -> CloudError | None:
            return self._call(cloud, cloud.devices.Submit, message, message.ByteSize())

        try:
            fault = submit()
            if isinstance(fault, UnknownKey) and (key := self._outbox.key(record.key)):
                parts = _parts(key, self._outbox.evaluation_keys(record.key, KEY_CHUNK_BYTES))
                size = len(key.note) + key.evaluation_bytes
                fault = self._call(cloud, cloud.devices.PutKey, parts, size) or submit()
        except grpc.RpcError:
            self._outbox.postpone(record)  # in case it is this record that the cloud fails on
            raise
        self._backoff = min(2 * self._backoff, MAX_BACKOFF_S) if fault else _BEAT_S
        if isinstance(fault, Overloaded):
            warn(fault)
            self._outbox.postpone(record)
            self._stopped.wait(random.uniform(self._backoff / 2, self._backoff))
        elif fault:
            self._outbox.reject(record, fault)
        else:
            self._outbox.remove(record)

    def _call(
        self, cloud: Link, method: Callable[..., object], request: object, size: int
    ) -> CloudError | None:
        """What the cloud has against this one message. Any other trouble is raised."""
        self._allowance.spend(size)
        try:
            method(request, timeout=CALL_TIMEOUT_S + size / SLOWEST_BYTES_A_SECOND)
        except grpc.RpcError as error:
            fault = cloud.translate(error)
            if not isinstance(fault, Rejected | UnknownKey | Overloaded):
                raise
            return fault
        return None


def _urgent(report: Report, last: Report | None) -> bool:
    return (
        not last or report.acknowledgement != last.acknowledgement or report.release != last.release
    )


def _parts(key: QueuedKey, evaluation: Iterator[bytes]) -> Iterator[KeyPart]:
    yield KeyPart(note=key.note)
    yield from (KeyPart(evaluation_keys=piece) for piece in evaluation)
