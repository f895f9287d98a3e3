"""Signed documents, by ECDSA on P-256. A signature covers the line that names its kind."""

import functools
from typing import TypeVar

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hushfleet.support.errors import IntegrityError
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
    try:
        key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public)
        key.verify(signed.signature, signed.payload, _ALGORITHM)
    except (InvalidSignature, ValueError):
        raise IntegrityError(
            f"the {kind.KIND} is altered, or was not signed by whom it should be"
        ) from None
    return kind.from_bytes(signed.payload, "what was signed")
