"""What `hushfleet doctor` looks at. Each check says what it found, or raises with the remedy."""

import contextlib
import os
import platform
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from hushfleet.access.bundles import Credentials, DeviceBundle
from hushfleet.release import Release, verified
from hushfleet.rollout import Rollout
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK
from hushfleet.support.errors import Error, InputError, Unreachable
from hushfleet.transport import PROTOCOL, Link, fetch_release
from hushfleet_edge import source_trial, storage
from hushfleet_edge.sandbox import UNIT, Sandbox
from hushfleet_edge.settings import Broker, DeviceSettings
from hushfleet_edge.sources.factory import probe_source
from hushfleet_edge.training.probe import require_training, try_training
from hushfleet_edge.uplink.connection import clock_fault
from hushfleet_edge.uplink.control_plane import stored_release
from hushfleet_edge.uplink.outbox import Outbox
from hushfleet_protos.devices_pb2 import Hello
from hushfleet_protos.members_pb2 import TermsQuery
from hushfleet_protos.releases_pb2 import RolloutQuery

MIN_MEMORY = 350e6  # what a 512 MB Pi leaves to Linux
TRAINING_MEMORY = 800e6  # and a 1 GB Pi
MIN_DISK = 50e6
TIMEOUT_S = 30


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    check: str
    ok: bool
    found: str
    remedy: str = ""


def examine(settings_path: Path | None) -> Iterator[Finding]:
    """Run each check that applies. Without settings, only the machine is checked.

    If the systemd service runs these settings, the checks run in its sandbox, which needs root.
    """
    sandbox = Sandbox.around(settings_path) if settings_path else None
    if not sandbox:
        yield from _checks(settings_path)
    elif os.geteuid() != 0:
        yield from _checks(settings_path)
        yield Finding("sandbox", ok=True, found="not tried: run `doctor` as root, with sudo")
    else:
        try:
            yield from msgspec.json.decode(sandbox.run_doctor(), type=list[Finding])
            yield Finding("sandbox", ok=True, found=f"these checks ran as {UNIT} does")
        except Error as error:
            yield _fault("sandbox", error)


def _checks(settings_path: Path | None) -> Iterator[Finding]:
    yield _finding("architecture", _architecture)
    settings = credentials = None
    try:
        if settings_path:
            settings = files.read_settings(settings_path, DeviceSettings)
            credentials = settings.current_bundle().credentials
    except OSError as error:
        yield _unusable("state", error)
    except Error as error:
        if settings:
            yield _fault("bundle", error, remedy="Copy it again from the owner.")
        else:
            yield _fault("settings", error, remedy="Correct the file.")
    yield _finding("memory", lambda: _memory(trains=bool(settings and settings.training)))
    yield _finding("clock", lambda: _clock(credentials))
    yield _finding("disk", lambda: _disk(settings))
    if settings and credentials:
        yield _finding("bundle", lambda: _bundle(settings, credentials))
        yield _finding("connection", lambda: _connection(settings, credentials))
    if settings and (source := settings.source):
        yield (reachable := _finding("source", lambda: probe_source(source)))
        if reachable.ok and credentials:
            yield _finding("readings", lambda: _readings(settings))
    if settings and (broker := settings.answers.mqtt):
        yield _finding("answers", lambda: _broker(broker))
    if settings and (events_broker := settings.events.mqtt):
        yield _finding("events", lambda: _broker(events_broker))
    if settings and settings.training:
        yield _finding("training", lambda: _training(settings))


def _finding(check: str, look: Callable[[], str]) -> Finding:
    try:
        return Finding(check, ok=True, found=look())
    except Error as error:
        return _fault(check, error)
    except OSError as error:
        return _unusable(check, error)


def _fault(check: str, error: Error, remedy: str = "") -> Finding:
    """Describe a failed check. `remedy` serves if the error has no hint of its own."""
    return Finding(check, ok=False, found=error.fault, remedy=error.hint or remedy)


