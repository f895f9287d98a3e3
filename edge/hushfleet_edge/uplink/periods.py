"""Making the keys of one period. A child process does that, so this imports as little as it can."""

import logging
import secrets
import time
from dataclasses import dataclass

import msgspec

from hushfleet import records
from hushfleet.access.abe import envelope
from hushfleet.access.member_config import DevicePolicy
from hushfleet.access.pki import signing
from hushfleet.access.pki.credentials import Credentials
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.ckks.plan import Plan
from hushfleet.support import processes
from hushfleet.support.formats import Document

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
    key_id = key.id if spec.plan else plain_key_id(secret)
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


def plain_key_id(secret: bytes) -> bytes:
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
