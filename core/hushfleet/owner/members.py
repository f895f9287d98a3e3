"""Admitting devices and readers. The cloud need not be running."""

import re
from collections.abc import Iterable
from pathlib import Path

from hushfleet import files
from hushfleet.access import attributes, policy
from hushfleet.access.bundles import Charter, DeviceBundle, ReaderBundle
from hushfleet.access.certificates import Role
from hushfleet.errors import InputError
from hushfleet.owner.folder import Owner


def enroll(owner: Owner, name: str, read: str, signal: str, out: Path) -> None:
    _check_name(owner, name)
    read, signal = policy.parse(read).text, policy.parse(signal).text
    policy.either(read, signal)  # a device seals under this, so it too must be within the limits
    charter = owner.sign(Charter(name, 1, owner.keys.abe.public, read, signal))
    files.write(out, DeviceBundle(owner.keys.credentials(name, Role.DEVICE), charter).to_bytes())
    owner.record("enroll", name, f"read: {read}; signal: {signal}")


def grant(owner: Owner, name: str, held: Iterable[str], out: Path) -> None:
    _check_name(owner, name)
    key = owner.keys.abe.issue(held)
    if attributes.COMPUTE in key.attributes:
        raise InputError(f"{attributes.COMPUTE} is the cloud's alone: it would open latents")
    files.write(out, ReaderBundle(owner.keys.credentials(name, Role.READER), key).to_bytes())
    owner.record("grant", name, ", ".join(key.attributes))


def _check_name(owner: Owner, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 64:
        raise InputError(
            f"{name!r} cannot be a name", "Use up to 64 letters, digits, dots, - and _."
        )
    if any(a.subject.casefold() == name.casefold() for a in owner.actions("enroll", "grant")):
        raise InputError(f"the fleet already has a member named {name!r}", "Choose another name.")