def _unusable(check: str, error: OSError) -> Finding:
    fault = InputError(f"cannot use {error.filename}: {error.strerror}")
    return _fault(check, fault, remedy="Run as the agent's user, and check the path.")


def _architecture() -> str:
    machine = platform.machine()
    bits = 8 * struct.calcsize("P")
    if bits != 64 or machine not in ("aarch64", "x86_64") or platform.system() != "Linux":
        hint = "Install the 64-bit Raspberry Pi OS, on a Zero 2 W, or a Pi 3 or later."
        raise InputError(f"this is {bits}-bit {platform.system()} on {machine}", hint)
    return f"64-bit Linux on {machine}, Python {platform.python_version()}"


def _memory(*, trains: bool) -> str:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if total < (TRAINING_MEMORY if trains else MIN_MEMORY):
        hint = "Use a Pi with 512 MB to infer, or with 1 GB to train as well."
        raise InputError(f"there are only {total / 1e6:,.0f} MB", hint)
    return f"{total / 1e6:,.0f} MB"


def _clock(credentials: Credentials | None) -> str:
    if fault := clock_fault(credentials):
        raise fault
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"


def _disk(settings: DeviceSettings | None) -> str:
    folder = (settings.state_folder if settings else Path()).absolute()
    nearest = _writable(folder, setting="state")
    if settings and settings.record:
        _writable(settings.record.folder.absolute(), setting="[record] folder")
    free = shutil.disk_usage(nearest).free
    needed = MIN_DISK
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


def _writable(folder: Path, *, setting: str) -> Path:
    """Return the folder, or its nearest parent that exists, if a file can be made there."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        hint = f"Set `{setting}` to where the agent may write: for the service, /var/lib/hushfleet."
        raise InputError(f"cannot write in {nearest}: {error.strerror}", hint) from None
    return nearest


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
    Outbox(settings.state_folder).check_holder(credentials)
    if warning := credentials.identity.expiry_warning(SYSTEM_CLOCK.now()):
        raise InputError(warning, "Have the owner run `hushfleet renew`.")
    return f"{credentials.name}, until {credentials.identity.expires:%Y-%m-%d}"


def _connection(settings: DeviceSettings, credentials: Credentials) -> str:
    hello = Hello(protocol=PROTOCOL, trains=settings.training is not None)
    try:
        with Link(credentials) as cloud:
            notice = next(cloud.devices.Attach(hello, timeout=TIMEOUT_S))
    except Error as error:
        raise clock_fault(credentials) or error from None
    waiting = "" if notice.rollout else ", which has no release yet"
    return f"protocol {PROTOCOL} with the cloud at {credentials.cloud}{waiting}"


def _readings(settings: DeviceSettings) -> str:
    source = settings.source
    assert source
    if (source.serial or source.stdin) and storage.is_claimed(settings.state_folder):
        return source_trial.ask_running_agent(settings)
    bundle = settings.current_bundle()
    try:
        release = _rolled_out(bundle)
    except Unreachable:  # which the check of the connection has said
        release = stored_release(settings, bundle)
    if not release:
        return "not tried, since there is no release yet"
    return source_trial.try_source(settings, release, bundle.credentials.name, SYSTEM_CLOCK)


def _rolled_out(bundle: DeviceBundle) -> Release | None:
    """Fetch the release that the owner has chosen for this device, if there is one."""
    credentials = bundle.credentials
    with Link(credentials) as cloud:
        signed = cloud.releases.GetRollout(RolloutQuery(), timeout=TIMEOUT_S).rollout
        version = signed and credentials.from_owner(Rollout, signed).release_for(credentials.name)
        if not version:
            return None
        newest = bundle.updated(cloud.members.GetTerms(TermsQuery(), timeout=TIMEOUT_S).terms)
        published = verified(fetch_release(cloud, version), credentials, version)
    return published.opened(newest.release_keys)


def _training(settings: DeviceSettings) -> str:
    data = require_training(settings)
    return f"{data}, with PyTorch {try_training()}"


def _broker(broker: Broker) -> str:
    from hushfleet_edge.broker import probe  # paho loads only where it is used

    return probe(broker)
