"""Daemon addresses: a Unix socket, a loopback port, or any port with TLS."""

import ipaddress
import os
import socket
import tempfile
from pathlib import Path

from plateful.errors import BadRequest, WrongState

Address = Path | str
"""A Unix socket's path, or HOST:PORT."""

SERVICE_SOCKET_DIRECTORY = Path("/run/plateful")
"""Contains the installed service's sockets. Only root can create it, so no user can spoof them."""
SOCKET_NAME, KIOSK_SOCKET_NAME = "plateful.sock", "kiosk.sock"


def _get_user_socket_directory() -> Path:
    runtime = os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()
    return Path(runtime, f"plateful-{os.getuid()}")


def get_default_socket_path() -> Path:
    """Return the socket path of this user's daemon, and create its directory.

    The directory has mode 0700, so that no other user can connect to the daemon or impersonate it.
    """
    directory = _get_user_socket_directory()
    try:
        directory.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise WrongState(f"cannot create {directory} for the socket: {error.strerror}") from None
    directory_stat = directory.lstat()
    if directory_stat.st_uid != os.getuid() or directory_stat.st_mode & 0o077:
        raise WrongState(
            f"{directory} is accessible to other users; remove it, or specify another address"
        )
    return directory / SOCKET_NAME


def find_socket_path() -> Path:
    """Return the socket of this user's daemon if it is running, or else the installed service's."""
    if not SERVICE_SOCKET_DIRECTORY.is_dir() or _is_user_daemon_listening(
        _get_user_socket_directory() / SOCKET_NAME
    ):
        return get_default_socket_path()
    service_socket, kiosk_socket = (
        SERVICE_SOCKET_DIRECTORY / SOCKET_NAME,
        SERVICE_SOCKET_DIRECTORY / KIOSK_SOCKET_NAME,
    )
    # The directory's group decides, because the sockets are absent while the service restarts.
    if os.getuid() == 0 or SERVICE_SOCKET_DIRECTORY.stat().st_gid in (os.getgid(), *os.getgroups()):
        return service_socket
    if os.access(service_socket, os.F_OK) and not os.access(kiosk_socket, os.W_OK):
        raise WrongState(
            "this user has no access to the installed service. Use sudo, or join the group "
            "plateful (or plateful-kiosk, to classify only) and log in again"
        )
    return kiosk_socket


def _is_user_daemon_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        try:
            return path.parent.lstat().st_uid == os.getuid() and not connection.connect_ex(
                str(path)
            )
        except OSError:
            return False


def parse_address(text: str | None, secure: bool = False) -> Address:
    """Return the address in `text`: `unix:PATH`, a path with a slash, or `HOST:PORT`.

    An empty `text` selects `find_socket_path()`. Unless `secure`, HOST must be loopback.
    """
    if not text:
        return find_socket_path()
    if path := parse_socket_path(text):
        return path.absolute()
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise BadRequest(f"the address {text!r} is neither HOST:PORT nor unix:PATH")
    if not (secure or is_loopback(host)):
        raise BadRequest(
            f"{host} is not loopback, so it requires mutual TLS: pass a file from "
            "`plateful certs issue` with --identity"
        )
    return text


def parse_socket_path(text: str) -> Path | None:
    """Return the path in `text` if it names a Unix socket, or else None."""
    is_path = text.startswith("unix:") or "/" in text
    return Path(text.removeprefix("unix:").removeprefix("//")) if is_path else None


def format_target(address: Address) -> str:
    """Return `address` in gRPC's target syntax."""
    target = f"unix:{address}" if isinstance(address, Path) else address
    # In the C locale, a path's non-ASCII bytes are surrogates, which gRPC cannot encode.
    return target.encode(errors="surrogateescape").decode(errors="replace")


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
