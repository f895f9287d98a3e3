"""Turning latents and signal cells into records, under keys that the device makes and renews."""

import functools
import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.access.bundles import DeviceBundle
from hushfleet.access.member_config import Acknowledgement, DevicePolicy
from hushfleet.access.pki import signing
from hushfleet.access.pki.credentials import Credentials
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.records import RecordKind, RecordMetadata, SealedMetadata
from hushfleet.release import Release
from hushfleet.support.arrays import Floats
from hushfleet.support.formats import Document

KEY_LIFETIME_S = 30 * 86_400


class Period(Document, frozen=True):
    """The keys in use. ABE is paid for once a period, and not for each record."""

    KIND = "key period"

    began: float
    locks: bytes  # a digest of all that decides who can open them
    secret_key: bytes
    request_key: bytes
    archive_key: bytes


@dataclass(frozen=True)
class Place:
    """Where a record stands in the device's numbering."""

    stream: bytes
    sequence: int
    first_window: int = 0


@dataclass(frozen=True)
class NewKey:
    """What the device must keep, and the cloud be given, before a period's first record."""

    period: Period
    id: bytes
    note: bytes
    evaluation: bytes


@dataclass(frozen=True)
class Sealed:
    metadata: RecordMetadata
    header: bytes
    body: bytes


@dataclass(frozen=True)
class Order:
    """All that a period's keys are made from, besides chance."""

    credentials: Credentials
    device_policy: DevicePolicy
    plan: Plan
    now: float

    def tags(self, *kinds: str) -> tuple[str, ...]:
        access = self.device_policy.access
        return access.tagged(time.gmtime(self.now).tm_year, *kinds) if access.tags else ()

    @property
    def locks(self) -> bytes:
        access = self.device_policy.access
        readers = self.device_policy.public.id, access.read, access.signal, self.tags()
        return records.digest(
            repr((self.credentials.key, readers, self.plan.contract.digest)).encode()
        )


def make_key(order: Order) -> NewKey:
    public, access, key = (
        order.device_policy.public,
        order.device_policy.access,
        SecretKey.generate(order.plan),
    )
    envelope_keys = secrets.token_bytes(32), secrets.token_bytes(32)
    period = Period(order.now, order.locks, key.to_bytes(), *envelope_keys)

    def copies(secret: bytes, policy: str, *kinds: str) -> tuple[bytes, ...]:
        sealed, tags = envelope.seal(secret, policy, public), order.tags(*kinds)
        return (sealed, envelope.seal_tagged(secret, tags, public)) if tags else (sealed,)

    evaluation = key.evaluation_keys()
    note = records.WrappedKeys(
        order.credentials.name,
        key.id,
        copies(period.secret_key, access.for_answers, "answer", "signal"),
        copies(period.request_key, access.for_requests, "signal"),
        copies(period.archive_key, access.signal, "signal"),
        records.digest(evaluation),
    )
    return NewKey(period, key.id, signing.sign(note, order.credentials.key), evaluation)


class Sealer:
    def __init__(
        self,
        bundle: DeviceBundle,
        period: Period | None,
        keep: Callable[[NewKey], None],
        clock: Callable[[], float] = time.time,
        make: Callable[[Order], NewKey] = make_key,
    ) -> None:
        self._credentials, self._device_policy = bundle.credentials, bundle.device_policy
        self._period, self._keep, self._clock, self._make = period, keep, clock, make
        self._lock = threading.Lock()
        self._key = functools.lru_cache(1)(SecretKey.from_bytes)

    def adopt(self, device_policy: DevicePolicy) -> bytes:
        """Seal under this charter from now on, and return the signed word that it is so."""
        with self._lock:
            self._device_policy = device_policy
        promise = Acknowledgement(device_policy.version, device_policy.generation)
        return signing.sign(promise, self._credentials.key)

    def seal_latents(
        self, release: Release, latents: Floats, place: Place, sealed_metadata: SealedMetadata
    ) -> Sealed:
        """Latents are [latent, step]: the context, the sidecar's windows, then padding."""
        times = sealed_metadata.times
        with self._lock:
            period, key = self._current(release.plan)
            span = len(times), float(times.min()), float(times.max())
            metadata = self._metadata(RecordKind.LATENTS, key, place, release, *span)
            sealed = sealed_metadata.sealed(
                metadata, period.secret_key, release.windows_per_request
            )
            return self._record(metadata, key.encrypt(latents[None]), period.request_key, sealed)

    def seal_cell(self, release: Release, cell: bytes, place: Place, latest: float) -> Sealed:
        """Seal a cell of the archive, whose readings are none later than `latest`.

        Which readings it holds is a secret, so its label has the time that it leaves. A read from
        a later time skips it. So if the sensor's clock is ahead, the label ends on that one's hour.
        """
        now = self._clock()
        end = now if latest <= now else min(math.ceil(latest / 3600) * 3600.0, records.LAST_TIME)
        with self._lock:
            period, key = self._current(release.plan)
            metadata = self._metadata(RecordKind.SIGNAL, key, place, release, 0, now, end)
            return self._record(metadata, cell, period.archive_key, b"")

    def _metadata(
        self,
        kind: RecordKind,
        key: SecretKey,
        place: Place,
        release: Release,
        windows: int,
        start: float,
        end: float,
    ) -> RecordMetadata:
        numbers = place.stream, place.sequence, release.version, place.first_window
        return RecordMetadata(self._credentials.name, kind, key.id, *numbers, windows, start, end)

    def _record(
        self, metadata: RecordMetadata, contents: bytes, envelope_key: bytes, sealed_metadata: bytes
    ) -> Sealed:
        header, body = records.wrap(
            metadata, contents, envelope_key, self._credentials.key, sealed_metadata
        )
        return Sealed(metadata, header, body)

    def _current(self, plan: Plan) -> tuple[Period, SecretKey]:
        order, period = (
            Order(self._credentials, self._device_policy, plan, self._clock()),
            self._period,
        )
        if (
            not period
            or period.locks != order.locks
            or abs(order.now - period.began) >= KEY_LIFETIME_S
        ):
            self._key.cache_clear()  # so that the new key takes the old one's memory
            self._keep(made := self._make(order))
            period = self._period = made.period
        return period, self._key(period.secret_key)
