"""The owner's root keys, and the passphrase that can lock them."""

import getpass
import os
import secrets
import sys
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from hushfleet.access.abe import envelope
from hushfleet.access.pki import certificates, signing
from hushfleet.access.pki.certificates import Role
from hushfleet.access.pki.credentials import Address, Credentials
from hushfleet.support import files
from hushfleet.support.clock import SYSTEM_CLOCK
from hushfleet.support.errors import AccessDenied, InputError, IntegrityError
from hushfleet.support.formats import Document

PASSPHRASE_VARIABLE = "HUSHFLEET_PASSPHRASE"


class Keys(Document, frozen=True):
    """These never change. All that does is in the ledger."""

    KIND = "set of owner keys"

    authority: bytes
    authority_key: bytes
    signing_key: bytes
    admin_key: bytes
    ledger_key: bytes

    @classmethod
    def create(cls) -> Self:
        key = signing.new_key()
        authority = certificates.create_authority(key, SYSTEM_CLOCK.now())
        return cls(authority, key, signing.new_key(), signing.new_key(), secrets.token_bytes(32))

    def certify(self, name: str, role: Role, public_key: bytes) -> bytes:
        return certificates.issue(
            self.authority, self.authority_key, name, role, public_key, SYSTEM_CLOCK.now()
        )

    def credentials(self, name: str, role: Role, key: bytes, cloud: Address) -> Credentials:
        certificate = self.certify(name, role, signing.public_half(key))
        owner = signing.public_half(self.signing_key)
        return Credentials(name, cloud, self.authority, certificate, key, owner)


class _KeyFile(Document, frozen=True):
    KIND = "owner key file"

    salt: bytes  # empty if there is no passphrase
    keys: bytes


def save(keys: Keys, path: Path, passphrase: str | None, *, replace: bool = False) -> None:
    salt, data = b"", keys.to_bytes()
    if passphrase:
        salt = secrets.token_bytes(16)
        data = envelope.encrypt(_stretched(passphrase, salt), data, b"")
    files.write(path, _KeyFile(salt, data).to_bytes(), replace=replace)


def load(path: Path) -> Keys:
    """If the keys are locked, the passphrase comes from the environment or the terminal."""
    file = _KeyFile.load(path)
    if not file.salt:
        return Keys.from_bytes(file.keys)
    passphrase = os.environ.get(PASSPHRASE_VARIABLE)
    if passphrase is None and not sys.stdin.isatty():
        raise InputError("the owner's keys have a passphrase", f"Set {PASSPHRASE_VARIABLE}.")
    key = _stretched(passphrase or getpass.getpass("Passphrase: "), file.salt)
    try:
        return Keys.from_bytes(envelope.decrypt(key, file.keys, b""))
    except IntegrityError:
        raise AccessDenied("that passphrase does not open the owner's keys") from None


def _stretched(passphrase: str, salt: bytes) -> bytes:
    """RFC 9106's second recommended setting."""
    argon = Argon2id(salt=salt, length=32, iterations=3, lanes=4, memory_cost=64 * 1024)
    return argon.derive(passphrase.encode())
