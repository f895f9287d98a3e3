"""What a device sends: CKKS inside, ABE outside, and its signature on both."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta

from hushfleet.access import abe, envelope, signing
from hushfleet.access.certificates import Identity, Role
from hushfleet.errors import IntegrityError
from hushfleet.formats import Document

Count = Annotated[int, Meta(ge=0, le=2**62)]
Seconds = Annotated[float, Meta(ge=0, le=2**36)]


class KeyNote(Document, frozen=True):
    """The public face of one of a device's CKKS keys."""

    KIND = "key note"

    device: str
    key_id: Annotated[bytes, Meta(min_length=16, max_length=16)]
    sealed_secret: bytes  # the CKKS secret key, under (read) or (signal)
    capsule: abe.Capsule  # the envelope key of its records, under role:compute or (signal)
    evaluation_digest: bytes


class Label(msgspec.Struct, frozen=True):
    """All that the cloud knows of a record. None of it depends on a reading."""

    device: str
    key_id: bytes
    release: Count
    sequence: Count
    first_window: Count
    windows: Count
    start: Seconds  # when the first and the last window were answered
    end: Seconds


class Header(Document, frozen=True):
    KIND = "record header"

    label: Label
    body_digest: bytes


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def wrap(label: Label, request: bytes, envelope_key: bytes, key: bytes) -> tuple[bytes, bytes]:
    """Return a record's signed header and its body."""
    body = envelope.encrypt(envelope_key, request, msgspec.msgpack.encode(label))
    return signing.sign(Header(label, digest(body)), key), body


def unwrap(label: Label, body: bytes, envelope_key: bytes) -> bytes:
    return envelope.decrypt(envelope_key, body, msgspec.msgpack.encode(label))


def checked_note(signed: bytes, signer: Identity) -> KeyNote:
    note = signing.verify(KeyNote, signed, signer.public_key)
    _check_author(note.device, signer)
    return note


def checked_header(signed: bytes, signer: Identity) -> Header:
    header = signing.verify(Header, signed, signer.public_key)
    _check_author(header.label.device, signer)
    return header


def _check_author(claimed: str, signer: Identity) -> None:
    if (claimed, Role.DEVICE) != (signer.name, signer.role):
        raise IntegrityError(f"{signer.role} {signer.name!r} signed as the device {claimed!r}")
