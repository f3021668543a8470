"""The device's TLS identity, which is loaded again when its file changes."""

import logging
import ssl
import threading
from pathlib import Path
from typing import Any, cast

import grpc

from plateful.errors import BadKey
from plateful.rpc.certificates import Identity, describe_expiry, get_key_id

log = logging.getLogger(__name__)


class DeviceIdentity:
    """The identity in `path`. A replacement applies to new connections, with no restart.

    A replacement that is invalid or from another authority is ignored, with a warning.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._warning = path, threading.Lock(), ""
        self._file_version = self._get_file_version()
        self._identity, self._ssl_context = self._load()
        self.authority = self._identity.authority

    def create_grpc_credentials(self) -> grpc.ServerCredentials:
        """Return credentials for mutual TLS that check the file before each handshake."""
        served_identity: Identity | None = None

        def fetch_configuration() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served_identity
            self._reload()
            if served_identity is self._identity:
                return None
            served_identity = self._identity
            return _create_configuration(served_identity)

        initial_configuration = _create_configuration(self._identity)
        # gRPC takes None for "unchanged", which its type stubs omit.
        return grpc.dynamic_ssl_server_credentials(
            initial_configuration, cast(Any, fetch_configuration), True
        )

    def get_ssl_context(self) -> ssl.SSLContext:
        """Return a server context for mutual TLS."""
        self._reload()
        return self._ssl_context

    def get_warnings(self) -> list[str]:
        """Return warnings about an ignored replacement and an imminent expiry."""
        self._reload()
        return list(filter(None, (self._warning, describe_expiry(self._identity.principal))))

    def _get_file_version(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_ctime_ns

    def _load(self) -> tuple[Identity, ssl.SSLContext]:
        identity = Identity.read(self._path, device=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(cadata=identity.authority.decode())
            context.load_cert_chain(self._path)  # Also checks that the key matches the certificate.
        except OSError as error:
            raise BadKey(f"cannot use {self._path} for TLS: {error}") from None
        return identity, context

    def _reload(self) -> None:
        with self._lock:
            if (file_version := self._get_file_version()) == self._file_version:
                return
            self._file_version = file_version
            try:
                identity, context = self._load()
                if get_key_id(identity.authority) != get_key_id(self.authority):
                    raise BadKey(f"{self._path} has another authority, which requires a restart")
            except BadKey as error:
                self._warning = f"the previous identity is still in use: {error}"
                log.warning("%s", self._warning)
                return
            self._identity, self._ssl_context, self._warning = identity, context, ""
            log.info("loaded %s, valid until %s", self._path, identity.principal.expiry.date())


def _create_configuration(identity: Identity) -> grpc.ServerCertificateConfiguration:
    key_pair = (identity.key, identity.certificate)
    return grpc.ssl_server_certificate_configuration([key_pair], identity.authority)
