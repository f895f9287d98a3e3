"""The owner's folder. Everything else in the fleet gets its trust from here."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from hushfleet.access import member_config, one_way
from hushfleet.access.abe import attributes, kem
from hushfleet.access.bundles import CloudBundle
from hushfleet.access.pki import certificates, signing
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Address, Credentials
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK, Clock
from hushfleet.support.errors import (
    AlreadyExists,
    InputError,
    IntegrityError,
    Rejected,
    Unreachable,
)
from hushfleet.support.formats import Document
from hushfleet.transport import (
    BULK_TIMEOUT_S,
    CALL_TIMEOUT_S,
    Link,
    Transport,
    fetch_release,
    mutual_tls,
)
from hushfleet_owner import device_list, issued, release_keys
from hushfleet_owner import keys as key_file
from hushfleet_owner.keys import Keys
from hushfleet_owner.ledger import Ledger, Member
from hushfleet_protos.members_pb2 import DeviceName, LedgerEntry, LedgerQuery

D = TypeVar("D", bound=Document)

# In a clone of the source, the default folder `owner` also holds this package.
SOURCE_FOLDER = __package__
VOUCHED_FOLDER = "vouched"  # what `verify` has covered. It can be large, and is not backed up.


@dataclass(frozen=True, repr=False)
class Owner:
    """An open owner's folder, with the clock and the transport that its actions use."""

    path: Path
    keys: Keys
    ledger: Ledger
    clock: Clock = SYSTEM_CLOCK
    transport: Transport = mutual_tls

    @classmethod
    def create(
        cls, path: Path, cloud: Address, cloud_bundle: Path, passphrase: str | None = None
    ) -> Self:
        """Make a new fleet's folder, and write the bundle of its cloud."""
        if (path / key_file.FILE).exists():
            raise AlreadyExists(
                f"{path} already exists, and holds a fleet's keys",
                "For a new fleet, work in a new folder: no bundle, database or device state of "
                "the old one fits it.",
            )
        refuse_occupied(path)
        keys = Keys.create(SYSTEM_CLOCK.now())
        owner = cls(path, keys, Ledger(path, keys, SYSTEM_CLOCK))
        inbox_key, inbox = one_way.new_pair()
        credentials = owner.credentials("cloud", Role.CLOUD, signing.new_key(), cloud)
        member = member_for(credentials, inbox=inbox, attributes=(attributes.COMPUTE,))
        files.write(cloud_bundle, b"")  # a path that cannot be used fails before anything is made
        key_file.save(keys, path / key_file.FILE, passphrase)
        first = kem.Authority.create()
        owner.ledger.record(
            "init",
            str(cloud),
            members=(member,),
            generation=first,
            cloud=cloud,
            issues_release_keys=True,
        )
        bundle = CloudBundle(credentials, owner.config_for(member), inbox_key)
        files.write(cloud_bundle, bundle.to_bytes(), replace=True)
        return owner

    @classmethod
    def open(
        cls,
        path: Path,
        passphrase: str | None = None,
        *,
        clock: Clock = SYSTEM_CLOCK,
        transport: Transport = mutual_tls,
    ) -> Self:
        """Unlock the keys, and verify the whole ledger."""
        if not (path / key_file.FILE).exists():
            raise InputError(
                f"{path} is not an owner's folder", "Run `hushfleet init`, or pass --owner."
            )
        keys = key_file.load(path / key_file.FILE, passphrase)
        ledger = Ledger(path, keys, clock)
        ledger.load()
        return cls(path, keys, ledger, clock, transport)

    def certify(
        self, name: str, role: Role, public_key: bytes, cloud_serial: int | None = None
    ) -> bytes:
        """Issue a certificate that is valid from now. The cloud's is for its keys in use."""
        return certificates.issue(
            self.keys.authority,
            self.keys.authority_key,
            name,
            role,
            public_key,
            self.clock.now(),
            cloud_serial=self.ledger.cloud_serial if cloud_serial is None else cloud_serial,
        )

    def credentials(
        self, name: str, role: Role, key: bytes, cloud: Address | None = None
    ) -> Credentials:
        """Certify a private key, with all else that its holder needs to reach the cloud."""
        return Credentials(
            name=name,
            cloud=cloud or self.ledger.cloud,
            authority=self.keys.authority,
            certificate=self.certify(name, role, signing.public_half(key)),
            key=key,
            owner=self.keys.verifying_key,
            cloud_serial=self.ledger.cloud_serial,
        )

    @property
    def admin(self) -> Credentials:
        """The owner's own credentials. Their certificate is made afresh, so it never expires."""
        return self.credentials("owner", Role.OWNER, self.keys.admin_key)

    def link(self, address: Address | None = None) -> Link:
        """Connect to the cloud, at the ledger's address unless another is given."""
        admin = self.admin
        return Link(replace(admin, cloud=address or admin.cloud), self.transport)

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    @property
    def older_model_path(self) -> Path:
        """Where a backup's model goes, if the fleet has trained or released since."""
        return self.path / "older-model"

    def cloud_model_path(self, name: str) -> Path:
        """Where the last model that was trained under a cloud model's name is kept."""
        return self.path / "cloud-models" / name

    def release_path(self, version: int) -> Path:
        return self.path / "releases" / str(version)

    def sign(self, document: Document) -> bytes:
        return signing.sign(document, self.keys.signing_key)

    def verify(self, kind: type[D], signed: bytes) -> D:
        """Open a document that this owner has signed."""
        return signing.verify(kind, signed, self.keys.verifying_key)

    def release_keys(self, role: Role) -> tuple[bytes, ...]:
        """Return the keys, by epoch, that open a device's or a reader's part of releases."""
        return release_keys.through(self.ledger.release_epoch, role, self.keys.ledger_key)

    def config_for(self, member: Member) -> bytes:
        """Return a member's current config, signed: a device's policy, or another's keys."""
        ledger = self.ledger
        common: dict[str, Any] = {
            "version": ledger.changed_at[member.name],
            "generation": len(ledger.generations),
            "certificate": member.certificate,
            "cloud": ledger.cloud,
            "cloud_serial": ledger.cloud_serial,
        }
        if member.role is not Role.CLOUD:
            own = self.release_keys(member.role)
            common["wrapped_release_keys"] = member_config.wrap_release_keys(own, member.public_key)
        if member.access:
            policy = member_config.DevicePolicy(
                public=ledger.generations[-1].public,
                access=member.access,
                revoked=tuple(sorted(ledger.revoked)),
                **common,
            )
            return self.sign(policy)
        keys = issued.keys_for(member, ledger.generations, self.path, self.keys.ledger_key)
        sealed_keys = member_config.seal_keys(keys, member.inbox)
        if member.role is Role.READER:
            devices = device_list.for_reader(member, ledger, self.clock.now())
            common["wrapped_devices"] = member_config.wrap_devices(devices, member.public_key)
        grant = member_config.Grant(
            sealed_keys=sealed_keys, rescored=ledger.rescored, pins=ledger.pins, **common
        )
        return self.sign(grant)

    def sync(self, cloud: Link) -> int:
        """Swap missing ledger entries with the cloud, so that whichever was restored catches up.

        The cloud then carries out any erasures that it has not. Return how many records went.
        """
        self.ledger.catch_up()
        in_cloud = self._pull_entries(cloud)
        missing = (
            LedgerEntry(number=number, entry=entry)
            for number, entry in enumerate(self.ledger.entries[in_cloud:], in_cloud + 1)
        )
        erased_through = cloud.members.PutLedger(missing, timeout=BULK_TIMEOUT_S).erased_through
        erasures = (
            DeviceName(name=erasure.device, stored_until=erasure.stored_until, action=number)
            for number, action in enumerate(self.ledger.actions, 1)
            if number > erased_through and (erasure := action.erasure)
        )
        return sum(cloud.members.Erase(erasure).records for erasure in erasures)

    def _pull_entries(self, cloud: Link) -> int:
        """Append the entries that only the cloud has, and return how many it has in all."""
        ledger = self.ledger
        query = LedgerQuery(start=len(ledger.entries))
        length = 0
        # It sends its last entry, or all of them from our last one.
        for item in cloud.members.GetLedger(query, timeout=CALL_TIMEOUT_S):
            length = item.number
            if item.number > len(ledger.entries):
                ledger.append(item.entry)
                if ledger.actions[-1].verb in ("train", "release") and self.model_path.exists():
                    self.model_path.replace(self.older_model_path)  # or `release` would go back
                if change := ledger.actions[-1].cloud_model:
                    self.cloud_model_path(change.name).unlink(missing_ok=True)  # likewise
            elif item.number < 1 or item.entry != ledger.entries[item.number - 1]:
                raise IntegrityError(
                    "this folder and the cloud hold different actions: two copies of it were used",
                    "Use the other copy, or restore a backup from before they parted.",
                )
        return length

    def fetch_releases(self, cloud: Link) -> None:
        """Copy the releases that only the cloud has, since it may yet be restored without them."""
        for version in (int(a.subject) for a in self.ledger.actions if a.verb == "release"):
            if not (path := self.release_path(version)).exists():
                from hushfleet.release import verified

                # The cloud lacks it too, if it was never published or both have been restored.
                with contextlib.suppress(Rejected), cloud.translating():
                    signed = fetch_release(cloud, version)
                    verified(signed, self.admin, version)
                    files.write(path, signed, replace=True)

    def require_release(self, version: int) -> None:
        if version and not self.release_path(version).exists():
            raise InputError(
                f"release {version} is in neither this folder nor the cloud",
                "Go back to one that is with `release --use N`, or run `release --new-keys`.",
            )

    def try_to_sync(self) -> bool:
        """Sync if the cloud answers, and return whether it did."""
        with contextlib.suppress(Unreachable), self.link() as cloud:
            self.sync(cloud)
            self.fetch_releases(cloud)
            return True
        return False

    def next_version(self, cloud: Link, verb: str) -> int:
        """Take a job's or a release's next version, which no copy of the ledger has used."""
        self.sync(cloud)
        version = self.ledger.take_version(verb)
        self.sync(cloud)
        return version


def member_for(credentials: Credentials, **rights: Any) -> Member:
    identity = credentials.identity
    return Member(
        name=identity.name,
        role=identity.role,
        public_key=identity.public_key,
        certificate=identity.certificate,
        **rights,
    )


def refuse_occupied(path: Path) -> None:
    """Raise unless the path is free for a new folder."""
    is_free = path.is_dir() and all(entry.name == SOURCE_FOLDER for entry in path.iterdir())
    if path.exists() and not is_free:
        raise AlreadyExists(f"{path} already exists", "Choose another folder.")
