"""The owner's actions: signed, chained and encrypted. The fleet's state is what they add up to."""

from pathlib import Path
from typing import Any

from msgspec import field

from hushfleet import records
from hushfleet.access.abe import envelope, kem
from hushfleet.access.member_config import Access
from hushfleet.access.pki import signing
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Address
from hushfleet.ml.charge import Charge
from hushfleet.rollout import Rollout
from hushfleet.support import files
from hushfleet.support.clock import Clock
from hushfleet.support.errors import AlreadyExists, InputError, IntegrityError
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


class CloudModelChange(Versioned, frozen=True):
    name: str
    version: int  # that is published, or 0 if the name is retired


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
    charge: Charge | None = None  # in place of any earlier one for the same job
    gives_up_privacy_before: int = 0  # the version of a plain job that follows private ones
    issues_release_keys: bool = False  # members of a fleet from Hushfleet 0.1.0 have none till then
    rescores_with: int = 0  # a release, whose replies to older records readers are to accept
    pins: dict[bytes, bytes] = field(default_factory=dict)  # see `Grant.pins`
    cloud_model: CloudModelChange | None = None

    @classmethod
    def upgrade(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        if version == 1 and fields["verb"] == "erase":  # it has only the owner's clock to go by
            fields["erasure"] = {"device": fields["subject"], "stored_until": fields["time"]}
        return fields


class _Head(Document, frozen=True):
    """Names the last entry. Without it, removing entries from the end would leave a sound chain."""

    KIND = "ledger head"

    length: int
    digest: bytes


class Ledger:
    """The actions in an owner's folder, and the state of the fleet that follows from them."""

    def __init__(self, folder: Path, keys: Keys, clock: Clock) -> None:
        self._folder = folder
        self._keys = keys
        self._clock = clock
        self.entries: list[bytes] = []  # as stored, and as the cloud keeps a copy
        self.actions: list[Action] = []
        self.members: dict[str, Member] = {}  # revoked ones too: their names stay taken
        self.changed_at: dict[str, int] = {}  # the action that last changed each one's config
        self.accesses: dict[str, set[Access]] = {}  # all that each device has had
        self._readers: set[str] = set()
        self.revoked: set[bytes] = set()
        self.device_keys: dict[bytes, str] = {}  # whose each was, replaced ones too
        self.pins: dict[bytes, bytes] = {}
        self.cloud_models: dict[str, list[int]] = {}  # the versions of each that is not retired
        self.generations: list[kem.Authority] = []  # of ABE master keys: a revocation adds one
        self.rescored: tuple[int, ...] = ()  # see `Grant.rescored`
        self.release_epoch = 0  # of the keys that releases are sealed under
        self.cloud_serial = 0  # how often the cloud's keys have been replaced
        self.cloud = Address(host="", port=0)
        self.rollout = Rollout(version=0, release=0)

    def load(self) -> None:
        """Read and verify every entry, and check that none is missing from the end."""
        signed = signing.Signed.load(self._folder / "head").to_bytes()  # first: it is written last
        self.catch_up()
        head = signing.verify(_Head, signed, self._keys.verifying_key)
        last = self.entries[head.length - 1] if head.length <= len(self.entries) else b""
        if records.sha256(last) != head.digest:
            raise IntegrityError(
                f"the owner's ledger ends at action {len(self.entries)}, and its head does not",
                "Restore the folder from a backup.",
            )

    def catch_up(self) -> None:
        """Read the entries that other commands have added to the folder since."""
        while self._next_path.exists():
            entry = self._next_path.read_bytes()
            self._apply(entry, self._verified(entry))

    def record(self, verb: str, subject: str, detail: str = "", **changes: Any) -> None:
        """Append an action. `changes` are the fields of `Action` that it sets."""
        action = Action(self._digest, self._clock.now(), verb, subject, detail, **changes)
        signed = signing.sign(action, self._keys.signing_key)
        if len(signed) > MAX_MESSAGE_BYTES - 2**10:  # it could never be copied to the cloud
            raise InputError(f"that is too much to {verb} at once", "Do it in parts.")
        self.append(envelope.encrypt(self._keys.ledger_key, signed, b""))

    def take_version(self, verb: str) -> int:
        """Record a job's or a release's next version before it is signed, so none is used twice."""
        version = 1 + sum(action.verb == verb for action in self.actions)
        self.record(verb, str(version))
        return version

    def append(self, entry: bytes) -> None:
        """Verify and store an entry. If it cannot be stored, the ledger stays as it was."""
        action = self._verified(entry)
        try:
            files.write(self._next_path, entry)
        except AlreadyExists:
            raise InputError(
                "another command changed the owner's folder meanwhile", "Run this one again."
            ) from None
        self._apply(entry, action)
        head = signing.sign(_Head(len(self.entries), self._digest), self._keys.signing_key)
        files.write(self._folder / "head", head, replace=True)

    def active(self, role: Role | None = None) -> list[Member]:
        """Return the members that are not revoked: all of them, or those of one role."""
        members = (m for m in self.members.values() if m.public_key not in self.revoked)
        return [member for member in members if role in (None, member.role)]

    @property
    def _digest(self) -> bytes:
        return records.sha256(self.entries[-1]) if self.entries else b""

    @property
    def _next_path(self) -> Path:
        return self._folder / "actions" / f"{len(self.entries) + 1:08}"

    def _verified(self, entry: bytes) -> Action:
        """Return an entry's action, if the owner signed it as the next one."""
        try:
            signed = envelope.decrypt(self._keys.ledger_key, entry, b"")
            action = signing.verify(Action, signed, self._keys.verifying_key)
            if action.previous != self._digest:
                raise IntegrityError("it is out of place")
        except IntegrityError as error:
            number = len(self.entries) + 1
            raise IntegrityError(f"the owner's action {number} is not sound: {error}") from None
        return action

    def _apply(self, entry: bytes, action: Action) -> None:
        self.entries.append(entry)
        self.actions.append(action)
        if action.revoked and any(member.role is Role.CLOUD for member in action.members):
            self.cloud_serial += 1
        self.members |= {member.name: member for member in action.members}
        self.device_keys |= {m.public_key: m.name for m in action.members if m.role is Role.DEVICE}
        self.revoked.update(action.revoked)
        self.pins |= action.pins
        self.release_epoch += bool(action.revoked)
        if action.generation:
            self.generations.append(action.generation)
        self.cloud = action.cloud or self.cloud
        self.rollout = action.rollout or self.rollout
        if (change := action.cloud_model) and change.version:
            self.cloud_models.setdefault(change.name, []).append(change.version)
        elif change:
            self.cloud_models.pop(change.name, None)
        if action.rescores_with:
            self.rescored += (action.rescores_with,)
        affects_all = (
            action.revoked
            or action.generation
            or action.cloud
            or action.issues_release_keys
            or action.rescores_with
        )
        changed = self.members if affects_all else (member.name for member in action.members)
        self.changed_at |= dict.fromkeys(changed, len(self.entries))
        if action.pins:
            with_grants = (member.name for member in self.members.values() if not member.access)
            self.changed_at |= dict.fromkeys(with_grants, len(self.entries))
        for member in action.members:
            if member.access:
                self.accesses.setdefault(member.name, set()).add(member.access)
            elif member.role is Role.READER:
                self._readers.add(member.name)
        if any(member.access for member in action.members):  # readers' configs list the devices
            self.changed_at |= dict.fromkeys(self._readers, len(self.entries))
