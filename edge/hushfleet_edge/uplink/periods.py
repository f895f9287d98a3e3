"""The keys of one period: making them, and wrapping each for those who may have it."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.access.member_config import DevicePolicy
from hushfleet.access.pki import signing
from hushfleet.access.pki.credentials import Credentials
from hushfleet.ckks.plan import Plan
from hushfleet.support.formats import Document
from hushfleet_edge.uplink.ckks_keys import CkksKeys


class Period(Document, frozen=True):
    """The keys in use. ABE is paid for once a period, and not for each record."""

    KIND = "key period"

    began: float
    spec_digest: bytes = msgspec.field(name="locks")  # see KeySpec.digest
    secret_key: bytes  # the readers' secret: a CKKS key, or random bytes if no latents are sent
    request_key: bytes  # for the envelopes of latents
    archive_key: bytes  # for the envelopes of signal cells


@dataclass(frozen=True)
class NewKey:
    """What the device must keep, and the cloud be given, before a period's first record."""

    period: Period
    id: bytes
    note: bytes  # the signed WrappedKeys
    evaluation: bytes | Path  # the evaluation keys, or the file that holds them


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


def make_key(spec: KeySpec, generate: Callable[[Plan], CkksKeys]) -> NewKey:
    """Draw a period's three secrets, and wrap each under the policy of those who may have it."""
    public = spec.device_policy.public
    access = spec.device_policy.access
    keys = generate(spec.plan) if spec.plan else _without_ckks()
    period = Period(
        began=spec.now,
        spec_digest=spec.digest,
        secret_key=keys.secret,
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
        key_id=keys.id,
        answers=wrap(period.secret_key, access.for_answers, "answer", "signal"),
        requests=wrap(period.request_key, access.for_requests, "signal"),
        archive=wrap(period.archive_key, access.signal, "signal"),
        evaluation_digest=keys.evaluation_digest,
    )
    return NewKey(period, keys.id, signing.sign(wrapped, spec.credentials.key), keys.evaluation)


def _without_ckks() -> CkksKeys:
    """Return a random secret in place of a CKKS key, for a device that sends only reports."""
    secret = secrets.token_bytes(32)
    return CkksKeys(plain_key_id(secret), secret, b"", evaluation_digest=records.sha256(b""))


def plain_key_id(secret: bytes) -> bytes:
    """Return the id of a period that has no CKKS key to take one from."""
    return records.sha256(b"hushfleet key id v1" + secret)[:16]
