"""The owner's folder. Everything else in the fleet gets its trust from here."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hushfleet.access import member_config
from hushfleet.access.abe import attributes, kem
from hushfleet.access.bundles import CloudBundle
from hushfleet.access.pki import signing
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Address, Credentials
from hushfleet.support import files
from hushfleet.support.errors import InputError, IntegrityError, Rejected, Unreachable
from hushfleet.support.formats import Document
from hushfleet.transport import BULK_TIMEOUT_S, CALL_TIMEOUT_S, Link, fetch_release
from hushfleet_owner import issued
from hushfleet_owner import keys as key_file
from hushfleet_owner.keys import Keys
from hushfleet_owner.ledger import Ledger, Member
from hushfleet_protos.members_pb2 import DeviceName, LedgerEntry, LedgerQuery


@dataclass(frozen=True, repr=False)
class Owner:
    path: Path
    keys: Keys
    ledger: Ledger

    @classmethod
    def create(
        cls, path: Path, cloud: Address, cloud_bundle: Path, passphrase: str | None = None
    ) -> Self:
        if (path / "keys").exists():
            raise InputError(
                f"{path} already exists, and holds a fleet's keys",
                "For a new fleet, work in a new folder: no bundle, database or device state of "
                "the old one fits it.",
            )
        refuse_occupied(path)
        keys, (inbox_key, inbox) = Keys.create(), member_config.new_inbox()
        owner = cls(path, keys, Ledger(path, keys))
        credentials = keys.credentials("cloud", Role.CLOUD, signing.new_key(), cloud)
        member = member_for(credentials, inbox=inbox, attributes=(attributes.COMPUTE,))
        files.write(cloud_bundle, b"")  # a path that cannot be used fails before anything is made
        key_file.save(keys, path / "keys", passphrase)
        first = kem.Authority.create()
        owner.ledger.record("init", str(cloud), members=(member,), generation=first, cloud=cloud)
        bundle = CloudBundle(credentials, owner.config_for(member), inbox_key)
        files.write(cloud_bundle, bundle.to_bytes(), replace=True)
        return owner

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (path / "keys").exists():
            raise InputError(
                f"{path} is not an owner's folder", "Run `hushfleet init`, or pass --owner."
            )
        keys = key_file.load(path / "keys")
        ledger = Ledger(path, keys)
        ledger.load()
        return cls(path, keys, ledger)

    @property
    def admin(self) -> Credentials:
        return self.keys.credentials("owner", Role.OWNER, self.keys.admin_key, self.ledger.cloud)

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    @property
    def older_model_path(self) -> Path:
        """A backup's model, which the fleet has since moved on from."""
        return self.path / "older-model"

    def release_path(self, version: int) -> Path:
        return self.path / "releases" / str(version)

    def sign(self, document: Document) -> bytes:
        return signing.sign(document, self.keys.signing_key)

    def config_for(self, member: Member) -> bytes:
        """A member's current terms, signed."""
        ledger, generations = self.ledger, self.ledger.generations
        common = ledger.changed_at[member.name], len(generations), member.certificate, ledger.cloud
        if member.access:
            revoked = tuple(sorted(ledger.revoked))
            return self.sign(
                member_config.DevicePolicy(*common, generations[-1].public, member.access, revoked)
            )
        keys = issued.keys_for(member, generations, self.path, self.keys.ledger_key)
        return self.sign(member_config.Grant(*common, member_config.seal_keys(keys, member.inbox)))

    def sync(self, cloud: Link) -> int:
        """Swap missing ledger entries with the cloud, so that whichever was restored catches up.

        The cloud then carries out any erasures that it has not. Return how many records went.
        """
        ledger = self.ledger
        ledger.catch_up()
        theirs = cloud.members.GetLedger(
            LedgerQuery(start=len(ledger.entries)), timeout=CALL_TIMEOUT_S
        )
        length = 0
        for item in theirs:  # its last entry, or all from our last one
            length = item.number
            if item.number > len(ledger.entries):
                ledger.append(item.entry)
                if ledger.actions[-1].verb in ("train", "release") and self.model_path.exists():
                    self.model_path.replace(self.older_model_path)  # or `release` would go back
            elif item.number < 1 or item.entry != ledger.entries[item.number - 1]:
                raise IntegrityError(
                    "this folder and the cloud hold different actions: two copies of it were used",
                    "Use the other copy, or restore a backup from before they parted.",
                )
        missing = list(enumerate(ledger.entries, 1))[length:]
        entries = (LedgerEntry(number=number, entry=entry) for number, entry in missing)
        done = cloud.members.PutLedger(entries, timeout=BULK_TIMEOUT_S).erased_through
        orders = (
            DeviceName(name=erasure.device, stored_until=erasure.stored_until, action=number)
            for number, action in enumerate(ledger.actions, 1)
            if number > done and (erasure := action.erasure)
        )
        return sum(cloud.members.Erase(order).records for order in orders)

    def fetch_releases(self, cloud: Link) -> None:
        """Copy those that only the cloud has, since it may itself be restored from a backup."""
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
        with contextlib.suppress(Unreachable), Link(self.admin) as cloud:
            self.sync(cloud)
            self.fetch_releases(cloud)
            return True
        return False

    def next_version(self, cloud: Link, verb: str) -> int:
        """The next one that neither this folder nor the cloud's copy of it has used."""
        self.sync(cloud)
        version = self.ledger.take_version(verb)
        self.sync(cloud)
        return version


def member_for(credentials: Credentials, **rights: Any) -> Member:
    identity = credentials.identity
    fields = identity.name, identity.role, identity.public_key, identity.certificate
    return Member(*fields, **rights)


def refuse_occupied(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists", "Choose another folder.")
