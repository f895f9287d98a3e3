"""Turning latents and signal cells into records, under keys that the device makes and renews."""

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
from hushfleet.records import RecordKind, RecordMetadata, SealedMetadata
from hushfleet.release import Release
from hushfleet.support import processes
from hushfleet.support.arrays import Floats
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.formats import Document
from hushfleet_protos.devices_pb2 import Record

KEY_LIFETIME_S = 30 * 86_400

log = logging.getLogger(__name__)


class Period(Document, frozen=True):
    """The keys in use. ABE is paid for once a period, and not for each record."""

    KIND = "key period"

    began: float
    spec_digest: bytes = msgspec.field(name="locks")  # see KeySpec.digest
    secret_key: bytes  # for CKKS
    request_key: bytes  # for the envelopes of latents
    archive_key: bytes  # for the envelopes of signal cells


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
    note: bytes  # the signed WrappedKeys
    evaluation: bytes


@dataclass(frozen=True)
class KeySpec:
    """All that a period's keys are made from, besides chance."""

    credentials: Credentials
    device_policy: DevicePolicy
    plan: Plan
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
        described = repr((self.credentials.key, readers, self.plan.contract.digest))
        return records.sha256(described.encode())


def make_key(spec: KeySpec) -> NewKey:
    """Draw a period's three secrets, and wrap each under the policy of those who may have it."""
    public = spec.device_policy.public
    access = spec.device_policy.access
    key = SecretKey.generate(spec.plan)
    evaluation = key.evaluation_keys()
    period = Period(
        began=spec.now,
        spec_digest=spec.digest,
        secret_key=key.to_bytes(),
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
        key_id=key.id,
        answers=wrap(period.secret_key, access.for_answers, "answer", "signal"),
        requests=wrap(period.request_key, access.for_requests, "signal"),
        archive=wrap(period.archive_key, access.signal, "signal"),
        evaluation_digest=records.sha256(evaluation),
    )
    return NewKey(period, key.id, signing.sign(wrapped, spec.credentials.key), evaluation)


def make_key_in_child(spec: KeySpec) -> NewKey:
    """Do the same in a child process, since SEAL never gives back the memory that it takes."""
    try:
        with processes.Child() as child:
            return child.submit(make_key, spec).result()
    except (OSError, processes.ChildDied) as error:
        log.warning("making keys in the agent, since a child process failed: %s", error)
        return make_key(spec)


class Sealer:
    """Encrypts and signs records, and makes new keys when the old ones no longer serve.

    `period` holds the keys from before a restart. `keep` must store each new key durably.
    """

    def __init__(
        self,
        bundle: DeviceBundle,
        period: Period | None,
        keep: Callable[[NewKey], None],
        clock: Clock = SYSTEM_CLOCK,
        make: Callable[[KeySpec], NewKey] = make_key,
    ) -> None:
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

    def seal_latents(
        self, release: Release, latents: Floats, place: Place, sealed_metadata: SealedMetadata
    ) -> Record:
        """Seal a request. Latents are [latent, step]: the context, the windows, then padding."""
        times = sealed_metadata.times
        with self._lock:
            period, key = self._current_keys(release.plan)
            metadata = self._metadata(
                RecordKind.LATENTS,
                key,
                place,
                release,
                windows=len(times),
                start=float(times.min()),
                end=float(times.max()),
            )
            sealed = sealed_metadata.sealed(
                metadata, period.secret_key, release.windows_per_request
            )
            return self._record(metadata, key.encrypt(latents[None]), period.request_key, sealed)

    def seal_cell(self, release: Release, cell: bytes, place: Place, latest: float) -> Record:
        """Seal a cell of the archive, whose readings are none later than `latest`.

        Which readings a cell holds is a secret, so its metadata gives the time that it is sealed.
        A read from a later time skips the cell. So if the sensor's clock is ahead of the device's,
        the metadata ends at the next whole hour of the sensor's clock.
        """
        now = self._clock.now()
        end = now if latest <= now else min(math.ceil(latest / 3600) * 3600.0, records.LAST_TIME)
        with self._lock:
            period, key = self._current_keys(release.plan)
            metadata = self._metadata(
                RecordKind.SIGNAL, key, place, release, windows=0, start=now, end=end
            )
            return self._record(metadata, cell, period.archive_key, sealed_metadata=b"")

    def _metadata(
        self,
        kind: RecordKind,
        key: SecretKey,
        place: Place,
        release: Release,
        *,
        windows: int,
        start: float,
        end: float,
    ) -> RecordMetadata:
        return RecordMetadata(
            device=self._credentials.name,
            kind=kind,
            key_id=key.id,
            stream=place.stream,
            sequence=place.sequence,
            release=release.version,
            first_window=place.first_window,
            windows=windows,
            start=start,
            end=end,
        )

    def _record(
        self, metadata: RecordMetadata, contents: bytes, envelope_key: bytes, sealed_metadata: bytes
    ) -> Record:
        header, body = records.wrap(
            metadata, contents, envelope_key, self._credentials.key, sealed_metadata
        )
        return Record(header=header, body=body)

    def _current_keys(self, plan: Plan) -> tuple[Period, SecretKey]:
        """Return the keys to seal under, after making new ones if that is due."""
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
        return period, self._load_key(period.secret_key)
