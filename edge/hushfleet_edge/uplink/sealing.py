"""Turning latents, reports and signal cells into records, under keys that the device renews."""

import dataclasses
import functools
import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.access.bundles import DeviceBundle
from hushfleet.access.member_config import Acknowledgement, DevicePolicy
from hushfleet.access.pki import signing
from hushfleet.access.pki.credentials import Credentials
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.expectation import Expectation
from hushfleet.ml.acc_dtcn.cloud_arrays import PlainCloudStage
from hushfleet.records import RecordKind, RecordMetadata
from hushfleet.release import Release
from hushfleet.report import Report, Room
from hushfleet.support import processes
from hushfleet.support.arrays import Floats
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.formats import Document
from hushfleet_protos.devices_pb2 import Record

KEY_LIFETIME_S = 30 * 86_400

Span = tuple[float, float]  # the start and the end that a record shows, in seconds since 1970

log = logging.getLogger(__name__)


class Period(Document, frozen=True):
    """The keys in use. ABE is paid for once a period, and not for each record."""

    KIND = "key period"

    began: float
    spec_digest: bytes = msgspec.field(name="locks")  # see KeySpec.digest
    secret_key: bytes  # the readers' secret: a CKKS key, or random bytes if no latents are sent
    request_key: bytes  # for the envelopes of latents
    archive_key: bytes  # for the envelopes of signal cells


@dataclass(frozen=True)
class Place:
    """Where a record stands in the device's numbering."""

    stream: bytes
    sequence: int


@dataclass(frozen=True)
class NewKey:
    """What the device must keep, and the cloud be given, before a period's first record."""

    period: Period
    id: bytes
    note: bytes  # the signed WrappedKeys
    evaluation: bytes


@dataclass(frozen=True)
class KeySpec:
    """All that a period's keys are made from, besides chance."""

    credentials: Credentials
    device_policy: DevicePolicy
    plan: Plan | None  # None if no latents are sent
    now: float

    def tags(self, *kinds: str) -> tuple[str, ...]:
        """Return the tags that auditors' keys are matched with, if the device has opted in."""
        access = self.device_policy.access
        return access.tagged(time.gmtime(self.now).tm_year, *kinds) if access.tags else ()

    @property
    def digest(self) -> bytes:
        """A digest of who can open the keys, and what they fit. A change needs new keys."""
        access = self.device_policy.access
        readers = self.device_policy.public.id, access.read, access.signal, self.tags()
        described = repr((self.credentials.key, readers, self.plan and self.plan.contract.digest))
        return records.sha256(described.encode())


def make_key(spec: KeySpec) -> NewKey:
    """Draw a period's three secrets, and wrap each under the policy of those who may have it."""
    public = spec.device_policy.public
    access = spec.device_policy.access
    if spec.plan:
        key = SecretKey.generate(spec.plan)
        secret, evaluation = key.to_bytes(), key.evaluation_keys()
    else:
        secret, evaluation = secrets.token_bytes(32), b""
    key_id = key.id if spec.plan else _id_of(secret)
    period = Period(
        began=spec.now,
        spec_digest=spec.digest,
        secret_key=secret,
        request_key=secrets.token_bytes(32),
        archive_key=secrets.token_bytes(32),
    )

    def wrap(secret: bytes, policy: str, *kinds: str) -> tuple[bytes, ...]:
        """Seal a secret under the policy and, if there are tags, also for auditors."""
        sealed = envelope.seal(secret, policy, public)
        tags = spec.tags(*kinds)
        return (sealed, envelope.seal_tagged(secret, tags, public)) if tags else (sealed,)

    wrapped = records.WrappedKeys(
        device=spec.credentials.name,
        key_id=key_id,
        answers=wrap(period.secret_key, access.for_answers, "answer", "signal"),
        requests=wrap(period.request_key, access.for_requests, "signal"),
        archive=wrap(period.archive_key, access.signal, "signal"),
        evaluation_digest=records.sha256(evaluation),
    )
    return NewKey(period, key_id, signing.sign(wrapped, spec.credentials.key), evaluation)


def _id_of(secret: bytes) -> bytes:
    """Return the id of a period that has no CKKS key to take one from."""
    return records.sha256(b"hushfleet key id v1" + secret)[:16]


def make_key_in_child(spec: KeySpec) -> NewKey:
    """Do the same in a child process, since SEAL never gives back the memory that it takes."""
    if not spec.plan:
        return make_key(spec)
    try:
        with processes.Child() as child:
            return child.submit(make_key, spec).result()
    except (OSError, processes.ChildDied) as error:
        log.warning("making keys in the agent, since a child process failed: %s", error)
        return make_key(spec)


