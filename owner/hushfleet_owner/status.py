"""The fleet as the owner made it, beside what the cloud says of it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from hushfleet.access.member_config import Acknowledgement
from hushfleet.access.pki import certificates, signing
from hushfleet.access.pki.certificates import Identity, Role
from hushfleet.job import TrainedModel
from hushfleet.support.errors import Error
from hushfleet.transport import CALL_TIMEOUT_S, PROTOCOL
from hushfleet_owner.folder import Owner
from hushfleet_owner.ledger import Member
from hushfleet_protos import members_pb2, reading_pb2

_FIRST_LIFETIME = timedelta(days=730)  # of the certificates that Hushfleet 0.1.0 issued


@dataclass(frozen=True)
class DeviceStatus:
    device: str
    connected: bool
    last_contact: datetime | None
    release: int | None
    generation: int | None  # by the device's own signature
    lagging: bool  # it has not signed for its current device policy
    backlog: int  # on the device
    dropped: int
    records: int  # in the cloud
    waiting: int
    failed: int


@dataclass(frozen=True)
class CloudModelStatus:
    """One version of a cloud model that is in use. The counts are the cloud's word."""

    cloud_model: str
    release: int  # its own number
    on_releases: list[int]  # whose records it answers
    answered: int
    waiting: int
    failed: int
    processor_seconds: float
    reply_megabytes: float


@dataclass(frozen=True)
class FleetStatus:
    release: int | None
    trial: int | None  # the newest
    trials: dict[int, tuple[str, ...]]  # the devices that try each release
    generation: int
    job: int | None
    rounds: int  # behind the last trained model
    devices: list[DeviceStatus]
    cloud_models: list[CloudModelStatus]
    revoked: list[str]  # devices whose records are still in the cloud
    warnings: list[str]
    expiring: list[str]  # members whose certificates have ended, or soon will


@dataclass(frozen=True)
class Event:
    time: datetime
    source: str  # "owner, verified" or "cloud's word"
    who: str
    what: str


def status(owner: Owner) -> FleetStatus:
    """Ask the cloud about each device, and set that beside the ledger."""
    with owner.link() as cloud:
        owner.sync(cloud)
        reported = cloud.reading.GetStatus(reading_pb2.StatusQuery(), timeout=CALL_TIMEOUT_S)
        owner.fetch_releases(cloud)
    ledger = owner.ledger
    seen = {device.name: device for device in reported.devices}
    unseen = reading_pb2.DeviceStatus()
    revoked = (name for name, m in ledger.members.items() if m.public_key in ledger.revoked)
    identities = _ending_within_two_years(owner)
    return FleetStatus(
        release=ledger.rollout.release or None,
        trial=ledger.rollout.trial or None,
        trials=ledger.rollout.trials,
        generation=len(ledger.generations),
        job=reported.job or None,
        rounds=len(TrainedModel.load(owner.model_path).rounds) if owner.model_path.exists() else 0,
        devices=[
            _device_status(member, seen.get(member.name, unseen), ledger.changed_at[member.name])
            for member in ledger.active(Role.DEVICE)
        ],
        cloud_models=_cloud_models(owner, reported),
        revoked=[name for name in revoked if seen.get(name, unseen).records],
        warnings=[*_certificate_warnings(owner, identities), *_warnings(owner, reported)],
        expiring=[each.name for each in identities if each.expiry_warning(owner.clock.now())],
    )


def owner_events(owner: Owner) -> list[Event]:
    """Return the ledger's actions. Opening the folder has verified each one, and their chain."""
    return [
        Event(
            time=_moment(action.time),
            source="owner, verified",
            who="owner",
            what=f"{action.verb} {action.subject} {action.detail}".strip(),
        )
        for action in owner.ledger.actions
    ]


