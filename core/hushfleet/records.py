"""What a device sends: CKKS inside, ABE outside, and its signature on both."""

import enum
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, field

from hushfleet.access import one_way
from hushfleet.access.abe import envelope, kem
from hushfleet.access.pki import signing
from hushfleet.access.pki.certificates import Identity, Role
from hushfleet.support.errors import IntegrityError
from hushfleet.support.formats import Document, Verbatim

STREAM_ID_BYTES = 16
FIRST_TIME = -(2.0**35)
LAST_TIME = 2.0**36
TIME_RESOLUTION_S = 1e-6  # a reader rounds times to this

Count = Annotated[int, Meta(ge=0, le=2**62)]
Seconds = Annotated[float, Meta(ge=FIRST_TIME, le=LAST_TIME)]
Id = Annotated[bytes, Meta(min_length=16, max_length=16)]
Decrypt = Callable[[bytes, bytes], bytes]  # opens an envelope, given its body and its context


class RecordKind(enum.StrEnum):
    LATENTS = "latents"  # a CKKS request
    SIGNAL = "signal"  # a cell of the compressed archive
    REPORT = "report"  # the device's own answers and events


class WrappedKeys(Document, frozen=True):
    """One period's three secrets, each sealed under a policy and, if opted in, for auditors."""

    KIND = "key note"
    VERSION = 2

    device: str
    key_id: Id
    # Each holds the private key of a kind of envelope. The device keeps only the public halves.
    answers: tuple[bytes, ...]  # of reports, and then any CKKS key, under (read) or (signal)
    requests: tuple[bytes, ...]  # of latents, under role:compute or (signal)
    archive: tuple[bytes, ...]  # of signal cells, under signal alone
    evaluation_digest: bytes
    symmetric: bool = False  # whether the envelopes have the AES keys of Hushfleet 0.1.0

    @classmethod
    def upgrade(cls, fields: dict[str, Any], version: int) -> dict[str, Any]:
        return fields | {"symmetric": True}

    def open_answers(self, keys: Sequence[kem.Key]) -> tuple[Decrypt, bytes]:
        """Return what decrypts the period's reports, and its CKKS secret key if it has one."""
        secret = envelope.unseal_any(self.answers, keys)
        if self.symmetric:
            return self._decrypt_with(sha256(b"hushfleet sidecar v1" + secret)), secret
        return self._decrypt_with(secret[: one_way.KEY_BYTES]), secret[one_way.KEY_BYTES :]

    def open_requests(self, keys: Sequence[kem.Key]) -> Decrypt:
        return self._decrypt_with(envelope.unseal_any(self.requests, keys))

    def open_archive(self, keys: Sequence[kem.Key]) -> Decrypt:
        return self._decrypt_with(envelope.unseal_any(self.archive, keys))

    def _decrypt_with(self, key: bytes) -> Decrypt:
        return functools.partial(envelope.decrypt if self.symmetric else one_way.decrypt, key)


class RecordMetadata(Verbatim, frozen=True):
    """All that the cloud knows of a record. None of it may depend on a reading."""

    device: str
    kind: RecordKind
    key_id: Id
    stream: Id  # random, and new whenever a device's numbering starts again
    sequence: Count
    release: Count
    start: Seconds  # of a span that holds the times of all that is in it
    end: Seconds
    companions: Count = 0  # the reports that were sealed before a request, or the other way round
    # Only the requests of Hushfleet 0.1.0 show these. Later ones seal them in a report.
    first_window: Count = 0
    windows: Count = 0


class RecordHeader(Document, frozen=True):
    """The part of a record that its device signs."""

    KIND = "record header"

    metadata: RecordMetadata = field(name="label")
    body_digest: bytes
    sealed_metadata: bytes = field(name="sidecar", default=b"")  # a request's report


class SealedSegment(Document, frozen=True):
    """A segment of the archive, as a device spools it."""

    KIND = "sealed segment"

    wrapped_key: tuple[bytes, ...]  # under the signal policy and, if opted in, for auditors
    body: bytes

    def opened(self, key: bytes) -> bytes:
        return envelope.decrypt(key, self.body, b"")


def companion_stream(stream: bytes) -> bytes:
    """Return the stream of a device's reports, given that of its requests, or the reverse."""
    return stream[:-1] + bytes([stream[-1] ^ 1])


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def wrap(
    metadata: RecordMetadata,
    contents: bytes,
    sender: one_way.Sender,
    key: bytes,
    sealed_metadata: bytes = b"",
) -> tuple[bytes, bytes]:
    """Return a record's signed header and its body."""
    body = sender.encrypt(contents, metadata.stored_bytes)
    return signing.sign(RecordHeader(metadata, sha256(body), sealed_metadata), key), body


def unwrap(metadata: RecordMetadata, body: bytes, decrypt: Decrypt) -> bytes:
    """Return what a record's body holds: a CKKS request, a report, or a cell of the archive."""
    return decrypt(body, metadata.stored_bytes)


def checked_note(signed: bytes, signer: Identity) -> WrappedKeys:
    """Return a period's wrapped keys, if this device signed them in its own name."""
    note = signing.verify(WrappedKeys, signed, signer.public_key)
    check_author(note.device, signer)
    return note


def checked_header(signed: bytes, signer: Identity, body: bytes | None = None) -> RecordHeader:
    """Return a header if this device signed it in its own name, and for this body if given."""
    header = signing.verify(RecordHeader, signed, signer.public_key)
    check_author(header.metadata.device, signer)
    if body is not None:
        check_body(header, body)
    return header


def check_body(header: RecordHeader, body: bytes) -> None:
    if sha256(body) != header.body_digest:
        raise IntegrityError("the record's body is not the one that was signed")


def check_author(claimed: str, signer: Identity) -> None:
    if (claimed, Role.DEVICE) != (signer.name, signer.role):
        raise IntegrityError(f"{signer.role} {signer.name!r} signed as the device {claimed!r}")
