"""Each reader's keys, kept so that a new generation costs one new key and not all of them again."""

import contextlib
from pathlib import Path

from hushfleet import files, records
from hushfleet.access import abe, envelope
from hushfleet.errors import Error
from hushfleet.formats import Document
from hushfleet.owner.ledger import Member

FOLDER = "issued"  # it holds nothing that cannot be made again


class _Issued(Document, frozen=True):
    KIND = "set of issued keys"

    keys: tuple[abe.Key, ...]


def keys_for(
    member: Member, generations: list[abe.Authority], owner: Path, secret: bytes
) -> list[abe.Key]:
    path, kept = owner / FOLDER / records.digest(member.public_key).hex(), {}
    with contextlib.suppress(OSError, Error):
        stored = envelope.decrypt(secret, path.read_bytes(), member.public_key)
        kept = {key.public: key for key in _Issued.from_bytes(stored).keys}
    keys = [kept.get(authority.public) or _issue(authority, member) for authority in generations]
    if keys != list(kept.values()):
        stored = _Issued(tuple(keys)).to_bytes()
        files.write(path, envelope.encrypt(secret, stored, member.public_key), replace=True)
    return keys


def _issue(authority: abe.Authority, member: Member) -> abe.Key:
    if member.audits:
        return authority.issue_auditor(*member.audits)
    return authority.issue(member.attributes)
