"""The one file that the owner hands to each party."""

from pathlib import Path
from typing import ClassVar, Self

from msgspec.structs import replace

from hushfleet.access import abe, certificates
from hushfleet.access.credentials import Address, Credentials
from hushfleet.access.signing import Signed
from hushfleet.access.terms import Charter, Grant, Terms
from hushfleet.errors import IntegrityError
from hushfleet.formats import Document

__all__ = ["Address", "CloudBundle", "Credentials", "DeviceBundle", "ReaderBundle"]


class Bundle(Document, frozen=True):
    TERMS: ClassVar[type[Terms]]

    credentials: Credentials
    signed_terms: bytes

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """With any newer terms that were carried by hand to a file beside it."""
        bundle, carried = super().load(path), Path(path).with_suffix(".terms")
        return bundle.updated(Signed.load(carried).to_bytes()) if carried.exists() else bundle

    @property
    def terms(self) -> Terms:
        return self.credentials.from_owner(self.TERMS, self.signed_terms)

    def updated(self, signed: bytes) -> Self:
        """This bundle under the given terms if they are newer, and otherwise itself."""
        if not signed or signed == self.signed_terms:
            return self
        mine, terms = self.credentials, self.credentials.from_owner(self.TERMS, signed)
        holder = certificates.identify(terms.certificate, mine.authority)
        if holder.public_key != mine.identity.public_key:
            raise IntegrityError(f"the {self.TERMS.KIND} is for another member, {holder.name!r}")
        if terms.version <= self.terms.version:
            return self
        renewed = replace(mine, certificate=terms.certificate, cloud=terms.cloud)
        return replace(self, credentials=renewed, signed_terms=signed)


class DeviceBundle(Bundle, frozen=True):
    KIND = "device bundle"
    TERMS = Charter

    @property
    def charter(self) -> Charter:
        return self.credentials.from_owner(Charter, self.signed_terms)


class _KeyHolder(Bundle, frozen=True):
    TERMS = Grant

    inbox_key: bytes

    @property
    def keys(self) -> tuple[abe.Key, ...]:
        return self.credentials.from_owner(Grant, self.signed_terms).keys(self.inbox_key)


class ReaderBundle(_KeyHolder, frozen=True):
    KIND = "reader bundle"


class CloudBundle(_KeyHolder, frozen=True):
    KIND = "cloud bundle"
