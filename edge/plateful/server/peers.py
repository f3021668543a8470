"""Finds the user at the other end of a loopback TCP connection, with Linux's sock_diag(7)."""

import errno
import ipaddress
import os
import socket
import struct
from typing import NamedTuple
from urllib.parse import unquote

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _NLMSG_ERROR = 4, 20, 1, 2
_TCP_ESTABLISHED = 1
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
"""struct nlmsghdr: length, type, flags, sequence number, port id."""
_REQUEST = struct.Struct("=BBxxI36sIII")
"""struct inet_diag_req_v2: family, protocol, states, 4-tuple, interface, two cookie words."""
_FOUR_TUPLE = struct.Struct("!HH16s16s")
_RESPONSE = struct.Struct("=xB62xII")
"""struct inet_diag_msg: state, uid, inode."""


class Endpoint(NamedTuple):
    """An IP address and a TCP port. An IPv4-mapped address is held as IPv4."""

    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def create(cls, host: str, port: int) -> "Endpoint":
        """Return the endpoint of the IP literal `host`, which may be in brackets."""
        address = ipaddress.ip_address(host.strip("[]"))
        return cls(getattr(address, "ipv4_mapped", None) or address, port)


def resolve_endpoints(target: str) -> frozenset[Endpoint]:
    """Return the endpoints of HOST:PORT; `localhost` has one for each address family."""
    host, _, port = target.rpartition(":")
    hosts = ("127.0.0.1", "::1") if host == "localhost" else (host,)
    return frozenset(Endpoint.create(host, int(port)) for host in hosts)


def get_peer_uid(peer: str, listener: frozenset[Endpoint]) -> int | None:
    """Return the uid that owns the open connection from gRPC's `peer` to `listener`, or None.

    The result must not be cached: another user can reuse the source port.
    """
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    source = Endpoint.create(host, int(port))
    for destination in listener:
        if destination.address.version == source.address.version:
            match query_socket(source, destination):
                # The kernel falls back to a listening socket on the source port, and reports
                # uid 0 for a socket that its process has closed. Neither identifies the peer.
                case (state, uid, inode) if state == _TCP_ESTABLISHED and inode:
                    return uid
    return None


def query_socket(source: Endpoint, destination: Endpoint) -> tuple[int, int, int] | None:
    """Return the TCP state, uid and inode of the socket with this 4-tuple, or None."""
    family = socket.AF_INET if source.address.version == 4 else socket.AF_INET6
    four_tuple = _FOUR_TUPLE.pack(
        source.port, destination.port, source.address.packed, destination.address.packed
    )
    request = _REQUEST.pack(
        family, socket.IPPROTO_TCP, _ALL_STATES, four_tuple, 0, _NO_COOKIE, _NO_COOKIE
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        # Once connected to the kernel, the socket accepts no other process's datagrams.
        netlink.connect((0, 0))
        netlink.send(header + request)
        response = netlink.recv(8192, socket.MSG_DONTWAIT)  # It is queued during `send`.
    if _HEADER.unpack_from(response)[1] != _NLMSG_ERROR:
        state, uid, inode = _RESPONSE.unpack_from(response, _HEADER.size)
        return state, uid, inode
    error_number = -struct.unpack_from("=i", response, _HEADER.size)[0]
    if error_number == errno.ENOENT:
        return None
    raise OSError(error_number, os.strerror(error_number))


def is_sock_diag_supported() -> bool:
    """Return whether the kernel finds a socket that is known to exist (CONFIG_INET_DIAG)."""
    try:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            endpoint = Endpoint.create(*probe.getsockname())
            return query_socket(endpoint, endpoint._replace(port=0)) is not None
    except OSError:
        return False
