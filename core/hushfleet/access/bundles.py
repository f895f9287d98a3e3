"""The one file that the owner hands to each party."""

import ipaddress
import re
from typing import TypeVar

import msgspec

from hushfleet.access import abe, attributes, policy, signing
from hushfleet.errors import InputError, IntegrityError
from hushfleet.formats import Document

D = TypeVar("D", bound=Document)


class Address(msgspec.Struct, frozen=True):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.-]{1,253})):(\d{1,5})", text.lower())
        if not match or not 0 < int(match[3]) < 65536:
            raise InputError(f"{text!r} is not HOST:PORT", "An example is cloud.example.org:7450.")
        return cls(match[1] or match[2], int(match[3]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Credentials(Document, frozen=True):
    """How a party reaches the cloud, proves who it is, and knows the owner's word."""

    KIND = "set of credentials"

    name: str
    cloud: Address
    authority: bytes
    certificate: bytes
    key: bytes
    owner: bytes

    def from_owner(self, kind: type[D], signed: bytes) -> D:
        return signing.verify(kind, signed, self.owner)


class Charter(Document, frozen=True):
    """The owner's signed word on who may read one device's data."""

    KIND = "charter"

    device: str
    version: int
    public: abe.PublicKey
    read: str
    signal: str
    revoked: tuple[bytes, ...] = ()  # the public keys of members who were revoked

    def __post_init__(self) -> None:
        for text in (self.read, self.signal):
            if policy.parse(text).admits([attributes.COMPUTE]):
                raise InputError(
                    f"the policy {text!r} admits {attributes.COMPUTE}, so the cloud could read",
                    "Name the readers' attributes only.",
                )


class DeviceBundle(Document, frozen=True):
    KIND = "device bundle"

    credentials: Credentials
    signed_charter: bytes

    @property
    def charter(self) -> Charter:
        charter = self.credentials.from_owner(Charter, self.signed_charter)
        if charter.device != self.credentials.name:
            raise IntegrityError(f"the charter is for {charter.device!r}, not this device")
        return charter


class ReaderBundle(Document, frozen=True):
    KIND = "reader bundle"

    credentials: Credentials
    key: abe.AttributeKey


class CloudBundle(Document, frozen=True):
    KIND = "cloud bundle"

    credentials: Credentials
    key: abe.AttributeKey
