"""The daemon's sd_notify messages, and socket permissions for local users."""

import grp
import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from plateful.client import Client
from plateful.errors import PlatefulError, WrongRole, WrongState
from plateful.rpc import addresses, roles
from support.helpers import create_jpeg, create_samples, get_sample_counts, run_cli

GROUP = grp.getgrgid(os.getgid()).gr_name


@pytest.fixture
def socket_directory():
    """A directory with a short path, since a Unix socket's path is kiosk_socket to 107 bytes."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)


@pytest.fixture
def receive_notification(socket_directory, monkeypatch):
    """A function that returns the daemon's next sd_notify message other than `ignored_message`."""
    monkeypatch.setenv("NOTIFY_SOCKET", str(socket_directory / "notify"))
    monkeypatch.setenv("WATCHDOG_USEC", "90000000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(socket_directory / "notify"))
        notify_socket.settimeout(120)

        def receive_message(ignored_message="WATCHDOG=1"):
            while (message := notify_socket.recv(4096).decode()) == ignored_message:
                pass
            return dict(line.split("=") for line in message.splitlines())

        yield receive_message


def inject_engine_failure(client, faults):
    """Fail a Classify call and the subsequent reference check; return the fault file."""
    (fault := faults / "run.before.fail").write_text("always")
    with suppress(PlatefulError):
        client.classify(create_jpeg("rice"))
    return fault


def test_watchdog_timeout_is_extended_only_during_restart(
    receive_notification, start_faulty_daemon, fault_directory
):
    daemon = start_faulty_daemon()
    assert receive_notification()["READY"] == "1"
    assert receive_notification(ignored_message=None) == {"WATCHDOG": "1"}
    with ThreadPoolExecutor() as pool:
        notification = pool.submit(receive_notification)
        daemon.client.learn(create_samples("rice"))
        (hang_file := fault_directory / "open.before.hang").touch()
        fault = inject_engine_failure(daemon.client, fault_directory)
        assert notification.result()["WATCHDOG_USEC"] == "3600000000"
    fault.unlink()
    hang_file.unlink()
    assert receive_notification().items() >= {"READY": "1", "WATCHDOG_USEC": "90000000"}.items()
    daemon.process.terminate()
    assert receive_notification()["STOPPING"] == "1"
    assert daemon.process.wait() == 0


@pytest.mark.parametrize("role", ["kiosk", "corrector"])
def test_kiosk_socket_grants_only_configured_role(start_daemon, role):
    admin_client = start_daemon(
        "--group", GROUP, "--kiosk-group", GROUP, "--kiosk-role", role
    ).client
    admin_client.learn(create_samples("rice", "salad"))
    path = addresses.parse_address(admin_client.target)
    kiosk_socket = path.with_name("kiosk.sock")
    assert {file.stat().st_mode & 0o777 for file in (path, kiosk_socket)} == {0o660}
    with Client(str(kiosk_socket)) as kiosk:
        assert kiosk.classify(create_jpeg("rice")).candidates[0].label == "rice"
        with pytest.raises(WrongRole, match=f"local as {role}"):
            kiosk.forget("rice")
        with pytest.raises(WrongRole):
            kiosk.roll_back()
    for claimed_role in set(roles.ROLES) - {role}:
        with Client(str(kiosk_socket), role=claimed_role) as kiosk, pytest.raises(WrongRole):
            kiosk.forget("rice")
    assert get_sample_counts(admin_client) == {"rice": 4, "salad": 4}


def test_group_option_requires_unix_socket_and_existing_group(tmp_path):
    serve = ["serve", "--data", tmp_path, "--group", "no such group"]
    assert "needs --listen unix:PATH" in run_cli(*serve).stderr
    assert "there is no group" in run_cli(*serve, "--listen", tmp_path / "s").stderr


def test_default_address_selects_socket_accessible_to_user(socket_directory, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(socket_directory))
    monkeypatch.setattr(
        addresses, "SERVICE_SOCKET_DIRECTORY", service_directory := socket_directory / "service"
    )
    user_socket = addresses.get_default_socket_path()
    assert addresses.parse_address(None) == user_socket

    service_directory.mkdir()
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(user_socket))
        daemon.listen()
        assert addresses.parse_address(None) == user_socket
    assert addresses.parse_address(None) == service_directory / "plateful.sock"

    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert addresses.parse_address(None) == service_directory / "plateful.sock"
    monkeypatch.setattr(os, "getgid", lambda: 54321)
    monkeypatch.setattr(os, "getgroups", list)
    assert addresses.parse_address(None) == service_directory / "kiosk.sock"
    (service_directory / "plateful.sock").touch()
    with pytest.raises(WrongState, match="join the group"):
        addresses.parse_address(None)
