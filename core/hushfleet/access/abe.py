"""Attribute-based key encapsulation that resists active attack.

FABEO's randomness is derived from a sealed seed. Whoever opens a capsule seals that seed again and
compares every byte before using the key (the Fujisaki-Okamoto transform).
"""

import hashlib
import hmac
import itertools
import secrets
from collections.abc import Iterable
from typing import Annotated, Self

import msgspec

from hushfleet.access import attributes as names
from hushfleet.access import fabeo, policy, sharing
from hushfleet.errors import AccessDenied, IntegrityError
from hushfleet.formats import Document

SEED_BYTES = 32


class PublicKey(Document, frozen=True):
    KIND = "public key"

    points: fabeo.Points

    @property
    def id(self) -> bytes:
        return hashlib.sha256(self.to_bytes()).digest()[:16]


class AttributeKey(Document, frozen=True):
    KIND = "attribute key"

    public: PublicKey
    attributes: tuple[str, ...]
    points: fabeo.Points


class Authority(Document, frozen=True):
    """The master key. Whoever holds it can issue any attribute, and so read everything."""

    KIND = "authority"

    public: PublicKey
    master: bytes

    @classmethod
    def create(cls) -> Self:
        master, points = fabeo.setup()
        return cls(PublicKey(points), master)

    def issue(self, attributes: Iterable[str]) -> AttributeKey:
        held = names.normalise(attributes)
        return AttributeKey(self.public, held, fabeo.cp_key(self.master, names.atoms(held)))


class Capsule(Document, frozen=True):
    KIND = "capsule"

    authority: bytes
    policy: str
    points: fabeo.Points
    masked_seed: Annotated[bytes, msgspec.Meta(min_length=SEED_BYTES, max_length=SEED_BYTES)]


def encapsulate(public: PublicKey, text: str) -> tuple[Capsule, bytes]:
    """Return a fresh 256-bit key, and a capsule that yields it to those whom the policy admits."""
    return _from_seed(public, policy.parse(text), secrets.token_bytes(SEED_BYTES))


def decapsulate(capsule: Capsule, key: AttributeKey) -> bytes:
    if capsule.authority != key.public.id:
        raise AccessDenied("this was sealed for the keys of another authority")
    rule = policy.parse(capsule.policy)
    secret = fabeo.cp_open(key.points, names.atoms(key.attributes), capsule.points, rule.formula)
    if secret is None:
        raise AccessDenied(f"a key for {', '.join(key.attributes)} does not satisfy {rule.text!r}")
    again, result = _from_seed(key.public, rule, _masked(capsule.masked_seed, secret))
    if not hmac.compare_digest(again.to_bytes(), capsule.to_bytes()):
        raise IntegrityError("the capsule does not open: it or the key has been altered")
    return result


def _from_seed(public: PublicKey, rule: policy.Policy, seed: bytes) -> tuple[Capsule, bytes]:
    root = _derive("CP", seed, public.to_bytes(), rule.text)
    coins = (_derive("coin", root, number, size=64) for number in itertools.count())

    def draw() -> int:
        return 1 + int.from_bytes(next(coins)) % (sharing.ORDER - 1)

    points, secret = fabeo.cp_seal(public.points, rule.formula, draw)
    capsule = Capsule(public.id, rule.text, points, _masked(seed, secret))
    return capsule, _derive("key", root, capsule.to_bytes())


def _masked(seed: bytes, secret: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(seed, _derive("mask", secret), strict=True))


def _derive(*parts: bytes | str | int, size: int = SEED_BYTES) -> bytes:
    return hashlib.shake_256(msgspec.msgpack.encode(("hushfleet abe v1", *parts))).digest(size)
