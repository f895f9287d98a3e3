"""Signed documents, by ECDSA on P-256. A signature covers the line that names its kind."""

import functools
from typing import TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hushfleet.support.errors import Error, IntegrityError
from hushfleet.support.formats import Document

D = TypeVar("D", bound=Document)
_ALGORITHM = ec.ECDSA(hashes.SHA256())


class Signed(Document, frozen=True):
    KIND = "signed document"

    payload: bytes
    signature: bytes


def new_key() -> bytes:
    """Return a new private key, as PEM."""
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


@functools.lru_cache(maxsize=16)
def load_key(key: bytes) -> ec.EllipticCurvePrivateKey:
    try:
        loaded = serialization.load_pem_private_key(key, None)
    except ValueError:
        raise IntegrityError("a private key is damaged") from None
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded


def export(public: ec.EllipticCurvePublicKey) -> bytes:
    """Return a public key as the bytes that identify a member."""
    return public.public_bytes(
        serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    )


def public_half(key: bytes) -> bytes:
    return export(load_key(key).public_key())


def sign(document: Document, key: bytes) -> bytes:
    payload = document.to_bytes()
    return Signed(payload, load_key(key).sign(payload, _ALGORITHM)).to_bytes()


def verify(kind: type[D], data: bytes, public: bytes) -> D:
    """Return the document in these bytes, if it is of this kind and this key signed it."""
    signed = Signed.from_bytes(data, f"the {kind.KIND}")
    if not _is_valid(signed, public):
        raise IntegrityError(f"the {kind.KIND} is altered, or was not signed by whom it should be")
    return kind.from_bytes(signed.payload, "what was signed")


def is_signed(data: bytes, public: bytes) -> bool:
    """Return whether these bytes are a document that this key signed."""
    try:
        return _is_valid(Signed.from_bytes(data), public)
    except Error:
        return False


def already_verified(kind: type[D], data: bytes) -> D:
    """Return the document in bytes that have passed `is_signed`. This checks no signature."""
    return kind.from_bytes(Signed.from_bytes(data).payload, "what was signed")


def _is_valid(signed: Signed, public: bytes) -> bool:
    try:
        _load_public(public).verify(signed.signature, signed.payload, _ALGORITHM)
    except (InvalidSignature, ValueError):
        return False
    return True


@functools.lru_cache(maxsize=16)
def _load_public(public: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public)
