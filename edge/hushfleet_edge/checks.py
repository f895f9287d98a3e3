"""What `hushfleet doctor` looks at. Each check says what it found, or raises with the remedy."""

import contextlib
import importlib.util
import os
import platform
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509

from hushfleet.access.bundles import Credentials
from hushfleet.data.recordings import find_recordings
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK
from hushfleet.support.errors import Error, InputError
from hushfleet.transport import PROTOCOL, Link
from hushfleet_edge.settings import Broker, DeviceSettings
from hushfleet_edge.training.probe import try_training
from hushfleet_edge.uplink.outbox import Holder, Outbox
from hushfleet_protos.devices_pb2 import Hello

MIN_MEMORY, TRAINING_MEMORY = 350e6, 800e6  # what a 512 MB Pi and a 1 GB Pi leave to Linux
MIN_DISK = 50e6
TIMEOUT_S = 10
_EARLIEST = datetime(2026, 1, 1, tzinfo=UTC)
_SET_CLOCK = "Set it with `sudo timedatectl set-ntp true`, and let NTP (UDP port 123) through."


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    found: str
    remedy: str = ""


def examine(settings_path: Path | None) -> Iterator[Finding]:
    """Without settings, only the machine is checked."""
    yield _finding("architecture", _architecture)
    settings = credentials = None
    try:
        if settings_path:
            check = "settings"
            settings = files.read_settings(settings_path, DeviceSettings)
            check = "bundle"
            credentials = settings.current_bundle().credentials
    except OSError as error:
        yield _unusable("state", error)
    except Error as error:
        remedy = "Correct the file." if check == "settings" else "Copy it again from the owner."
        yield Finding(check, False, error.fault, error.hint or remedy)
    yield _finding("memory", lambda: _memory(bool(settings and settings.training)))
    yield _finding("clock", lambda: _clock(credentials))
    yield _finding("disk", lambda: _disk(settings))
    if settings and credentials:
        yield _finding("bundle", lambda: _bundle(settings, credentials))
        yield _finding("connection", lambda: _connection(settings, credentials))
    if settings and settings.source:
        yield _finding("source", lambda: _source(settings))
    if settings and (broker := settings.answers.mqtt):
        yield _finding("answers", lambda: _broker(broker))
    if settings and settings.training:
        yield _finding("training", lambda: _training(settings))


def time_fault(credentials: Credentials | None, now: datetime | None = None) -> Error | None:
    """Why TLS must fail at this time, if it must."""
    now, start, end = now or datetime.now(UTC), _EARLIEST, None
    if credentials:
        certificate = x509.load_pem_x509_certificate(credentials.certificate)
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start:
        return InputError(
            f"the clock says {now:%Y-%m-%d}, and it is after {start:%Y-%m-%d}", _SET_CLOCK
        )
    if end and now > end:
        return InputError(
            f"the certificate expired on {end:%Y-%m-%d}, and the clock says {now:%Y-%m-%d}",
            "If the clock is right, have the owner run `hushfleet renew --carry DIR`.",
        )
    return None


def require_own_state(settings: DeviceSettings, credentials: Credentials) -> Holder:
    """Another's keys and queue would be refused, and its progress would skip this one's data."""
    mine, folder = Holder(credentials.name, credentials.owner), settings.state_folder
    if (found := Outbox(folder).load(Holder) or mine) != mine:
        whose = f"the device {found.name!r}" if found.owner == mine.owner else "another fleet"
        raise InputError(f"{folder} is the state of {whose}", "Move it away, or set `state`.")
    return mine


def require_training(settings: DeviceSettings) -> str:
    if not settings.training:
        return "it does not train"
    if not all(map(importlib.util.find_spec, ("torch", "flwr"))):
        hint = "Install again with --training, or take [training] out of the settings."
        raise InputError("the settings ask for training, and this installation only infers", hint)
    data, record = settings.training.data, settings.record
    if record and record.folder.resolve().is_relative_to(data.resolve()):
        return f"it trains on what it records in {record.folder}"
    return f"it trains on {len(find_recordings(data))} files in {data}"


def _finding(check: str, look: Callable[[], str]) -> Finding:
    try:
        return Finding(check, True, look())
    except Error as error:
        return Finding(check, False, error.fault, error.hint)
    except OSError as error:
        return _unusable(check, error)


