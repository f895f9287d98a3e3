"""ABE wraps a key, and AES-256-GCM does the bulk."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from hushfleet.access import abe
from hushfleet.errors import InputError, IntegrityError
from hushfleet.formats import Document

MAX_BYTES = 2**30
_NONCE_BYTES = 12


class _Sealed(Document, frozen=True):
    KIND = "envelope"

    capsule: abe.Capsule
    body: bytes


def seal(data: bytes, policy: str, public: abe.PublicKey) -> bytes:
    """Encrypt for every key whose attributes satisfy the policy."""
    capsule, key = abe.encapsulate(public, policy)
    return _Sealed(capsule, encrypt(key, data, b"")).to_bytes()


def unseal(sealed: bytes, key: abe.AttributeKey) -> bytes:
    """Raises AccessDenied if the policy does not admit the key, IntegrityError on any change."""
    envelope = _Sealed.from_bytes(sealed)
    return decrypt(abe.decapsulate(envelope.capsule, key), envelope.body, b"")


def encrypt(key: bytes, data: bytes, context: bytes) -> bytes:
    if not isinstance(data, bytes | bytearray | memoryview) or len(data) > MAX_BYTES:
        raise InputError("only bytes can be sealed, and at most 1 GiB of them")
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, data, context)


def decrypt(key: bytes, body: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(body[:_NONCE_BYTES], memoryview(body)[_NONCE_BYTES:], context)
    except (InvalidTag, ValueError):
        raise IntegrityError("the envelope's contents have been altered") from None
