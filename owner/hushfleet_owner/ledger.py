"""The owner's actions: signed, chained and encrypted. The fleet's state is what they add up to."""

import time
from pathlib import Path
from typing import Any

from hushfleet import records
from hushfleet.access.abe import envelope, kem
from hushfleet.access.member_config import Access
from hushfleet.access.pki import signing
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Address
from hushfleet.rollout import Rollout
from hushfleet.support import files
from hushfleet.support.errors import InputError, IntegrityError
from hushfleet.support.formats import Document, Versioned
from hushfleet.transport import MAX_MESSAGE_BYTES
from hushfleet_owner.keys import Keys


class Member(Versioned, frozen=True):
    name: str
    role: Role
    public_key: bytes
    certificate: bytes
    # A device has this:
    access: Access | None = None
    # The others have an inbox, and either attributes or an auditor's policy and kind.
    inbox: bytes = b""
    attributes: tuple[str, ...] = ()
    audits: tuple[str, kem.AuditKind] | None = None


class Erasure(Versioned, frozen=True):
    device: str
    stored_until: float  # by the cloud's clock. What the device sent later stays.


class Action(Document, frozen=True):
    KIND = "action"
    VERSION = 2

    previous: bytes  # the digest of the entry before
    time: float
    verb: str
    subject: str
    detail: str = ""
    # What it changes:
    members: tuple[Member, ...] = ()
    revoked: tuple[bytes, ...] = ()
    generation: kem.Authority | None = None
    cloud: Address | None = None
    rollout: Rollout | None = None
    erasure: Erasure | None = None

    @classmethod
    def upgrade(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version == 1 and fields["verb"] == "erase":  # it has only the owner's clock to go by
            fields["erasure"] = {"device": fields["subject"], "stored_until": fields["time"]}
        return fields


class _Head(Document, frozen=True):
    """Without it, removing the last entries would leave a sound chain."""

    KIND = "ledger head"

    length: int
    digest: bytes


class Ledger:
    def __init__(self, folder: Path, keys: Keys) -> None:
        self._folder, self._keys = folder, keys
        self.entries: list[bytes] = []  # as stored, and as the cloud keeps a copy
        self.actions: list[Action] = []
        self.members: dict[str, Member] = {}  # revoked ones too: their names stay taken
        self.changed_at: dict[str, int] = {}  # the action that last changed each one's terms
        self.revoked: set[bytes] = set()
        self.generations: list[kem.Authority] = []
        self.cloud = Address("", 0)
        self.rollout = Rollout(0, 0)

    def catch_up(self) -> None:
        """With whatever other commands have added to the folder."""
        while (path := self._path(len(self.entries) + 1)).exists():
            self._apply(path.read_bytes())

    def load(self) -> None:
        signed = signing.Signed.load(self._folder / "head").to_bytes()  # first: it is written last
        self.catch_up()
        head = signing.verify(_Head, signed, signing.public_half(self._keys.signing_key))
        last = self.entries[head.length - 1] if head.length <= len(self.entries) else b""
        if records.digest(last) != head.digest:
            raise IntegrityError(
                f"the owner's ledger ends at action {len(self.entries)}, and its head does not",
                "Restore the folder from a backup.",
            )

    def record(self, verb: str, subject: str, detail: str = "", **changes: Any) -> None:
        action = Action(self._digest, time.time(), verb, subject, detail, **changes)
        signed = signing.sign(action, self._keys.signing_key)
        if len(signed) > MAX_MESSAGE_BYTES - 2**10:  # it could never be copied to the cloud
            raise InputError(f"that is too much to {verb} at once", "Do it in parts.")
        self.append(envelope.encrypt(self._keys.ledger_key, signed, b""))

    def take_version(self, verb: str) -> int:
        """A version is recorded before it is signed, so that none is ever signed twice."""
        version = 1 + sum(action.verb == verb for action in self.actions)
        self.record(verb, str(version))
        return version

    def append(self, entry: bytes) -> None:
        self._apply(entry)
        try:
            files.write(path := self._path(len(self.entries)), entry)
        except InputError:
            if not path.exists():
                raise
            raise InputError(
                "another command changed the owner's folder meanwhile", "Run this one again."
            ) from None
        head = signing.sign(_Head(len(self.entries), self._digest), self._keys.signing_key)
        files.write(self._folder / "head", head, replace=True)

    def active(self, role: Role | None = None) -> list[Member]:
        members = (m for m in self.members.values() if m.public_key not in self.revoked)
        return [member for member in members if role in (None, member.role)]

    @property
    def _digest(self) -> bytes:
        return records.digest(self.entries[-1]) if self.entries else b""

    def _path(self, number: int) -> Path:
        return self._folder / "actions" / f"{number:08}"

    def _apply(self, entry: bytes) -> None:
        number = len(self.entries) + 1
        try:
            signed = envelope.decrypt(self._keys.ledger_key, entry, b"")
            action = signing.verify(Action, signed, signing.public_half(self._keys.signing_key))
            if action.previous != self._digest:
                raise IntegrityError("it is out of place")
        except IntegrityError as error:
            raise IntegrityError(f"the owner's action {number} is not sound: {error}") from None
        self.entries.append(entry)
        self.actions.append(action)
        self.members |= {member.name: member for member in action.members}
        self.revoked.update(action.revoked)
        self.generations += [action.generation] if action.generation else []
        self.cloud, self.rollout = action.cloud or self.cloud, action.rollout or self.rollout
        everyone = action.revoked or action.generation or action.cloud
        changed = self.members if everyone else (member.name for member in action.members)
        self.changed_at |= dict.fromkeys(changed, number)
