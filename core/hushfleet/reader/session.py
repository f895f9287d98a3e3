"""A reader's connection: its newest keys, and the devices' secrets that those open."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hushfleet import records, release
from hushfleet.access import certificates, envelope
from hushfleet.access.bundles import ReaderBundle
from hushfleet.access.certificates import Identity
from hushfleet.ckks.secret import SecretKey
from hushfleet.errors import Error, IntegrityError
from hushfleet.link import CALL_TIMEOUT_S, Link
from hushfleet_protos import reading_pb2 as pb
from hushfleet_protos.members_pb2 import TermsQuery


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

    @functools.cached_property
    def key(self) -> SecretKey:
        return SecretKey.from_bytes(self.secret)

    def header(self, result: pb.Result, kind: records.Kind) -> records.Header:
        body = result.contents if kind is records.Kind.SIGNAL else None
        header = records.checked_header(result.header, self.signer, body)
        if (header.label.key_id, header.label.kind) != (self.key_id, kind):
            raise IntegrityError(f"record {header.label.sequence} is filed in the wrong place")
        return header


class Session:
    """Whatever fails is noted in `unread` and passed over. Stopping would tell the cloud which."""

    def __init__(self, cloud: Link, bundle: ReaderBundle) -> None:
        newest = cloud.members.GetTerms(TermsQuery(), timeout=CALL_TIMEOUT_S).terms
        self.cloud, self.bundle = cloud, bundle.updated(newest)
        self.unread: list[Unread] = []
        credentials = self.bundle.credentials
        self.release = functools.cache(
            lambda version: release.fetch(cloud, credentials, version)[0]
        )

    def opened(
        self, items: Iterable[pb.ReadItem], *, signal: bool = False
    ) -> Iterator[tuple[Opened, pb.ReadItem]]:
        """The items whose period this reader's keys open."""
        keys, periods = self.bundle.keys, dict[bytes, Opened]()
        for item in items:
            if not item.HasField("key"):
                if period := periods.get(item.result.key_id or item.sum.key_id):
                    yield period, item
                continue
            name = "an unknown device"
            try:
                signer = certificates.identify(
                    item.key.certificate, self.bundle.credentials.authority
                )
                name = signer.name
                note = records.checked_note(item.key.note, signer)
                secret = envelope.unseal_any(note.archive if signal else note.answers, keys)
            except Error as error:
                self.note(name, error)
                continue
            # Periods follow one another, so few are ever in use at once.
            periods = {k: p for k, p in periods.items() if p.signer.name == name}
            periods[item.key.id] = Opened(signer, note.key_id, secret)

    def note(self, device: str, cause: Error) -> None:
        self.unread.append(Unread(device, cause))


class Sequences:
    """Which of each stream's numbered records have been seen."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, bytes], set[int]] = defaultdict(set)

    def add(self, label: records.Label) -> None:
        seen = self._seen[label.device, label.stream]
        if label.sequence in seen:
            raise IntegrityError(f"record {label.sequence} came twice, and is counted once")
        seen.add(label.sequence)

    def gaps(self, *, from_the_start: bool) -> Iterator[Unread]:
        for (device, _), seen in self._seen.items():
            ordered = sorted(seen)
            for before, after in zip([-1, *ordered], ordered, strict=False):
                if after > before + 1 and (from_the_start or before >= 0):
                    fault = f"there is a gap: records {before + 1} to {after - 1} are missing"
                    hint = "They are still on the device, or were dropped, deleted or withheld."
                    yield Unread(device, Error(fault, hint))
