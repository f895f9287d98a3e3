"""Sending a secret to a member, by HPKE to the P-256 key in its certificate.

So a member needs no key but the one that it was enrolled with. Anyone can wrap to a public key, so
the recipient must compare what it unwraps with a digest that the sender has signed.
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import ec

from hushfleet.access.pki import signing
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest

_HPKE = hpke.Suite(hpke.KEM.P256, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


def wrap(secret: bytes, public_key: bytes, *, purpose: bytes) -> bytes:
    recipient = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public_key)
    return _HPKE.encrypt(secret, recipient, purpose)


def unwrap(wrapped: bytes, key: bytes, *, purpose: bytes) -> bytes:
    try:
        return _HPKE.decrypt(wrapped, signing.load_key(key), purpose)
    except (InvalidTag, ValueError):
        raise IntegrityError("a key was altered, or was wrapped for another member") from None


def recipient_id(public_key: bytes) -> bytes:
    """Return the short digest by which lists of members, and of their wrapped keys, name one."""
    return digest(public_key)[:16]
