"""The owner's folder. Everything else in the fleet gets its trust from here."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hushfleet import files
from hushfleet.access import abe, attributes, certificates, signing
from hushfleet.access.bundles import Address, CloudBundle, Credentials
from hushfleet.access.certificates import Role
from hushfleet.errors import InputError
from hushfleet.formats import Document
from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet_protos.reading_pb2 import StatusQuery


class Keys(Document, frozen=True):
    KIND = "set of owner keys"

    cloud: Address
    authority: bytes
    authority_key: bytes
    signing_key: bytes
    abe: abe.Authority

    def credentials(self, name: str, role: Role) -> Credentials:
        key, host = signing.new_key(), self.cloud.host
        certificate = certificates.issue(
            self.authority, self.authority_key, name, role, signing.public_half(key), host
        )
        owner = signing.public_half(self.signing_key)
        return Credentials(name, self.cloud, self.authority, certificate, key, owner)


class Action(Document, frozen=True):
    KIND = "action"

    time: float
    verb: str
    subject: str
    detail: str


@dataclass(frozen=True, repr=False)
class Owner:
    path: Path
    keys: Keys
    admin: Credentials

    @classmethod
    def create(cls, path: Path, cloud: Address, cloud_bundle: Path) -> Self:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path} already exists", "Choose another folder for a new fleet.")
        key = signing.new_key()
        authority = certificates.create_authority(key)
        keys = Keys(cloud, authority, key, signing.new_key(), abe.Authority.create())
        compute = keys.abe.issue([attributes.COMPUTE])
        bundle = CloudBundle(keys.credentials("cloud", Role.CLOUD), compute)
        files.write(cloud_bundle, bundle.to_bytes())
        files.write(path / "admin", keys.credentials("owner", Role.OWNER).to_bytes())
        files.write(path / "keys", keys.to_bytes())
        return cls.open(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        if not (path / "keys").exists():
            raise InputError(
                f"{path} is not an owner's folder", "Run `hushfleet init`, or pass --owner."
            )
        return cls(path, Keys.load(path / "keys"), Credentials.load(path / "admin"))

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    def release_path(self, version: int) -> Path:
        return self.path / "releases" / str(version)

    def sign(self, document: Document) -> bytes:
        return signing.sign(document, self.keys.signing_key)

    def actions(self, *verbs: str) -> list[Action]:
        signed = (path.read_bytes() for path in sorted(self.path.glob("actions/[0-9]*")))
        actions = [self.admin.from_owner(Action, data) for data in signed]
        return [action for action in actions if not verbs or action.verb in verbs]

    def next_version(self, cloud: Link, verb: str) -> int:
        """A version is recorded before it is signed, so that none is ever signed twice."""
        cloud.reading.GetStatus(StatusQuery(), timeout=CALL_TIMEOUT_S)  # a dead cloud wastes none
        version = len(self.actions(verb)) + 1
        self.record(verb, str(version))
        return version

    def record(self, verb: str, subject: str, detail: str = "") -> None:
        number = sum(1 for _ in self.path.glob("actions/[0-9]*")) + 1
        action = Action(time.time(), verb, subject, detail)
        files.write(self.path / "actions" / f"{number:08}", self.sign(action))
