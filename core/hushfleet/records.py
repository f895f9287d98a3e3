"""What a device sends: CKKS inside, ABE outside, and its signature on both."""

import enum
import hashlib
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from hushfleet.access import envelope, signing
from hushfleet.access.certificates import Identity, Role
from hushfleet.arrays import Floats
from hushfleet.errors import IntegrityError
from hushfleet.formats import Document, Verbatim

STREAM_ID_BYTES = 16
LAST_TIME = 2.0**36
TIME_RESOLUTION_S = 1e-6  # a reader rounds times to this

Count = Annotated[int, Meta(ge=0, le=2**62)]
Seconds = Annotated[float, Meta(ge=-(2**35), le=LAST_TIME)]
Id = Annotated[bytes, Meta(min_length=16, max_length=16)]

_SIDECAR = np.dtype([("time", "<f8"), ("anomaly", "<f4")])


class Kind(enum.StrEnum):
    LATENTS = "latents"  # a CKKS request
    SIGNAL = "signal"  # a cell of the compressed archive


class KeyNote(Document, frozen=True):
    """One period's three secrets, each sealed under a policy and, if opted in, for auditors."""

    KIND = "key note"

    device: str
    key_id: Id
    answers: tuple[bytes, ...]  # the CKKS secret key, under (read) or (signal)
    requests: tuple[bytes, ...]  # the envelope key of latents, under role:compute or (signal)
    archive: tuple[bytes, ...]  # the envelope key of signal cells, under signal alone
    evaluation_digest: bytes


class Label(Verbatim, frozen=True):
    """All that the cloud knows of a record. None of it may depend on a reading."""

    device: str
    kind: Kind
    key_id: Id
    stream: Id  # random, and new whenever a device's numbering starts again
    sequence: Count
    release: Count
    first_window: Count
    windows: Count
    start: Seconds
    end: Seconds


class Header(Document, frozen=True):
    KIND = "record header"

    label: Label
    body_digest: bytes
    sidecar: bytes  # encrypted for whoever can read the answers


@dataclass(frozen=True)
class Sidecar:
    """What readers get of each window besides the cloud's answer."""

    times: Floats  # seconds since 1970
    anomaly: Floats

    def sealed(self, label: Label, secret_key: bytes, capacity: int) -> bytes:
        rows = np.zeros(capacity, _SIDECAR)
        rows["time"][: label.windows], rows["anomaly"][: label.windows] = self.times, self.anomaly
        return envelope.encrypt(_sidecar_key(secret_key), rows.tobytes(), label.stored_bytes)

    @staticmethod
    def opened(header: Header, secret_key: bytes, capacity: int) -> "Sidecar":
        data = envelope.decrypt(_sidecar_key(secret_key), header.sidecar, header.label.stored_bytes)
        label, whole = header.label, len(data) == capacity * _SIDECAR.itemsize
        rows = np.frombuffer(data if whole else b"", _SIDECAR)[: label.windows]
        timely = (label.start <= rows["time"]) & (rows["time"] <= label.end)
        if not (0 < len(rows) == label.windows and timely.all()):
            raise IntegrityError(f"record {label.sequence} does not match its own header")
        return Sidecar(rows["time"], rows["anomaly"])


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def wrap(
    label: Label, contents: bytes, envelope_key: bytes, key: bytes, sidecar: bytes = b""
) -> tuple[bytes, bytes]:
    """Return a record's signed header and its body."""
    body = envelope.encrypt(envelope_key, contents, label.stored_bytes)
    return signing.sign(Header(label, digest(body), sidecar), key), body


def unwrap(label: Label, body: bytes, envelope_key: bytes) -> bytes:
    return envelope.decrypt(envelope_key, body, label.stored_bytes)


def checked_note(signed: bytes, signer: Identity) -> KeyNote:
    note = signing.verify(KeyNote, signed, signer.public_key)
    _check_author(note.device, signer)
    return note


def checked_header(signed: bytes, signer: Identity, body: bytes | None = None) -> Header:
    header = signing.verify(Header, signed, signer.public_key)
    _check_author(header.label.device, signer)
    if body is not None and digest(body) != header.body_digest:
        raise IntegrityError("the record's body is not the one that was signed")
    return header


def _check_author(claimed: str, signer: Identity) -> None:
    if (claimed, Role.DEVICE) != (signer.name, signer.role):
        raise IntegrityError(f"{signer.role} {signer.name!r} signed as the device {claimed!r}")


def _sidecar_key(secret_key: bytes) -> bytes:
    return digest(b"hushfleet sidecar v1" + secret_key)