def _unusable(check: str, error: OSError) -> Finding:
    fault = f"cannot use {error.filename}: {error.strerror}"
    return Finding(check, False, fault, "Run as the agent's user, and check the path.")


def _architecture() -> str:
    machine, bits = platform.machine(), 8 * struct.calcsize("P")
    if bits != 64 or machine not in ("aarch64", "x86_64") or platform.system() != "Linux":
        hint = "Install the 64-bit Raspberry Pi OS, on a Zero 2 W, or a Pi 3 or later."
        raise InputError(f"this is {bits}-bit {platform.system()} on {machine}", hint)
    return f"64-bit Linux on {machine}, Python {platform.python_version()}"


def _memory(trains: bool) -> str:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if total < (TRAINING_MEMORY if trains else MIN_MEMORY):
        hint = "Use a Pi with 512 MB to infer, or with 1 GB to train as well."
        raise InputError(f"there are only {total / 1e6:,.0f} MB", hint)
    return f"{total / 1e6:,.0f} MB"


def _clock(credentials: Credentials | None) -> str:
    if fault := time_fault(credentials):
        raise fault
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def _disk(settings: DeviceSettings | None) -> str:
    folder = (settings.state_folder if settings else Path()).absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        hint = "Run as the agent's user, or set `state` to a folder that it may write."
        raise InputError(f"cannot write in {nearest}: {error.strerror}", hint) from None
    free, needed = shutil.disk_usage(nearest).free, MIN_DISK
    if settings and settings.source:
        needed += settings.uplink.queue_mb * 1e6 - _size(folder / "queue")
    if settings and settings.record:
        needed += settings.record.max_mb * 1e6 - _size(settings.record.folder)
    if settings and settings.archive:
        needed += settings.archive.spool_mb * 1e6 - _size(folder / "spool")
    found = f"{free / 1e6:,.0f} MB free in {nearest}"
    if free < needed:
        hint = "Free some space, or lower queue_mb, spool_mb and max_mb."
        raise InputError(f"{found}, and the agent may need {needed / 1e6:,.0f} more", hint)
    return found


def _size(folder: Path) -> int:
    total = 0
    for path in folder.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # a running agent has just sent it
            total += path.stat().st_size
    return total


def _bundle(settings: DeviceSettings, credentials: Credentials) -> str:
    if settings.bundle.stat().st_mode & 0o007:
        hint = f"Run `chmod 600 {settings.bundle}`."
        raise InputError(f"every user can read the key in {settings.bundle}", hint)
    require_own_state(settings, credentials)
    if warning := credentials.identity.expiry_warning(SYSTEM_CLOCK.now()):
        raise InputError(warning, "Have the owner run `hushfleet renew`.")
    return f"{credentials.name}, until {credentials.identity.expires:%Y-%m-%d}"


def _connection(settings: DeviceSettings, credentials: Credentials) -> str:
    hello = Hello(protocol=PROTOCOL, trains=settings.training is not None)
    try:
        with Link(credentials) as cloud:
            notice = next(cloud.devices.Attach(hello, timeout=TIMEOUT_S))
    except Error as error:
        raise time_fault(credentials) or error from None
    waiting = "" if notice.rollout else ", which has no release yet"
    return f"protocol {PROTOCOL} with the cloud at {credentials.cloud}{waiting}"


def _source(settings: DeviceSettings) -> str:
    source = settings.source
    assert source
    if source.files:
        return f"{sum(len(find_recordings(path)) for path in source.files)} files"
    if source.mqtt:
        return _broker(source.mqtt)
    if path := source.serial.port if source.serial else source.follow:
        if not path.exists():
            raise InputError(f"{path} does not exist", "Connect the sensor, or correct the path.")
        if not os.access(path, os.R_OK):
            raise InputError(f"cannot read {path}", "Add the agent's user to the file's group.")
        return str(path)
    return "standard input"


def _training(settings: DeviceSettings) -> str:
    data = require_training(settings)
    return f"{data}, with PyTorch {try_training()}"


def _broker(broker: Broker) -> str:
    from hushfleet_edge import mqtt

    mqtt.probe(broker, TIMEOUT_S)
    return f"{broker.topic} at {broker.address}"
