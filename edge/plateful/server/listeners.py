"""The daemon's listening addresses, and their permissions."""

import grp
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc

from plateful.errors import CannotListen
from plateful.rpc import addresses, roles
from plateful.rpc.addresses import Address
from plateful.server.identity import DeviceIdentity
from plateful.system.files import try_lock_file


@dataclass(frozen=True)
class ListenerConfig:
    """The addresses of the API and the metrics, with their identity and groups."""

    api: Sequence[Address]
    identity: Path | None = None
    """If set, every TCP address requires mutual TLS."""
    metrics: str | None = None
    group: str | None = None
    """Has every role on the Unix sockets and the plaintext listeners of `api`."""
    kiosk_group: str | None = None
    kiosk_role: roles.Role = "kiosk"

    @property
    def socket_paths(self) -> list[Path]:
        """The Unix sockets of `api`."""
        return [address for address in self.api if isinstance(address, Path)]

    @property
    def plaintext_addresses(self) -> list[str]:
        """The TCP addresses of `api` that have no TLS."""
        return [] if self.identity else [item for item in self.api if isinstance(item, str)]

    @property
    def kiosk_socket(self) -> Path | None:
        """The path of the socket that has only `kiosk_role`, or None without `kiosk_group`."""
        return (
            self.socket_paths[0].with_name(addresses.KIOSK_SOCKET_NAME)
            if self.kiosk_group
            else None
        )


@contextmanager
def lock_sockets(listeners: ListenerConfig) -> Iterator[None]:
    """Hold a lock file for each Unix socket, or raise `CannotListen`.

    gRPC replaces an existing socket file, even one that another daemon is serving on.
    """
    for group in filter(None, (listeners.group, listeners.kiosk_group)):
        group_id = get_group_id(group)  # Fails before the engine is built.
        # Only a member of a group can assign a Unix socket to it.
        if (
            listeners.socket_paths
            and os.getuid()
            and group_id not in (os.getgid(), *os.getgroups())
        ):
            raise CannotListen(f"the daemon's user must be in the group {group!r} to use it")
    with ExitStack() as stack:
        for path in filter(None, (*listeners.socket_paths, listeners.kiosk_socket)):
            try:
                lock = try_lock_file(path.with_name(f"{path.name}.lock"))
            except OSError as error:
                raise CannotListen(f"cannot listen on {path}: {error.strerror}") from None
            if lock is None:
                raise CannotListen(
                    f"another daemon listens on {path}; choose another address with --listen"
                )
            stack.enter_context(lock)
        yield


def get_group_id(group: str) -> int:
    """Return the id of the group named `group`, or raise `CannotListen`."""
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise CannotListen(f"there is no group {group!r}; create it with groupadd") from None


def bind_address(
    server: grpc.aio.Server, address: Address, identity: DeviceIdentity | None, group: str | None
) -> str:
    """Bind `server` to `address`, and return its gRPC target with the assigned port."""
    target = addresses.format_target(address)
    try:
        if identity and not isinstance(address, Path):
            port = server.add_secure_port(target, identity.create_grpc_credentials())
        else:
            port = server.add_insecure_port(target)
    except RuntimeError:
        raise CannotListen(f"cannot listen on {target}; is it in use, or too long?") from None
    if not isinstance(address, Path):
        return f"{target.rpartition(':')[0]}:{port}"
    if group:
        try:
            os.chown(address, -1, get_group_id(group))
            address.chmod(0o660)
        except OSError as error:
            raise CannotListen(
                f"cannot give {group!r} access to {address}: {error.strerror}"
            ) from None
    return target