def cloud_events(owner: Owner) -> list[Event]:
    """Return the reads and refusals that the cloud says it has seen."""
    with owner.link() as cloud:
        owner.sync(cloud)
        return [
            Event(
                time=_moment(event.time),
                source="cloud's word",
                who=event.member,
                what=f"{event.what} (x{event.count})" if event.count > 1 else event.what,
            )
            for event in cloud.members.GetEvents(members_pb2.EventQuery())
        ]


def _device_status(
    member: Member, reported: reading_pb2.DeviceStatus, config_version: int
) -> DeviceStatus:
    try:
        adopted = signing.verify(Acknowledgement, reported.acknowledgement, member.public_key)
    except Error:
        adopted = Acknowledgement(version=0, generation=0)
    return DeviceStatus(
        device=member.name,
        connected=reported.connected,
        last_contact=_moment(reported.last_contact) if reported.last_contact else None,
        release=reported.release or None,
        generation=adopted.generation or None,
        lagging=adopted.version < config_version,
        backlog=reported.backlog,
        dropped=reported.dropped,
        records=reported.records,
        waiting=reported.waiting,
        failed=reported.failed,
    )


def _ending_within_two_years(owner: Owner) -> list[Identity]:
    """Return the members whose certificates could need a warning. Verifying all would be slow."""
    now = datetime.fromtimestamp(owner.clock.now(), UTC)
    return [
        certificates.identify(member.certificate, owner.keys.authority)
        for member in owner.ledger.active()
        if certificates.expiry(member.certificate) - now <= _FIRST_LIFETIME
    ]


def _certificate_warnings(owner: Owner, identities: list[Identity]) -> Iterator[str]:
    """Name each certificate that is near its end, and count those that `renew` would lengthen."""
    latest = certificates.expiry(owner.keys.authority)
    short_lived = []
    for identity in identities:
        renewable = latest - identity.expires > certificates.WARNING_TIME
        if warning := identity.expiry_warning(owner.clock.now()):
            remedy = "run `hushfleet renew`" if renewable else "so does the fleet's authority"
            yield f"{warning}: {remedy}"
        elif renewable:
            short_lived.append(identity.expires)
    if short_lived:
        yield (
            f"{len(short_lived)} certificates end from {min(short_lived):%Y-%m-%d} on: run "
            f"`hushfleet renew` once, and they last until {latest:%Y}"
        )


def _cloud_models(owner: Owner, reported: reading_pb2.Status) -> list[CloudModelStatus]:
    if not owner.ledger.cloud_models:
        return []
    from hushfleet_owner import release_files  # it loads SEAL

    bases = defaultdict[tuple[str, int], list[int]](list)
    for (release, name), version in release_files.assignments(owner).items():
        bases[name, version].append(release)
    work = defaultdict(reading_pb2.ReleaseWork, {each.release: each for each in reported.work})
    return [
        CloudModelStatus(
            cloud_model=name,
            release=version,
            on_releases=releases,
            answered=work[version].answered,
            waiting=work[version].waiting,
            failed=work[version].failed,
            processor_seconds=round(work[version].processor_seconds, 1),
            reply_megabytes=round(work[version].reply_bytes / 1e6, 1),
        )
        for (name, version), releases in sorted(bases.items())
    ]


def _warnings(owner: Owner, reported: reading_pb2.Status) -> Iterator[str]:
    ledger = owner.ledger
    for name in sorted({device.name for device in reported.devices} - ledger.members.keys()):
        yield f"{name} is not in the owner's ledger, so it gets no new keys: enrol it again"
    outdated = {device.name for device in reported.devices if 0 < device.protocol < PROTOCOL}
    if names := [member.name for member in ledger.active() if member.name in outdated]:
        yield (
            "these devices run an older Hushfleet, and send records but do not train until you "
            f"upgrade them: {', '.join(names)}"
        )
    if any(action.revoked for action in ledger.actions[reported.roster :]):
        yield "a revocation has not reached the cloud: run `hushfleet renew`"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds) if 0 < seconds < 2**34 else 0, UTC)
