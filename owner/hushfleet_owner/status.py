"""The fleet as the owner made it, beside what the cloud says of it."""

import contextlib
from dataclasses import dataclass
from datetime import UTC, datetime

from hushfleet.access.member_config import Acknowledgement
from hushfleet.access.pki import certificates, signing
from hushfleet.access.pki.certificates import Role
from hushfleet.job import TrainedModel
from hushfleet.support.clock import SYSTEM_CLOCK
from hushfleet.support.errors import Error
from hushfleet.transport import CALL_TIMEOUT_S, PROTOCOL, Link
from hushfleet_owner.folder import Owner
from hushfleet_owner.ledger import Member
from hushfleet_protos import members_pb2, reading_pb2


@dataclass(frozen=True)
class DeviceStatus:
    device: str
    connected: bool
    last_contact: datetime | None
    release: int | None
    generation: int | None  # by the device's own signature
    lagging: bool  # it has not signed for its current terms
    backlog: int  # on the device
    dropped: int
    records: int  # in the cloud
    waiting: int
    failed: int


@dataclass(frozen=True)
class Status:
    release: int | None
    trial: int | None
    generation: int
    job: int | None
    rounds: int  # behind the last trained model
    devices: list[DeviceStatus]
    revoked: list[str]  # devices whose records are still in the cloud
    warnings: list[str]


@dataclass(frozen=True)
class Event:
    time: datetime
    source: str  # "owner, verified" or "cloud's word"
    who: str
    what: str


def status(owner: Owner) -> Status:
    ledger = owner.ledger
    with Link(owner.admin) as cloud:
        owner.sync(cloud)
        reported = cloud.reading.GetStatus(reading_pb2.StatusQuery(), timeout=CALL_TIMEOUT_S)
        owner.fetch_releases(cloud)
    seen = {device.name: device for device in reported.devices}

    def one(member: Member) -> DeviceStatus:
        d, signed = seen.get(member.name, reading_pb2.DeviceStatus()), Acknowledgement(0, 0)
        with contextlib.suppress(Error):
            signed = signing.verify(Acknowledgement, d.acknowledgement, member.public_key)
        return DeviceStatus(
            member.name,
            d.connected,
            _moment(d.last_contact) if d.last_contact else None,
            d.release or None,
            signed.generation or None,
            signed.version < ledger.changed_at[member.name],
            *(d.backlog, d.dropped, d.records, d.waiting, d.failed),
        )

    identities = (
        certificates.identify(m.certificate, owner.keys.authority) for m in ledger.active()
    )
    expiring = filter(None, (i.expiry_warning(SYSTEM_CLOCK.now()) for i in identities))
    warnings = [f"{warning}: run `hushfleet renew`" for warning in expiring]
    warnings += [
        f"{name} is not in the owner's ledger, so it gets no new keys: enrol it again"
        for name in sorted(seen.keys() - ledger.members.keys())
    ]
    active = (seen[m.name] for m in ledger.active(Role.DEVICE) if m.name in seen)
    if older := [device.name for device in active if 0 < device.protocol < PROTOCOL]:
        warnings.append(
            f"these devices run an older Hushfleet, and send records but do not train until you "
            f"upgrade them: {', '.join(older)}"
        )
    if any(action.revoked for action in ledger.actions[reported.roster :]):
        warnings.append("a revocation has not reached the cloud: run `hushfleet renew`")
    revoked = (name for name, m in ledger.members.items() if m.public_key in ledger.revoked)
    return Status(
        ledger.rollout.release or None,
        ledger.rollout.trial or None,
        len(ledger.generations),
        reported.job or None,
        len(TrainedModel.load(owner.model_path).rounds) if owner.model_path.exists() else 0,
        [one(member) for member in ledger.active(Role.DEVICE)],
        [name for name in revoked if name in seen and seen[name].records],
        warnings,
    )


def owner_events(owner: Owner) -> list[Event]:
    """Opening the folder has verified each signature, the chain and its head."""
    return [
        Event(
            _moment(a.time), "owner, verified", "owner", f"{a.verb} {a.subject} {a.detail}".strip()
        )
        for a in owner.ledger.actions
    ]


def cloud_events(owner: Owner) -> list[Event]:
    with Link(owner.admin) as cloud:
        owner.sync(cloud)
        return [
            Event(
                _moment(e.time), "cloud's word", e.member, e.what + f" (x{e.count})" * (e.count > 1)
            )
            for e in cloud.members.GetEvents(members_pb2.EventQuery())
        ]


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds) if 0 < seconds < 2**36 else 0, UTC)
