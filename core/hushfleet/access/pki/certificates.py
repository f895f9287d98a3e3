"""The fleet's X.509 certificates. Each names one party and its role."""

import enum
import functools
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hushfleet.access.pki import signing
from hushfleet.support.errors import IntegrityError

AUTHORITY_LIFETIME = timedelta(days=7305)
# Only the owner can renew, and a member whose certificate has ended needs a visit. So certificates
# last as long as their authority, and it is revocation that shuts a member out.
LIFETIME = AUTHORITY_LIFETIME
WARNING_TIME = timedelta(days=120)
# Clients check the cloud's certificate against this name, so its address is free to change.
CLOUD_NAME = "hushfleet-cloud"
_CLOCK_SLACK = timedelta(days=1)


class Role(enum.StrEnum):
    OWNER = "owner"
    CLOUD = "cloud"
    DEVICE = "device"
    READER = "reader"


@dataclass(frozen=True)
class Identity:
    """What a verified certificate says."""

    name: str
    role: Role
    public_key: bytes
    issued: datetime
    expires: datetime
    certificate: bytes

    def expiry_warning(self, now: float) -> str | None:
        """Return a sentence for the user if the certificate has expired, or soon will."""
        left = self.expires - datetime.fromtimestamp(now, UTC)
        if left > WARNING_TIME:
            return None
        tense = "expires" if left > timedelta(0) else "expired"
        return f"the certificate of {self.name} {tense} on {self.expires:%Y-%m-%d}"


def create_authority(key: bytes, now: float) -> bytes:
    """Return the self-signed certificate that all of a fleet's others are issued under."""
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Hushfleet fleet authority")])
    draft = _draft(name, name, signing.load_key(key).public_key(), now, AUTHORITY_LIFETIME)
    return _signed(draft.add_extension(x509.BasicConstraints(True, 0), critical=True), key)


def expiry(certificate: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def cloud_name(serial: int) -> str:
    """Return the name that only the cloud's keys of this serial number, and later ones, can show.

    gRPC's clients take no list of revoked certificates, but they do check a name. So a member that
    has heard of new keys asks for the new name, and the old certificate fails the handshake.
    """
    return f"{CLOUD_NAME}-{serial + 1}" if serial else CLOUD_NAME


def issue(
    authority: bytes,
    authority_key: bytes,
    name: str,
    role: Role,
    public_key: bytes,
    now: float,
    *,
    cloud_serial: int = 0,
) -> bytes:
    """Return a member's certificate. Only the cloud's can serve: all others can only call."""
    subject = x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )
    issuer = x509.load_pem_x509_certificate(authority)
    lifetime = min(LIFETIME, issuer.not_valid_after_utc - datetime.fromtimestamp(now, UTC))
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), public_key)
    draft = _draft(subject, issuer.subject, key, now, lifetime)
    draft = draft.add_extension(x509.BasicConstraints(False, None), critical=True)
    usage = ExtendedKeyUsageOID.CLIENT_AUTH
    if role is Role.CLOUD:
        usage = ExtendedKeyUsageOID.SERVER_AUTH
        # It has the earlier names too, for members that have yet to hear of its keys.
        names = [x509.DNSName(cloud_name(serial)) for serial in range(cloud_serial + 1)]
        draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
    return _signed(draft.add_extension(x509.ExtendedKeyUsage([usage]), True), authority_key)


@functools.lru_cache(maxsize=4096)
def identify(certificate: bytes, authority: bytes) -> Identity:
    """Return who holds a certificate, if this authority issued it. TLS checks the expiry."""
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        parsed.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
        role, name = (str(attribute.value) for attribute in parsed.subject)
    except (ValueError, TypeError, InvalidSignature):
        raise IntegrityError("a certificate was not issued by this fleet's owner") from None
    key = parsed.public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return Identity(
        name=name,
        role=Role(role),
        public_key=signing.export(key),
        issued=parsed.not_valid_before_utc + _CLOCK_SLACK,
        expires=parsed.not_valid_after_utc,
        certificate=certificate,
    )


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    now: float,
    lifetime: timedelta,
) -> x509.CertificateBuilder:
    issued = datetime.fromtimestamp(now, UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=issued - _CLOCK_SLACK,
        not_valid_after=issued + lifetime,
    )


def _signed(draft: x509.CertificateBuilder, key: bytes) -> bytes:
    certificate = draft.sign(signing.load_key(key), hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)
