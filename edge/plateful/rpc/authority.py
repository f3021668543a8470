"""The certificate authority, which issues, renews and revokes identities."""

import datetime
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from plateful.domain import names
from plateful.errors import BadRequest, FileExists, WrongState
from plateful.rpc import certificates
from plateful.rpc.certificates import (
    DEFAULT_VALIDITY_DAYS,
    MAX_CLOCK,
    MIN_CLOCK,
    PEM,
    UTC,
    Principal,
    build_subject,
    parse_host,
    parse_revoked_serials,
    serialize_private_key,
    translate_parse_errors,
)
from plateful.system.files import (
    create_directory,
    create_new_file,
    translate_write_errors,
    write_file_atomically,
)

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=UTC)
"""The start of validity: a Jetson without an RTC battery boots with its clock at the epoch."""
_MAX_NAME_BYTES = 64
"""ub-common-name of RFC 5280."""


class CertificateAuthority:
    """A directory with `authority.key`, `authority.crt`, `revoked.crl` and `issued/NAME.crt`.

    `issued/NAME.crt` holds every certificate of the name, newest first, after a line with the
    validity that was requested for the newest.
    """

    def __init__(self, directory: Path, *, create: bool = False) -> None:
        self.directory, self.crl_path = directory, directory / "revoked.crl"
        key_path, self._certificate_path = directory / "authority.key", directory / "authority.crt"
        if create and not directory.exists():
            self._check_clock()
            with translate_write_errors(directory):
                create_directory(directory, 0o700)
        with translate_parse_errors(directory, "an authority's directory"), self._lock():
            if create and not key_path.exists() and not self._certificate_path.exists():
                self._check_clock()
                self._key = ec.generate_private_key(ec.SECP256R1())
                suffix = x509.random_serial_number() % 16**8
                self._name = build_subject(f"Plateful authority {suffix:08x}")
                create_new_file(key_path, serialize_private_key(self._key))
                self._write_own_certificate()
            key = pem.load_pem_private_key(key_path.read_bytes(), None)
            self._certificate = self._certificate_path.read_bytes()
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError
            self._key, self._name = key, x509.load_pem_x509_certificate(self._certificate).subject

    def issue_certificate(
        self, name: str, roles: Sequence[str], hosts: Sequence[str], days: int, output_path: Path
    ) -> Principal:
        """Write a caller's identity if it has `roles`, and a device's if it has `hosts`.

        `name` must have no valid certificate: it is new, or all are revoked or expired.
        """
        with self._lock():
            self._check_clock()
            revoked = self.list_revoked()
            for certificate in self._read_certificates(name):
                principal = Principal.from_certificate(certificate).limit_expiry(self._certificate)
                if (
                    principal.serial not in revoked
                    and principal.expiry > certificates.get_current_time()
                ):
                    raise FileExists(
                        f"{name!r} has a certificate already; renew it with `plateful certs "
                        "renew`, revoke it first, or choose another name"
                    )
            return self._write_identity(
                build_subject(name, roles), [*map(parse_host, hosts)], days, output_path
            )

    def renew_certificate(self, name: str, days: int | None, output_path: Path) -> Principal:
        """Write an identity with a new key and the roles or hosts of `name`'s newest certificate.

        `days` defaults to that certificate's validity. It stays valid until it expires, so its
        holder is not locked out before the new file arrives.
        """
        with self._lock():
            self._check_clock()
            previous = x509.load_pem_x509_certificate(self._require_certificates(name)[0])
            if previous.serial_number in self.list_revoked():
                raise BadRequest(
                    f"the certificate of {name!r} is revoked, so it cannot be renewed; "
                    "`plateful certs issue` creates a new one"
                )
            hosts: list[x509.GeneralName] = []
            with suppress(x509.ExtensionNotFound):
                extension = previous.extensions.get_extension_for_class(x509.SubjectAlternativeName)
                hosts = list(extension.value)
            if days is None:
                header = re.match(rb"Days: (\d+)", self._get_record_path(name).read_bytes())
                days = int(header[1]) if header else DEFAULT_VALIDITY_DAYS
            return self._write_identity(previous.subject, hosts, days, output_path)

    def list_issued(self) -> list[Principal]:
        """Return the principal of each name's newest certificate."""
        return [
            Principal.from_certificate(_read_record(path)[0]).limit_expiry(self._certificate)
            for path in sorted(self.directory.glob("issued/*.crt"))
        ]

    def list_revoked(self) -> frozenset[int]:
        """Return the serial numbers of the revoked certificates."""
        if not self.crl_path.exists():
            return frozenset()
        return parse_revoked_serials(self.crl_path.read_bytes(), self._certificate)

    def revoke_certificates(self, name: str) -> None:
        """Revoke every certificate of `name`, including those that a renewal superseded."""
        with self._lock():
            serials = {
                Principal.from_certificate(item).serial for item in self._require_certificates(name)
            }
            now = certificates.get_current_time()
            expiry = now + datetime.timedelta(certificates.AUTHORITY_VALIDITY_DAYS)
            entries = [
                x509.RevokedCertificateBuilder(serial, now).build()
                for serial in sorted(self.list_revoked() | serials)
            ]
            builder = x509.CertificateRevocationListBuilder(self._name, now, expiry, [], entries)
            with write_file_atomically(self.crl_path) as file:
                file.write(builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Exclude other processes, whose concurrent update of a file would be lost."""
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _check_clock(self) -> None:
        """Raise `WrongState` if the system time would give a certificate a wrong expiry."""
        now = certificates.get_current_time()
        problem = f"the system clock reads {now:%Y-%m-%d}, which is"
        if not MIN_CLOCK <= now <= MAX_CLOCK:
            raise WrongState(
                f"{problem} outside {MIN_CLOCK:%Y} to {MAX_CLOCK:%Y}; set the clock first"
            )
        for path in self.directory.glob("issued/*.crt"):
            modified = datetime.datetime.fromtimestamp(path.stat().st_mtime, UTC)
            if modified - now > datetime.timedelta(days=1):
                raise WrongState(
                    f"{problem} before {path} was written ({modified:%Y-%m-%d}); set the clock "
                    "first, or `touch` that file if the clock is correct"
                )

    def _build_certificate(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
    ) -> x509.CertificateBuilder:
        issuer_key, subject_key, is_authority = (
            self._key.public_key(),
            key.public_key(),
            key is self._key,
        )
        expiry = certificates.get_current_time() + datetime.timedelta(days)
        serial = x509.random_serial_number()
        return (
            x509.CertificateBuilder(self._name, subject, subject_key, serial, _EPOCH, expiry)
            .add_extension(
                x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True
            )
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject_key), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key), critical=False
            )
        )

    def _write_own_certificate(self) -> None:
        """Sign the authority's key and name. Identities verify against every such certificate."""
        builder = self._build_certificate(
            self._name, self._key, certificates.AUTHORITY_VALIDITY_DAYS
        ).add_extension(
            x509.KeyUsage(False, False, False, False, False, True, True, False, False),
            critical=True,
        )
        self._certificate = builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)
        with write_file_atomically(self._certificate_path, 0o644) as file:
            file.write(self._certificate)

    def _write_identity(
        self, subject: x509.Name, hosts: Sequence[x509.GeneralName], days: int, output_path: Path
    ) -> Principal:
        key = ec.generate_private_key(ec.SECP256R1())
        key_usage = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        builder = self._build_certificate(subject, key, days)
        builder = builder.add_extension(x509.ExtendedKeyUsage([key_usage]), critical=False)
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        certificate = builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)
        principal = Principal.from_certificate(certificate)
        previous = self._read_certificates(principal.name)
        with translate_parse_errors(output_path, "an identity"):
            if output_path.exists() and not any(
                _is_identity_of(output_path, item) for item in previous
            ):
                raise FileExists(
                    f"{output_path} exists and is not an identity of {principal.name!r}; "
                    "choose another --out"
                )
        if principal.expiry > Principal.from_certificate(self._certificate).expiry:
            self._write_own_certificate()
        # The record is durable before the identity, so every identity can be revoked.
        with write_file_atomically(output_path, 0o600) as file:
            file.write(serialize_private_key(key) + certificate + self._certificate)
            with write_file_atomically(self._get_record_path(principal.name), 0o644) as record:
                record.writelines([b"Days: %d\n" % days, certificate, *previous])
        return principal

    def _read_certificates(self, name: str) -> list[bytes]:
        path = self._get_record_path(name)
        return _read_record(path) if path.exists() else []

    def _require_certificates(self, name: str) -> list[bytes]:
        if not (records := self._read_certificates(name)):
            raise BadRequest(f"{name!r} has no certificate; `plateful certs list` shows the names")
        return records

    def _get_record_path(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.@ -]*", name) or len(name.encode()) > _MAX_NAME_BYTES:
            raise BadRequest(
                f"a name is up to {_MAX_NAME_BYTES} letters, digits, spaces and . @ - _, "
                f"got {name!r}"
            )
        return self.directory / "issued" / f"{names.compute_name_key(name)}.crt"


def _read_record(path: Path) -> list[bytes]:
    """Return each certificate of an `issued/NAME.crt` as PEM."""
    with translate_parse_errors(path, "a file of PEM certificates"):
        parsed = x509.load_pem_x509_certificates(path.read_bytes())
    return [certificate.public_bytes(PEM) for certificate in parsed]


def _is_identity_of(path: Path, certificate: bytes) -> bool:
    """Return whether `path` holds `certificate` after a private key, as no record does."""
    return b"PRIVATE KEY-----\n" + certificate in path.read_bytes()
