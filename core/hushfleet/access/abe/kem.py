"""Attribute-based key encapsulation that resists active attack.

FABEO's randomness is derived from a sealed seed. Whoever opens a capsule seals that seed again and
compares every byte before using the key (the Fujisaki-Okamoto transform).
"""

import hashlib
import hmac
import itertools
import secrets
from collections.abc import Iterable
from typing import Annotated, Literal, Self, TypeAlias

import msgspec

from hushfleet.access.abe import attributes as names
from hushfleet.access.abe import fabeo, policy, sharing
from hushfleet.support.errors import AccessDenied, InputError, IntegrityError
from hushfleet.support.formats import Document, Verbatim

SEED_BYTES = 32
AuditKind: TypeAlias = Literal["answer", "signal"]


class PublicKey(Verbatim, Document, frozen=True):
    """What data is sealed under. It is public, and belongs to one authority."""

    KIND = "public key"

    # The two kinds of ABE have independent master keys.
    ciphertext_policy: fabeo.Points
    key_policy: fabeo.Points

    @property
    def id(self) -> bytes:
        return hashlib.sha256(self.to_bytes()).digest()[:16]


class Key(Document, frozen=True):
    """Attributes that open data sealed under a policy, or a policy that opens tagged data."""

    KIND = "attribute key"

    public: PublicKey
    attributes: tuple[str, ...]
    policy: str | None
    points: fabeo.Points


class Authority(Document, frozen=True):
    """The master keys. Whoever holds them can issue any key, and so read everything."""

    KIND = "authority"

    public: PublicKey
    ciphertext_policy: bytes
    key_policy: bytes

    @classmethod
    def create(cls) -> Self:
        cp_master, cp_public = fabeo.setup()
        kp_master, kp_public = fabeo.setup()
        return cls(PublicKey(cp_public, kp_public), cp_master, kp_master)

    def issue(self, attributes: Iterable[str]) -> Key:
        """Return a key for these attributes."""
        held = names.normalise(attributes)
        return Key(self.public, held, None, fabeo.cp_key(self.ciphertext_policy, names.atoms(held)))

    def issue_auditor(self, text: str, kind: AuditKind) -> Key:
        """Return a key for data whose tags satisfy the policy, and include its kind."""
        if kind not in ("answer", "signal"):
            raise InputError(f"an auditor's kind is 'answer' or 'signal', not {kind!r}")
        rule = policy.parse(f"{policy.parse(text).bracketed} and kind:{kind}")
        return Key(self.public, (), rule.text, fabeo.kp_key(self.key_policy, rule.formula))


class Capsule(Verbatim, Document, frozen=True):
    """A key, encrypted for whoever satisfies its lock."""

    KIND = "capsule"

    authority: bytes
    lock: str | tuple[str, ...]  # a policy, or tags
    points: fabeo.Points
    masked_seed: Annotated[bytes, msgspec.Meta(min_length=SEED_BYTES, max_length=SEED_BYTES)]


def encapsulate(public: PublicKey, lock: str | tuple[str, ...]) -> tuple[Capsule, bytes]:
    """Return a fresh 256-bit key, and a capsule that yields it to the keys that fit the lock."""
    if not isinstance(public, PublicKey):
        raise InputError("sealing takes a public key, such as authority.public")
    capsule, root = _from_seed(public, _checked(lock), secrets.token_bytes(SEED_BYTES))
    return capsule, _key_of(capsule, root)


def decapsulate(capsule: Capsule, key: Key) -> bytes:
    """Return the key in a capsule, or raise AccessDenied if this key does not fit its lock."""
    try:
        lock = _checked(capsule.lock)
    except InputError as error:
        raise IntegrityError(f"the capsule is damaged: {error.fault}") from None
    secret = None
    if isinstance(lock, policy.Policy) and key.policy is None:
        secret = fabeo.cp_open(
            key.points, names.atoms(key.attributes), capsule.points, lock.formula
        )
    elif isinstance(lock, tuple) and key.policy is not None:
        formula = policy.parse(key.policy).formula
        secret = fabeo.kp_open(key.points, formula, capsule.points, names.atoms(lock))
    if secret is None:
        held = key.policy or ", ".join(key.attributes)
        raise AccessDenied(f"a key for {held} does not satisfy {capsule.lock!r}")
    again, root = _from_seed(key.public, lock, _masked(capsule.masked_seed, secret))
    if not hmac.compare_digest(_ciphertext(again), _ciphertext(capsule)):
        raise IntegrityError("the capsule does not open: it or the key has been altered")
    return _key_of(capsule, root)


def _checked(lock: str | tuple[str, ...]) -> policy.Policy | tuple[str, ...]:
    return names.normalise(lock) if isinstance(lock, tuple) else policy.parse(lock)


def _from_seed(
    public: PublicKey, lock: policy.Policy | tuple[str, ...], seed: bytes
) -> tuple[Capsule, bytes]:
    """Return the one capsule that a seed gives, and the secret that its key derives from."""
    mode, text = ("CP", lock.text) if isinstance(lock, policy.Policy) else ("KP", lock)
    root = _derive(mode, seed, public.to_bytes(), text)
    coins = (_derive("coin", root, number, size=64) for number in itertools.count())

    def draw() -> int:
        return 1 + int.from_bytes(next(coins)) % (sharing.ORDER - 1)

    if isinstance(lock, policy.Policy):
        points, secret = fabeo.cp_seal(public.ciphertext_policy, lock.formula, draw)
    else:
        points, secret = fabeo.kp_seal(public.key_policy, names.atoms(lock), draw)
    return Capsule(public.id, text, points, _masked(seed, secret)), root


def _ciphertext(capsule: Capsule) -> bytes:
    """All that sealing computes, whichever format the capsule was stored in."""
    points = capsule.points.g1, capsule.points.g2
    return msgspec.msgpack.encode([capsule.authority, capsule.lock, points, capsule.masked_seed])


def _key_of(capsule: Capsule, root: bytes) -> bytes:
    """The key depends on every stored byte, so a capsule that is only re-encoded opens nothing."""
    return _derive("key", root, capsule.to_bytes())


def _masked(seed: bytes, secret: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(seed, _derive("mask", secret), strict=True))


def _derive(*parts: object, size: int = SEED_BYTES) -> bytes:
    return hashlib.shake_256(msgspec.msgpack.encode(("hushfleet abe v1", *parts))).digest(size)
