"""Certificates for mutual TLS: identities, revocation lists and self-signed certificates.

An identity is one PEM file: a private key, its certificate and the authority's. The certificate's
common name identifies the caller, and its organisational units are the roles.
"""

import datetime
import ipaddress
import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from plateful.errors import BadKey, BadRequest
from plateful.system.files import (
    write_file_atomically,
)

log = logging.getLogger(__name__)

DEFAULT_VALIDITY_DAYS = 3650
EXPIRY_WARNING_DAYS = 90
"""This and the validity periods are policy choices."""
UTC = datetime.timezone.utc
AUTHORITY_VALIDITY_DAYS = 30 * 365
MIN_CLOCK = datetime.datetime(2027, 1, 1, tzinfo=UTC)
"""Precedes the first release, so an earlier system time is wrong."""
MAX_CLOCK = MIN_CLOCK + datetime.timedelta(AUTHORITY_VALIDITY_DAYS)
_SELF_SIGNED_VALIDITY_DAYS = 365
_SELF_SIGNED_RENEWAL_DAYS = 30
PEM = pem.Encoding.PEM


@contextmanager
def translate_parse_errors(source: object, expected: str) -> Iterator[None]:
    """Raise `BadKey` if the block cannot read `source`, or parse it as what is `expected`."""
    try:
        yield
    except OSError as error:
        raise BadKey(f"cannot read {source}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.ExtensionNotFound):
        raise BadKey(f"{source} is not {expected}") from None


def get_current_time() -> datetime.datetime:
    """Return the current time in UTC."""
    return datetime.datetime.now(UTC)


@dataclass(frozen=True)
class Principal:
    """The subject of a certificate."""

    name: str
    roles: frozenset[str]
    serial: int = 0
    expiry: datetime.datetime = MAX_CLOCK

    @classmethod
    def from_certificate(cls, certificate: bytes) -> "Principal":
        """Return the subject of the PEM `certificate`, which the caller must have verified."""
        parsed = x509.load_pem_x509_certificate(certificate)
        name, units = (
            [str(part.value) for part in parsed.subject.get_attributes_for_oid(oid)]
            for oid in (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME)
        )
        expiry = parsed.not_valid_after_utc
        return cls("".join(name), frozenset(units), parsed.serial_number, expiry)

    def limit_expiry(self, authority: bytes) -> "Principal":
        """Return a copy that expires no later than the certificate of its `authority`."""
        return replace(self, expiry=min(self.expiry, Principal.from_certificate(authority).expiry))


def describe_expiry(principal: Principal) -> str:
    """Return a warning if the certificate expires within EXPIRY_WARNING_DAYS, or else ""."""
    remaining = principal.expiry - get_current_time()
    if remaining.days >= EXPIRY_WARNING_DAYS:
        return ""
    verb = "expired" if remaining.days < 0 else "expires"
    return (
        f"the certificate of {principal.name!r} {verb} on "
        f"{principal.expiry:%Y-%m-%d}; replace it with the file from "
        f"`plateful certs renew {shlex.quote(principal.name)}`"
    )


@dataclass(frozen=True)
class Identity:
    """A private key, its certificate and the authority's certificate, each as PEM."""

    key: bytes
    certificate: bytes
    authority: bytes

    @classmethod
    def read(cls, path: Path, *, device: bool = False) -> "Identity":
        """Return the identity in `path`, and log a warning if it expires soon or has expired."""
        with translate_parse_errors(path, "an identity (NAME.pem) from `plateful certs issue`"):
            content = path.read_bytes()
            certificate, authority = x509.load_pem_x509_certificates(content)
            key = serialize_private_key(pem.load_pem_private_key(content, None))
            key_usages = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        if device != (ExtendedKeyUsageOID.SERVER_AUTH in key_usages):
            expected = (
                "a device identity: issue one with --host"
                if device
                else "a client identity: it has no role"
            )
            raise BadKey(f"{path} is not {expected}")
        identity = cls(key, certificate.public_bytes(PEM), authority.public_bytes(PEM))
        if warning := describe_expiry(identity.principal):
            log.warning("%s: %s", path, warning)
        return identity

    @property
    def principal(self) -> Principal:
        """The certificate's principal, with the earlier of its own and the authority's expiry."""
        return Principal.from_certificate(self.certificate).limit_expiry(self.authority)


def get_key_id(authority: bytes) -> str:
    """Return the hex digest of an authority's public key, which its renewal does not change."""
    key = x509.load_pem_x509_certificate(authority).public_key()
    return x509.SubjectKeyIdentifier.from_public_key(key).digest.hex()


def parse_revoked_serials(crl: bytes, authority: bytes) -> frozenset[int]:
    """Return the serial numbers in `crl`; raise `BadKey` unless `authority` signed it."""
    with translate_parse_errors(
        "the file", "a revocation list (revoked.crl) of this device's authority"
    ):
        parsed = x509.load_pem_x509_crl(crl)
        key = x509.load_pem_x509_certificate(authority).public_key()
        if not (isinstance(key, ec.EllipticCurvePublicKey) and parsed.is_signature_valid(key)):
            raise ValueError
        return frozenset(entry.serial_number for entry in parsed)


def ensure_self_signed_certificate(path: Path, hosts: Sequence[str]) -> str:
    """Return the fingerprint of a certificate for `hosts`, stored with a key in `path`.

    A certificate that still covers `hosts` is reused, so that a phone which has accepted it
    does not warn again.
    """
    now, day = datetime.datetime.now(UTC), datetime.timedelta(1)
    required_hosts, certificate = x509.SubjectAlternativeName(map(parse_host, hosts)), None
    with suppress(OSError, ValueError, x509.ExtensionNotFound):
        existing = x509.load_pem_x509_certificate(path.read_bytes())
        existing_hosts = existing.extensions.get_extension_for_class(
            x509.SubjectAlternativeName
        ).value
        has_hosts = set(required_hosts) <= set(existing_hosts)
        if has_hosts and now + _SELF_SIGNED_RENEWAL_DAYS * day < existing.not_valid_after_utc:
            certificate = existing
    if certificate is None:
        key, name = ec.generate_private_key(ec.SECP256R1()), build_subject("Plateful console")
        serial, expiry = x509.random_serial_number(), now + _SELF_SIGNED_VALIDITY_DAYS * day
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), serial, now - day, expiry)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(required_hosts, critical=False)
            .sign(key, hashes.SHA256())
        )
        with write_file_atomically(path, 0o600) as file:
            file.write(serialize_private_key(key) + certificate.public_bytes(PEM))
    return certificate.fingerprint(hashes.SHA256()).hex(":").upper()


def build_subject(name: str, roles: Sequence[str] = ()) -> x509.Name:
    """Return a subject with the common name `name`, and an organisational unit for each role."""
    units = [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role) for role in set(roles)]
    return x509.Name([*units, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def parse_host(host: str) -> x509.GeneralName:
    """Return `host` as an IP address or a DNS name, or raise `BadRequest`."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not re.fullmatch(r"[\w*][\w.-]*", host, re.ASCII):
            raise BadRequest(f"{host!r} is neither a hostname nor an IP address") from None
        return x509.DNSName(host)


def serialize_private_key(key: PrivateKeyTypes) -> bytes:
    """Return `key` as unencrypted PKCS #8 PEM."""
    return key.private_bytes(PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
