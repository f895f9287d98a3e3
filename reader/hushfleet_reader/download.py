"""Everything that a reader asks of the cloud, done before anything is decrypted.

Whoever chooses a CKKS reply and learns anything of its decryption can work toward the key. With the
connection already closed, no error, retry or delay can tell the cloud anything.
"""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from google.protobuf import proto

from hushfleet import records
from hushfleet.access.abe import envelope, kem
from hushfleet.access.bundles import ReaderBundle
from hushfleet.access.pki import certificates
from hushfleet.access.pki.certificates import Identity
from hushfleet.ckks.client.secret_key import SecretKey
from hushfleet.release import Release
from hushfleet.support.errors import AccessDenied, Error, InputError, IntegrityError
from hushfleet_protos import reading_pb2 as pb

_IN_MEMORY_BYTES = 32 * 2**20  # past this, the ciphertext waits on disk


@dataclass(frozen=True)
class Unread:
    """Something that the reader should know it has not seen."""

    device: str
    cause: Error

    def __str__(self) -> str:
        return f"{self.device}: {type(self.cause).__name__}: {self.cause}"


@dataclass(frozen=True)
class Opened:
    """One period of one device."""

    signer: Identity
    key_id: bytes
    secret: bytes = field(repr=False)  # the CKKS secret key, or the archive's key

    def key_for(self, made: Release) -> SecretKey:
        return _secret_key(self.secret, made.plan.contract)

    def header(self, result: pb.Result, kind: records.RecordKind) -> records.RecordHeader:
        body = result.contents if kind is records.RecordKind.SIGNAL else None
        header = records.checked_header(result.header, self.signer, body or None)
        if (header.metadata.key_id, header.metadata.kind) != (self.key_id, kind):
            raise IntegrityError(f"record {header.metadata.sequence} is filed in the wrong place")
        return header


_secret_key = functools.lru_cache(maxsize=4)(SecretKey.from_bytes)


class Download:
    """The cloud's whole answer to one query. What cannot be opened is noted in `unread`."""

    def __init__(
        self,
        bundle: ReaderBundle,
        query: pb.ReadQuery,
        items: Iterable[pb.ReadItem],
        fetch: Callable[[int], Release],
    ) -> None:
        self.query, self._bundle, self.unread = query, bundle, list[Unread]()
        self._periods = dict[bytes, Opened]()
        self.began = 0.0  # the cursor for a later query
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        versions = set()
        try:
            for item in items:
                self.began = item.began or self.began
                versions.add(item.result.release or item.sum.release)
                proto.serialize_length_prefixed(item, self._file)  # type: ignore[arg-type]
            self._file.flush()
        except OSError as error:
            with contextlib.suppress(OSError):  # closing tries to write the rest again
                self._file.close()
            raise InputError(
                f"cannot keep the download in {tempfile.gettempdir()}: {error.strerror}",
                "Free some space, set TMPDIR to another folder, or read a shorter time.",
            ) from None
        self._releases = {version: fetch(version) for version in versions - {0}}

    def release(self, version: int) -> Release:
        if version not in self._releases:
            raise IntegrityError("a reply names no release")
        return self._releases[version]

    def opened(self) -> Iterator[tuple[Opened, pb.ReadItem]]:
        """The items whose period this reader's keys open. They can be gone through once."""
        keys, periods = self._bundle.keys, self._periods
        with self._file as file:
            file.seek(0)
            while (item := proto.parse_length_prefixed(pb.ReadItem, file)) is not None:  # type: ignore[arg-type]
                if period := periods.get(item.result.key_id or item.sum.key_id):
                    yield period, item
                elif item.HasField("key"):
                    periods |= self._open(item.key, keys)

    @property
    def denied(self) -> bool:
        """Whether there was something to read, and the reader's keys opened none of it."""
        causes = {type(item.cause) for item in self.unread}
        return causes == {AccessDenied} and not self._periods

    def note(self, device: str, cause: Error) -> None:
        self.unread.append(Unread(device, cause))

    def _open(self, key: pb.StoredKey, keys: tuple[kem.Key, ...]) -> dict[bytes, Opened]:
        name = "an unknown device"
        try:
            signer = certificates.identify(key.certificate, self._bundle.credentials.authority)
            name, note = signer.name, records.checked_note(key.note, signer)
            secret = envelope.unseal_any(note.archive if self.query.signal else note.answers, keys)
        except Error as error:
            self.note(name, error)
            return {}
        return {key.id: Opened(signer, note.key_id, secret)}
