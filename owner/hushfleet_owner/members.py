"""Admitting devices and readers. The cloud need not be running."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hushfleet.access import member_config
from hushfleet.access.abe import attributes, kem, policy
from hushfleet.access.bundles import DeviceBundle, ReaderBundle
from hushfleet.access.pki import signing
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Credentials
from hushfleet.data.options import ReadOptions
from hushfleet.support import files
from hushfleet.support.errors import InputError
from hushfleet_owner.folder import Owner, member_for

DEFAULT_SIGNAL = "role:owner"


@dataclass(frozen=True)
class NewDevice:
    name: str
    access: member_config.Access
    out: Path


def access(read: str, signal: str | None, tags: Sequence[str] = ()) -> member_config.Access:
    normal_tags = attributes.normalise(tags) if tags else ()
    return member_config.Access(
        policy.parse(read).text,
        policy.parse(DEFAULT_SIGNAL if signal is None else signal).text,
        normal_tags,
    )


def enroll(
    owner: Owner, name: str, read: str, signal: str | None, out: Path, tags: Sequence[str] = ()
) -> None:
    enroll_all(owner, [NewDevice(name, access(read, signal, tags), out)])


def enroll_all(owner: Owner, devices: Sequence[NewDevice], *, revoking: bytes = b"") -> None:
    """Admit all of the devices or none. `revoking` is the old key of one that is being replaced."""
    if not revoking:
        _check_names(owner, [device.name for device in devices])
    issued = [_credentials(owner, device.name, Role.DEVICE) for device in devices]
    members = tuple(member_for(c, access=d.access) for c, d in zip(issued, devices, strict=True))
    with _reserving([device.out for device in devices]):
        owner.ledger.record(
            "replace" if revoking else "enroll",
            ", ".join(device.name for device in devices),
            "; ".join(dict.fromkeys(_described(device.access) for device in devices)),
            members=members,
            revoked=(revoking,) if revoking else (),
        )
    for device, credentials, member in zip(devices, issued, members, strict=True):
        bundle = DeviceBundle(credentials, owner.config_for(member))
        files.write(device.out, bundle.to_bytes(), replace=True)


def read_devices(
    path: Path, read: str | None, signal: str | None, tags: Sequence[str], folder: Path
) -> list[NewDevice]:
    """From a table with a column `name`, and any of `read`, `signal` and `tags`."""
    import polars as pl

    from hushfleet.data.tables import read_pieces

    devices = []
    pieces = read_pieces(path, ReadOptions(header=True), verbatim=True)
    rows = (
        row
        for t in pieces
        for row in t.frame.cast(pl.String).rename(str.lower).iter_rows(named=True)
    )
    for number, row in enumerate(rows, 1):
        try:
            name, read_policy = row.get("name"), row.get("read") or read
            if not name or not read_policy:
                raise InputError("it needs a name and a read policy")
            own_tags = (row.get("tags") or "").replace(",", " ").split()
            rights = access(read_policy, row.get("signal") or signal, own_tags or tags)
        except InputError as error:
            raise InputError(f"{path}, data row {number}: {error.fault}", error.hint) from None
        devices.append(NewDevice(name, rights, folder / f"{name}.bundle"))
    if not devices:
        raise InputError(f"{path} lists no devices")
    return devices


def grant(owner: Owner, name: str, held: Iterable[str], out: Path) -> None:
    normal = attributes.normalise(held)
    if attributes.COMPUTE in normal:
        raise InputError(f"{attributes.COMPUTE} is the cloud's alone: it would open latents")
    _admit_reader(owner, name, out, ", ".join(normal), attributes=normal)


def grant_auditor(owner: Owner, name: str, text: str, kind: kem.AuditKind, out: Path) -> None:
    full = owner.ledger.generations[-1].issue_auditor(text, kind).policy
    _admit_reader(owner, name, out, f"audits {full}", audits=(text, kind))


def _admit_reader(owner: Owner, name: str, out: Path, detail: str, **rights: object) -> None:
    _check_names(owner, [name])
    credentials, (inbox_key, inbox) = (
        _credentials(owner, name, Role.READER),
        member_config.new_inbox(),
    )
    member = member_for(credentials, inbox=inbox, **rights)
    with _reserving([out]):
        owner.ledger.record("grant", name, detail, members=(member,))
    bundle = ReaderBundle(credentials, owner.config_for(member), inbox_key)
    files.write(out, bundle.to_bytes(), replace=True)


def _credentials(owner: Owner, name: str, role: Role) -> Credentials:
    return owner.keys.credentials(name, role, signing.new_key(), owner.ledger.cloud)


def _described(rights: member_config.Access) -> str:
    tags = f", tags {' '.join(rights.tags)}" if rights.tags else ""
    return f"read {rights.read!r}, signal {rights.signal!r}{tags}"


def _check_names(owner: Owner, names: list[str]) -> None:
    taken = {name.casefold() for name in ("owner", *owner.ledger.members)}
    for name in names:
        if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 64:
            raise InputError(
                f"{name!r} cannot be a name", "Use up to 64 letters, digits, dots, - and _."
            )
        if name.casefold() in taken:
            raise InputError(
                f"the name {name!r} is taken",
                "A name is never used twice, even once revoked. "
                "For a device whose card has died, use `enroll --replace`.",
            )
        taken.add(name.casefold())


@contextlib.contextmanager
def _reserving(paths: list[Path]) -> Iterator[None]:
    """Claim the bundles' paths before the ledger changes, so that no member is left without one."""
    with contextlib.ExitStack() as undo:
        for path in paths:
            files.write(path, b"")
            undo.callback(path.unlink)
        yield
        undo.pop_all()
