"""A job's key, which its devices and its owner have and the cloud has not.

The owner draws it, and wraps it to the certificate key of each device that the job names, and to
its own. The signed job holds the digests of the key and of the sealed Start. So the cloud can pass
off no key of its own, and not even a device, which has the key, can choose where the job starts.
"""

import secrets
from collections.abc import Collection

from msgspec.structs import replace

from hushfleet.access.abe import envelope
from hushfleet.access.pki import wrapping
from hushfleet.job import Job, Start
from hushfleet.secagg.masking import derive
from hushfleet.support.errors import IntegrityError
from hushfleet.support.hashing import digest

_PURPOSE = b"hushfleet job key v1"


def draw() -> bytes:
    return secrets.token_bytes(32)


def seal(
    job: Job, start: Start, key: bytes, recipients: Collection[bytes]
) -> tuple[Job, bytes, dict[bytes, bytes]]:
    """Give a job its key. Return the job to sign, its sealed start, and the wrapped keys."""
    sealed = envelope.encrypt(derive(key, b"start"), start.to_bytes(), b"")
    wrapped = {
        wrapping.recipient_id(public_key): wrapping.wrap(key, public_key, purpose=_PURPOSE)
        for public_key in recipients
    }
    keyed = replace(job, key_digest=digest(_PURPOSE, key), start_digest=digest(sealed))
    return keyed, sealed, wrapped


def unwrap(job: Job, wrapped: bytes, private_key: bytes) -> bytes:
    key = wrapping.unwrap(wrapped, private_key, purpose=_PURPOSE)
    if digest(_PURPOSE, key) != job.key_digest:
        raise IntegrityError(f"the key is not the one that the owner gave job {job.version}")
    return key


def is_start(job: Job, entry: bytes) -> bool:
    return digest(entry) == job.start_digest


def open_start(job: Job, key: bytes, sealed: bytes) -> Start:
    if not is_start(job, sealed):
        raise IntegrityError(f"the start is not the one that the owner gave job {job.version}")
    return Start.from_bytes(envelope.decrypt(derive(key, b"start"), sealed, b""))
