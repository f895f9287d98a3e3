"""Fetching the cloud's answers, and decrypting them on the reader's own machine."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from hushfleet import records, release
from hushfleet.access import certificates, envelope
from hushfleet.access.bundles import ReaderBundle
from hushfleet.access.certificates import Identity
from hushfleet.ckks.secret import SecretKey
from hushfleet.errors import AccessDenied, Error, IntegrityError
from hushfleet.link import Link
from hushfleet.release import Release
from hushfleet_protos.reading_pb2 import ReadQuery, Result, StoredKey


@dataclass(frozen=True)
class Answer:
    device: str
    window: int
    time: datetime
    release: int
    label: str
    confidence: float
    scores: list[float]


@dataclass(frozen=True)
class Unread:
    """Something that the reader should know it has not seen."""

    device: str
    cause: Error


def read(bundle: ReaderBundle, devices: Sequence[str] = ()) -> Iterator[Answer | Unread]:
    """Yield each device's answers in order.

    A reply that fails to decrypt is reported and passed over. Stopping there would show the cloud
    which of its replies failed.
    """
    credentials = bundle.credentials
    keys: dict[bytes, tuple[Identity, SecretKey]] = {}
    with Link(credentials) as cloud:
        fetch = functools.cache(lambda version: release.fetch(cloud, credentials, version)[0])
        for item in cloud.reading.Read(ReadQuery(devices=devices)):
            if item.HasField("key"):
                signer = certificates.identify(item.key.certificate, credentials.authority)
                try:
                    keys[item.key.id] = signer, _secret_key(item.key, signer, bundle)
                except (AccessDenied, IntegrityError) as error:
                    yield Unread(signer.name, error)
            elif item.result.key_id in keys:
                signer, key = keys[item.result.key_id]
                try:
                    label = records.checked_header(item.result.header, signer).label
                    yield from _answers(item.result, label, key, fetch(label.release))
                except Error as error:
                    yield Unread(signer.name, error)


def _secret_key(stored: StoredKey, signer: Identity, bundle: ReaderBundle) -> SecretKey:
    note = records.checked_note(stored.note, signer)
    return SecretKey.from_bytes(envelope.unseal(note.sealed_secret, bundle.key))


def _answers(result: Result, label: records.Label, key: SecretKey, made: Release) -> list[Answer]:
    if label.key_id != key.id:
        raise IntegrityError(f"record {label.sequence} was filed under another key")
    if not result.reply:
        raise Error(f"record {label.sequence} has no answer: {result.failure or 'it is waiting'}")
    scores = key.decrypt(result.reply)[0].T[: label.windows]
    times = np.linspace(label.start, label.end, len(scores)).round(3).tolist()
    return [
        Answer(
            label.device,
            label.first_window + index,
            datetime.fromtimestamp(times[index], UTC),
            label.release,
            *verdict,
            scores[index].tolist(),
        )
        for index, verdict in enumerate(made.verdicts(scores))
    ]
