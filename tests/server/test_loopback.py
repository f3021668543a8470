"""The roles of local users on plaintext loopback listeners."""

import grp
import os
import pwd
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from plateful.client import Client
from plateful.errors import WrongRole
from plateful.server import peers
from plateful.server.access import LoopbackAccessPolicy
from plateful.testing.daemon_process import launch_daemon
from support.helpers import create_samples, find_free_port, run_cli

NOBODY = pwd.getpwnam("nobody")
UID_WITHOUT_ACCOUNT = 54321
requires_root = pytest.mark.skipif(os.getuid() != 0, reason="needs root to change its uid")

CLIENT_PROGRAM = """
import os, sys
from plateful.client import Client
from plateful.errors import WrongRole

for address in sys.argv[2:]:  # Imports what a call needs while the source is readable.
    with Client(address) as client:
        client.status()
os.setuid(int(sys.argv[1]))
for address in sys.argv[2:]:
    for role in None, "technician":
        with Client(address, role=role) as client:
            assert client.status().classes == 1
            try:
                print(len(list(client.classes())))
            except WrongRole as error:
                assert f"uid {os.getuid()}" in str(error)
                print("denied")
"""


def get_loopback_hosts():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return ["127.0.0.1", "localhost"]
    return ["127.0.0.1", "localhost", "[::1]"]


@pytest.fixture(scope="module")
def addresses(tmp_path_factory, bundle):
    addresses = [f"{host}:{find_free_port()}" for host in get_loopback_hosts()]
    options = ["--bundle", bundle.path, "--group", grp.getgrgid(NOBODY.pw_gid).gr_name]
    options += [f"--listen={address}" for address in addresses]
    if os.getuid():
        del options[2:4]  # Only root can assign the Unix socket to that group.
    with launch_daemon(tmp_path_factory.mktemp("data"), *options) as daemon:
        daemon.client.learn(create_samples("rice"))
        yield addresses


@contextmanager
def connect_as(uid, destination, source=None, family=socket.AF_INET):
    """Yield a connected socket that `uid` owns."""
    os.seteuid(uid)
    try:
        connection = socket.socket(family)
    finally:
        os.seteuid(0)
    with connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if source:
            connection.bind(source)
        connection.connect(destination)
        yield connection


def get_endpoints(listener):
    return peers.resolve_endpoints(f"127.0.0.1:{listener.getsockname()[1]}")


def format_peer(connection):
    return f"ipv4:127.0.0.1:{connection.getsockname()[1]}"


def test_daemon_user_has_every_role(addresses):
    for address in addresses:
        with Client(address) as client:
            assert next(client.history()).actor == "local"
            assert not any("sock_diag" in warning for warning in client.status().warnings)


@requires_root
@pytest.mark.parametrize(
    ("uid", "expected"), [(NOBODY.pw_uid, "1"), (1, "denied"), (UID_WITHOUT_ACCOUNT, "denied")]
)
def test_only_group_members_have_more_than_kiosk_role(addresses, uid, expected):
    command = [sys.executable, "-c", CLIENT_PROGRAM, str(uid), *addresses]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == [expected] * 2 * len(addresses), result.stderr


def test_group_is_accepted_without_unix_socket(tmp_path):
    serve = ["serve", "--data", tmp_path, "--listen", "127.0.0.1:0", "--group", "no such group"]
    assert "there is no group" in run_cli(*serve).stderr


@requires_root
def test_same_source_port_is_distinguished_by_listener():
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
        connect_as(0, first.getsockname()) as privileged,
        connect_as(NOBODY.pw_uid, second.getsockname(), privileged.getsockname()),
    ):
        peer = format_peer(privileged)
        assert peers.get_peer_uid(peer, get_endpoints(first)) == 0
        assert peers.get_peer_uid(peer, get_endpoints(second)) == NOBODY.pw_uid


@requires_root
@pytest.mark.skipif(len(get_loopback_hosts()) < 3, reason="needs IPv6")
def test_ipv4_mapped_peer_is_identified():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        destination = ("::ffff:127.0.0.1", listener.getsockname()[1])
        with connect_as(NOBODY.pw_uid, destination, family=socket.AF_INET6) as connection:
            mapped = f"ipv6:%5B::ffff:127.0.0.1%5D:{connection.getsockname()[1]}"
            for peer in mapped, format_peer(connection):
                assert peers.get_peer_uid(peer, get_endpoints(listener)) == NOBODY.pw_uid


def test_closed_or_listening_socket_identifies_no_user():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        access = LoopbackAccessPolicy(None)
        access.endpoints = get_endpoints(listener)
        with socket.create_connection(listener.getsockname()) as connection:
            peer = format_peer(connection)
            context = SimpleNamespace(peer=lambda: peer, invocation_metadata=tuple)
            assert access.authorize_call("/plateful.v1.Operator/BackUp", context) == "local"
        with pytest.raises(WrongRole, match="unidentified"):
            access.authorize_call("/plateful.v1.Operator/BackUp", context)
        assert access.authorize_call("/plateful.v1.Kiosk/Classify", context) == "local"
        assert peers.get_peer_uid(format_peer(listener), access.endpoints) is None
