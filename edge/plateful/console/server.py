"""The console's HTTP server: its listening socket, host names and TLS configuration."""

import fcntl
import logging
import os
import secrets
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn

from plateful.client import Client
from plateful.console.app import create_app
from plateful.console.middleware import SecurityMiddleware
from plateful.errors import BadKey, BadRequest, CannotListen
from plateful.rpc import addresses, certificates

# Always allowed, so that an SSH tunnel works with any listen address.
_LOOPBACK_HOSTNAMES = ("localhost", "127.0.0.1", "::1")
# From <linux/sockios.h>: the ioctl that reads an interface's IPv4 address; see netdevice(7).
_SIOCGIFADDR = 0x8915


class ConsoleServer:
    """An HTTP server that listens from construction, with TLS on any address but loopback."""

    def __init__(
        self,
        client: Client,
        listen_address: str,
        extra_hostnames: Sequence[str],
        certificate_path: Path | None,
    ) -> None:
        if "/" in listen_address or not listen_address.rpartition(":")[2].isdecimal():
            raise BadRequest(
                f"expected HOST:PORT for --listen, such as 0.0.0.0:8750, got {listen_address!r}"
            )
        host, _, port = str(addresses.parse_address(listen_address, secure=True)).rpartition(":")
        self._socket = _create_listening_socket(host.strip("[]"), int(port))
        bound_address, self.port = self._socket.getsockname()[:2]
        self.is_loopback = addresses.is_loopback(bound_address)
        is_wildcard = bound_address in ("0.0.0.0", "::")
        local_hostnames = list(_iter_local_hostnames()) if is_wildcard else [host]
        self.hostnames = list(
            dict.fromkeys(name.strip("[]").lower() for name in (*extra_hostnames, *local_hostnames))
        )
        allowed_hosts = list(dict.fromkeys((*self.hostnames, *_LOOPBACK_HOSTNAMES)))

        self.certificate_fingerprint = ""
        """The SHA-256 of the self-signed certificate; empty if the server does not use one."""
        if not (self.is_loopback or certificate_path):
            state_directory = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
            certificate_path = state_directory.expanduser() / "plateful" / "console.pem"
            self.certificate_fingerprint = certificates.ensure_self_signed_certificate(
                certificate_path, allowed_hosts
            )
        self._scheme = "https" if certificate_path else "http"
        self._session_token = secrets.token_urlsafe(18)
        self._config = uvicorn.Config(
            SecurityMiddleware(create_app(client), allowed_hosts, self._session_token),
            ssl_certfile=certificate_path,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_level="warning",
            timeout_keep_alive=120,
            timeout_graceful_shutdown=1,
        )
        try:
            self._config.load()
        except OSError:
            raise BadKey(
                f"{certificate_path} must contain a private key and its certificate"
            ) from None

    def format_login_url(self, hostname: str) -> str:
        """Return the URL that logs in at `hostname`.

        The token is in the fragment, so it appears in no log or Referer header.
        """
        host = f"[{hostname}]" if ":" in hostname else hostname
        return f"{self._scheme}://{host}:{self.port}/#token={self._session_token}"

    def serve_forever(self) -> None:
        """Serve requests until the process is interrupted."""
        # Browsers do not reply to the TLS close_notify alert, so graceful shutdown times out,
        # which uvicorn would log as an error.
        logger = logging.getLogger("uvicorn.error")
        logger.addFilter(lambda record: "graceful" not in str(record.msg))
        with suppress(KeyboardInterrupt):
            uvicorn.Server(self._config).run([self._socket])


def _create_listening_socket(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket, or raise `CannotListen`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise CannotListen(
            f"cannot listen on {host}:{port}: {cause}. Specify another address with --listen"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _iter_local_hostnames() -> Iterator[str]:
    """Yield each non-loopback IPv4 address, which a phone may reach, and then the mDNS name."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as ioctl_socket:
        # Wi-Fi and Ethernet sort before a Jetson's bridges for Docker and for its USB port.
        interfaces = [name for _, name in socket.if_nameindex()]
        for interface in sorted(interfaces, key=lambda name: not name.startswith(("w", "e"))):
            with suppress(OSError):
                request = struct.pack("256s", os.fsencode(interface))
                response = fcntl.ioctl(ioctl_socket, _SIOCGIFADDR, request)
                # Bytes 20 to 23 of struct ifreq are ifr_addr.sin_addr.
                if not addresses.is_loopback(address := socket.inet_ntoa(response[20:24])):
                    yield address
    yield f"{socket.gethostname().partition('.')[0]}.local"
