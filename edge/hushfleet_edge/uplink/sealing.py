"""Turning latents, reports and signal cells into records, under keys that the device renews."""

import dataclasses
import functools
import math
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass

from hushfleet import records
from hushfleet.access import one_way
from hushfleet.access.bundles import DeviceBundle
from hushfleet.access.member_config import Acknowledgement, DevicePolicy
from hushfleet.access.pki import signing
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.expectation import Expectation
from hushfleet.ml.cloud_arrays import PlainCloudStage
from hushfleet.records import RecordKind, RecordMetadata
from hushfleet.release import Release
from hushfleet.report import Report, Room
from hushfleet.support.arrays import Floats
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet_edge.uplink.ckks_keys import CkksKeys, generate
from hushfleet_edge.uplink.periods import KeySpec, NewKey, Period, make_key
from hushfleet_protos.devices_pb2 import Record

KEY_LIFETIME_S = 30 * 86_400
_CELL_SLACK_S = 60  # for the readings that come while a cell is late

Span = tuple[float, float]  # the start and the end that a record shows, in seconds since 1970


@dataclass(frozen=True)
class Place:
    """Where a record stands in the device's numbering."""

    stream: bytes
    sequence: int
    companions: int = 0  # see `RecordMetadata`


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
        generate: Callable[[Plan], CkksKeys] = generate,
        *,
        latents: bool = True,
    ) -> None:
        self._latents = latents
        self._credentials = bundle.credentials
        self._device_policy = bundle.device_policy
        self._period = period
        self._keep = keep
        self._clock = clock
        self._generate = generate
        self._lock = threading.Lock()
        self._load_key = functools.lru_cache(1)(SecretKey.from_bytes)
        self._sender_to = functools.lru_cache(3)(one_way.Sender)
        self._spool_keys = dict[bytes, tuple[bytes, tuple[bytes, ...]]]()  # by `KeySpec.digest`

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
            sealed = self._sender_to(period.report_key).encrypt(packed, metadata.stored_bytes)
            request = self._load_key(period.secret_key).encrypt(latents[None])
            return self._record(metadata, request, period.request_key, sealed)

    def seal_report(
        self, release: Release, report: Report, room: Room, place: Place, span: Span
    ) -> Record:
        packed = report.packed(room, release.job_config.data.channels)
        with self._lock:
            period = self._current_period(release)
            metadata = self._metadata(RecordKind.REPORT, release, period, place, span)
            return self._record(metadata, packed, period.report_key)

    def seal_cell(
        self, release: Release, cell: bytes, place: Place, latest: float, late_s: float = 0
    ) -> Record:
        """Seal a cell of the archive, whose readings are none later than `latest`.

        Which readings a cell holds is a secret, so its metadata gives the time that it was due.
        A read from a later time skips the cell. So if the sensor's clock is ahead of the device's,
        the metadata ends at the next whole hour of the sensor's clock.
        """
        now = round(self._clock.now() - late_s)
        end = now + _CELL_SLACK_S
        if latest > end:
            end = math.ceil(latest / 3600) * 3600
        with self._lock:
            period = self._current_period(release)
            metadata = self._metadata(RecordKind.SIGNAL, release, period, place, (now, end))
            return self._record(metadata, cell, period.archive_key)

    def spool_key(self) -> tuple[bytes, tuple[bytes, ...]]:
        """Return a key for spooled segments, which must stay in memory, and its wrapped copies."""
        with self._lock:
            spec = KeySpec(self._credentials, self._device_policy, None, self._clock.now())
            if spec.digest not in self._spool_keys:
                key = secrets.token_bytes(32)
                policy = self._device_policy.access.signal
                self._spool_keys[spec.digest] = key, spec.wrap(key, policy, "signal")
            return self._spool_keys[spec.digest]

    def _metadata(
        self, kind: RecordKind, release: Release, period: Period, place: Place, span: Span
    ) -> RecordMetadata:
        start, end = span
        return RecordMetadata(
            device=self._credentials.name,
            kind=kind,
            key_id=period.key_id,
            stream=place.stream,
            sequence=place.sequence,
            companions=place.companions,
            release=release.version,
            start=max(start, records.FIRST_TIME),
            end=min(end, records.LAST_TIME),
        )

    def _record(
        self, metadata: RecordMetadata, contents: bytes, recipient: bytes, sealed: bytes = b""
    ) -> Record:
        sender = self._sender_to(recipient)
        header, body = records.wrap(metadata, contents, sender, self._credentials.key, sealed)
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
            new_key = make_key(spec, self._generate)
            self._keep(new_key)
            period = self._period = new_key.period
        return period
