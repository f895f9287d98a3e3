"""The owner's root keys, and the passphrase that can lock them."""

import os
import secrets
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from hushfleet.access.abe import envelope
from hushfleet.access.pki import certificates, signing
from hushfleet.support import files
from hushfleet.support.errors import AccessDenied, InputError, IntegrityError
from hushfleet.support.formats import Document

FILE = "keys"
PASSPHRASE_VARIABLE = "HUSHFLEET_PASSPHRASE"


class PassphraseNeeded(InputError):
    """The keys are locked, and no passphrase was given."""


class Keys(Document, frozen=True):
    """The owner's root keys. They never change: all that does is in the ledger."""

    KIND = "set of owner keys"

    authority: bytes  # the certificate that all others are issued under
    authority_key: bytes
    signing_key: bytes  # for releases, jobs, member configs and the ledger
    admin_key: bytes  # for the owner's own calls to the cloud
    ledger_key: bytes  # encrypts the ledger

    @classmethod
    def create(cls, now: float) -> Self:
        authority_key = signing.new_key()
        return cls(
            authority=certificates.create_authority(authority_key, now),
            authority_key=authority_key,
            signing_key=signing.new_key(),
            admin_key=signing.new_key(),
            ledger_key=secrets.token_bytes(32),
        )

    @property
    def verifying_key(self) -> bytes:
        return signing.public_half(self.signing_key)


class _KeyFile(Document, frozen=True):
    KIND = "owner key file"

    salt: bytes  # empty if there is no passphrase
    keys: bytes


def save(keys: Keys, path: Path, passphrase: str | None, *, replace: bool = False) -> None:
    """Write the keys, encrypted if there is a passphrase."""
    file = _KeyFile(salt=b"", keys=keys.to_bytes())
    if passphrase:
        salt = secrets.token_bytes(16)
        file = _KeyFile(salt, envelope.encrypt(_stretched(passphrase, salt), file.keys, b""))
    files.write(path, file.to_bytes(), replace=replace)


def load(path: Path, passphrase: str | None) -> Keys:
    return unlock(_KeyFile.load(path).to_bytes(), passphrase, str(path))


def unlock(stored: bytes, passphrase: str | None, source: str) -> Keys:
    """Open a key file's bytes. If no passphrase is given, the environment's is tried."""
    file = _KeyFile.from_bytes(stored, source)
    if not file.salt:
        return Keys.from_bytes(file.keys)
    passphrase = passphrase or os.environ.get(PASSPHRASE_VARIABLE)
    if not passphrase:
        raise PassphraseNeeded("the owner's keys have a passphrase", f"Set {PASSPHRASE_VARIABLE}.")
    try:
        key = _stretched(passphrase, file.salt)
        return Keys.from_bytes(envelope.decrypt(key, file.keys, b""))
    except IntegrityError:
        raise AccessDenied("that passphrase does not open the owner's keys") from None


def _stretched(passphrase: str, salt: bytes) -> bytes:
    """Derive a key by Argon2id, with RFC 9106's second recommended setting."""
    argon = Argon2id(salt=salt, length=32, iterations=3, lanes=4, memory_cost=64 * 1024)
    return argon.derive(passphrase.encode())
