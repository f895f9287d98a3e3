"""How a party reaches the cloud, and proves who it is."""

import ipaddress
import re
from typing import TypeVar

from hushfleet.access.pki import certificates, signing
from hushfleet.support.errors import InputError
from hushfleet.support.formats import Document, Versioned

D = TypeVar("D", bound=Document)


class Address(Versioned, frozen=True):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9.-]{1,253})):(\d{1,5})", text.lower())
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
    """A member's private key and certificate, the cloud's address, and whom it trusts."""

    KIND = "set of credentials"

    name: str
    cloud: Address
    authority: bytes
    certificate: bytes
    key: bytes
    owner: bytes  # the public key that checks the owner's signature
    cloud_serial: int = 0  # how often the cloud's keys have been replaced

    @property
    def identity(self) -> certificates.Identity:
        return certificates.identify(self.certificate, self.authority)

    def from_owner(self, kind: type[D], signed: bytes) -> D:
        """Return the document in these bytes, if the owner signed it."""
        return signing.verify(kind, signed, self.owner)