class Sealer:
    """Encrypts and signs records, and makes new keys when the old ones no longer serve.

    `period` holds the keys from before a restart. `keep` must store each new key durably.
    Without `latents`, no CKKS key is made, and no request can be sealed.
    """

    def __init__(
        self,
        bundle: DeviceBundle,
        period: Period | None,
        keep: Callable[[NewKey], None],
        clock: Clock = SYSTEM_CLOCK,
        make: Callable[[KeySpec], NewKey] = make_key,
        *,
        latents: bool = True,
    ) -> None:
        self._latents = latents
        self._credentials = bundle.credentials
        self._device_policy = bundle.device_policy
        self._period = period
        self._keep = keep
        self._clock = clock
        self._make = make
        self._lock = threading.Lock()
        self._load_key = functools.lru_cache(1)(SecretKey.from_bytes)

    def adopt(self, device_policy: DevicePolicy) -> bytes:
        """Seal under this device policy from now on, and return a signed acknowledgement of it."""
        with self._lock:
            self._device_policy = device_policy
        acknowledgement = Acknowledgement(device_policy.version, device_policy.generation)
        return signing.sign(acknowledgement, self._credentials.key)

    def seal_request(
        self,
        release: Release,
        latents: Floats,
        report: Report,
        room: Room,
        place: Place,
        span: Span,
    ) -> Record:
        """Seal [latent, step]. Its header holds the report, and the scores to expect of the cloud.

        Those cover the padding too, so that neither their size nor their work shows the windows.
        """
        if release.job_config.data.label:
            expected = PlainCloudStage(release.job_config, release.weights)(latents)
            report = dataclasses.replace(
                report, expectation=Expectation.of(expected, release.plan).data
            )
        packed = report.packed(room, release.job_config.data.channels)
        with self._lock:
            period = self._current_period(release)
            metadata = self._metadata(RecordKind.LATENTS, release, period, place, span)
            readers_key = records.readers_key(period.secret_key)
            sealed = envelope.encrypt(readers_key, packed, metadata.stored_bytes)
            request = self._load_key(period.secret_key).encrypt(latents[None])
            return self._record(metadata, request, period.request_key, sealed)

    def seal_report(
        self, release: Release, report: Report, room: Room, place: Place, span: Span
    ) -> Record:
        packed = report.packed(room, release.job_config.data.channels)
        with self._lock:
            period = self._current_period(release)
            metadata = self._metadata(RecordKind.REPORT, release, period, place, span)
            return self._record(metadata, packed, records.readers_key(period.secret_key))

    def seal_cell(self, release: Release, cell: bytes, place: Place, latest: float) -> Record:
        """Seal a cell of the archive, whose readings are none later than `latest`.

        Which readings a cell holds is a secret, so its metadata gives the time that it is sealed.
        A read from a later time skips the cell. So if the sensor's clock is ahead of the device's,
        the metadata ends at the next whole hour of the sensor's clock.
        """
        now = self._clock.now()
        end = now if latest <= now else math.ceil(latest / 3600) * 3600.0
        with self._lock:
            period = self._current_period(release)
            metadata = self._metadata(RecordKind.SIGNAL, release, period, place, (now, end))
            return self._record(metadata, cell, period.archive_key)

    def _metadata(
        self, kind: RecordKind, release: Release, period: Period, place: Place, span: Span
    ) -> RecordMetadata:
        secret = period.secret_key
        start, end = span
        return RecordMetadata(
            device=self._credentials.name,
            kind=kind,
            key_id=self._load_key(secret).id if self._latents else _id_of(secret),
            stream=place.stream,
            sequence=place.sequence,
            release=release.version,
            start=max(start, records.FIRST_TIME),
            end=min(end, records.LAST_TIME),
        )

    def _record(
        self, metadata: RecordMetadata, contents: bytes, envelope_key: bytes, sealed: bytes = b""
    ) -> Record:
        header, body = records.wrap(metadata, contents, envelope_key, self._credentials.key, sealed)
        return Record(header=header, body=body)

    def _current_period(self, release: Release) -> Period:
        """Return the keys to seal under, after making new ones if that is due."""
        plan = release.plan if self._latents else None
        spec = KeySpec(self._credentials, self._device_policy, plan, self._clock.now())
        period = self._period
        if (
            not period
            or period.spec_digest != spec.digest
            or abs(spec.now - period.began) >= KEY_LIFETIME_S
        ):
            self._load_key.cache_clear()  # so that the new key takes the old one's memory
            new_key = self._make(spec)
            self._keep(new_key)
            period = self._period = new_key.period
        return period
