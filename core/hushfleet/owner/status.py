"""The fleet as the owner enrolled it, beside what the cloud says of it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet.owner.folder import Owner
from hushfleet_protos import reading_pb2


@dataclass(frozen=True)
class DeviceStatus:
    device: str
    connected: bool
    last_contact: datetime | None
    records: int
    waiting: int
    failed: int


@dataclass(frozen=True)
class Status:
    release: int | None
    job: int | None
    devices: list[DeviceStatus]


def status(owner: Owner) -> Status:
    with Link(owner.admin) as cloud:
        reported = cloud.reading.GetStatus(reading_pb2.StatusQuery(), timeout=CALL_TIMEOUT_S)
    seen = {device.name: device for device in reported.devices}

    def one(name: str) -> DeviceStatus:
        d = seen.get(name, reading_pb2.DeviceStatus())
        contact = datetime.fromtimestamp(int(d.last_contact), UTC) if d.last_contact else None
        return DeviceStatus(name, d.connected, contact, d.records, d.waiting, d.failed)

    devices = [one(action.subject) for action in owner.actions("enroll")]
    return Status(reported.release or None, reported.job or None, devices)
