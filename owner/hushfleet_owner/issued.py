"""Each reader's keys, kept so that a new generation costs one new key and not all of them again."""

import contextlib
from pathlib import Path

from hushfleet import records
from hushfleet.access.abe import envelope, kem
from hushfleet.support import files
from hushfleet.support.errors import Error
from hushfleet.support.formats import Document
from hushfleet_owner.ledger import Member

FOLDER = "issued"  # it holds nothing that cannot be made again


class _Issued(Document, frozen=True):
    KIND = "set of issued keys"

    keys: tuple[kem.Key, ...]


def keys_for(
    member: Member, generations: list[kem.Authority], owner: Path, secret: bytes
) -> list[kem.Key]:
    """Return a member's ABE key in each generation, issuing only those that are not yet kept."""
    path = owner / FOLDER / records.sha256(member.public_key).hex()
    kept = {}
    with contextlib.suppress(OSError, Error):
        stored = envelope.decrypt(secret, path.read_bytes(), member.public_key)
        kept = {key.public: key for key in _Issued.from_bytes(stored).keys}
    keys = [kept.get(authority.public) or _issue(authority, member) for authority in generations]
    if keys != list(kept.values()):
        stored = _Issued(tuple(keys)).to_bytes()
        files.write(path, envelope.encrypt(secret, stored, member.public_key), replace=True)
    return keys


def _issue(authority: kem.Authority, member: Member) -> kem.Key:
    if member.audits:
        return authority.issue_auditor(*member.audits)
    return authority.issue(member.attributes)
