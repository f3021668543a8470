"""Revocation across restores, renewal on a running daemon, and the metrics server's limits."""

import shutil
import socket
import ssl
from contextlib import ExitStack, closing
from http.client import HTTPSConnection

import pytest

from plateful import errors
from plateful.client import Client
from plateful.rpc import certificates
from plateful.rpc.authority import CertificateAuthority
from plateful.server import monitoring
from plateful.testing.daemon_process import launch_daemon
from support.helpers import find_free_port, run_cli


class Deployment:
    """An authority, its identities and one device."""

    def __init__(self, directory, bundle):
        self.directory, self.bundle, self.data = directory, bundle, directory / "data"
        self.authority = CertificateAuthority(directory / "authority", create=True)
        self.authority.issue_certificate("device", [], ["127.0.0.1"], 365, directory / "device.pem")
        for name in "ana", "ben":
            self.authority.issue_certificate(name, ["operator"], [], 365, directory / f"{name}.pem")

    def start(self, **options):
        self.address, self.metrics_port = f"127.0.0.1:{find_free_port()}", find_free_port()
        return launch_daemon(
            self.data,
            *("--bundle", self.bundle.path, "--identity", self.directory / "device.pem"),
            *("--listen", self.address, "--metrics", f"127.0.0.1:{self.metrics_port}"),
            **options,
        )

    def get_status(self, name):
        with Client(self.address, identity=self.directory / f"{name}.pem") as client:
            return client.status()

    def revoke(self, name, client):
        self.authority.revoke_certificates(name)
        return client.revoke(self.authority.crl_path.read_bytes())

    def restore(self, backup):
        result = run_cli("restore", self.directory / backup, "--data", self.data, "--replace")
        assert result.returncode == 0, result.stderr

    def create_ssl_context(self, name):
        context = ssl.create_default_context(cafile=self.directory / "authority/authority.crt")
        context.load_cert_chain(self.directory / f"{name}.pem")
        return context

    def scrape_metrics(self, name):
        """Return the HTTP status code."""
        context = self.create_ssl_context(name)
        connection = HTTPSConnection("127.0.0.1", self.metrics_port, timeout=60, context=context)
        with closing(connection):
            connection.request("GET", "/metrics")
            with connection.getresponse() as response:
                return response.status

    def get_served_serial(self, port):
        context = self.create_ssl_context("ben")
        context.set_alpn_protocols(["h2"])
        connection = socket.create_connection(("127.0.0.1", port), 60)
        with context.wrap_socket(connection, server_hostname="127.0.0.1") as tls:
            return int(tls.getpeercert()["serialNumber"], 16)


@pytest.fixture
def deployment(tmp_path, bundle):
    return Deployment(tmp_path, bundle)


@pytest.mark.parametrize("fault", ["corrupt database", "no list file"])
def test_revocation_survives_restore_of_older_backup(deployment, tmp_path, fault):
    with deployment.start() as daemon:
        daemon.client.back_up(tmp_path / "older")
        deployment.revoke("ana", daemon.client)
    if fault == "corrupt database":
        (deployment.data / "lessons.sqlite").write_bytes(b"corrupt" * 1000)
    else:
        next(deployment.data.glob("revoked-*.crl")).unlink()
    deployment.restore("older")
    with deployment.start() as daemon:
        with pytest.raises(errors.Revoked):
            deployment.get_status("ana")
        assert [deployment.scrape_metrics(name) for name in ("ana", "ben")] == [403, 200]
        daemon.client.back_up(tmp_path / "newer")
    shutil.rmtree(deployment.data)
    deployment.restore("newer")
    with deployment.start() as daemon:
        assert daemon.client.status().revoked_certificates == 1
    (path,) = deployment.data.glob("revoked-*.crl")
    assert path.read_bytes() == deployment.authority.crl_path.read_bytes()


def test_corrupt_list_file_is_reported(deployment, tmp_path):
    with deployment.start() as daemon:
        daemon.client.back_up(tmp_path / "older")
        deployment.revoke("ana", daemon.client)
    (path,) = deployment.data.glob("revoked-*.crl")
    path.write_bytes(b"corrupt")
    with deployment.start() as daemon:
        status = daemon.client.status()
        assert status.revoked_certificates == 1
        assert "is corrupt" in "".join(status.warnings)
        assert "is corrupt" not in "".join(deployment.revoke("ana", daemon.client).warnings)
    path.write_bytes(b"corrupt")
    shutil.rmtree(deployment.data / "bundles")
    (deployment.data / "lessons.sqlite").unlink()
    deployment.restore("older")
    log_path = tmp_path / "log"
    with log_path.open("wb") as log, pytest.raises(errors.Unavailable), deployment.start(log=log):
        pass
    assert f"copy the authority's revoked.crl to {path}" in log_path.read_text()


def test_idle_connections_do_not_block_metrics_and_are_closed(deployment):
    with deployment.start(), ExitStack() as stack:
        connections = [
            stack.enter_context(
                socket.create_connection(("127.0.0.1", deployment.metrics_port), 60)
            )
            for _ in range(2 * monitoring.MAX_CONNECTIONS)
        ]
        connections[-1].send(b"\x16\x03\x01")  # The start of a TLS record.
        assert deployment.scrape_metrics("ana") == 200
        for connection in connections:
            with connection.makefile("rb") as stream:
                assert len(stream.read()) <= 7  # At most a TLS alert precedes the end.


def test_renewed_identities_apply_without_restart(deployment, tmp_path, monkeypatch):
    authority, device_path = deployment.authority, tmp_path / "device.pem"
    authority.renew_certificate("device", 10, device_path)
    authority.renew_certificate("ben", 10, tmp_path / "ben.pem")
    with deployment.start() as daemon:
        deployment.revoke("ana", daemon.client)
        warnings = "".join(deployment.get_status("ben").warnings)
        assert "certs renew device" in warnings
        assert "certs renew ben" in warnings

        CertificateAuthority(tmp_path / "other", create=True).issue_certificate(
            "x", [], ["x"], 365, tmp_path / "x.pem"
        )
        original = device_path.read_bytes()
        for content in original[:300], (tmp_path / "x.pem").read_bytes():
            device_path.write_bytes(content)
            assert "previous identity" in "".join(deployment.get_status("ben").warnings)
            assert deployment.scrape_metrics("ben") == 200
        device_path.write_bytes(original)

        # This certificate outlasts the authority's, which is therefore renewed too.
        monkeypatch.setattr(certificates, "AUTHORITY_VALIDITY_DAYS", 20_000)
        previous_authority = (authority.directory / "authority.crt").read_bytes()
        renewed = authority.renew_certificate("device", 15_000, device_path)
        assert (authority.directory / "authority.crt").read_bytes() != previous_authority
        for port in int(deployment.address.rpartition(":")[2]), deployment.metrics_port:
            assert deployment.get_served_serial(port) == renewed.serial
        assert "certs renew device" not in "".join(deployment.get_status("ben").warnings)
        authority.renew_certificate("ben", 365, tmp_path / "ben.pem")
        assert "certificate" not in "".join(deployment.get_status("ben").warnings)
    next(deployment.data.glob("revoked-*.crl")).unlink()
    with deployment.start():
        with pytest.raises(errors.Revoked):
            deployment.get_status("ana")
        authority.issue_certificate("ana", ["kiosk"], [], 365, tmp_path / "ana.pem")
        assert deployment.get_status("ana").revoked_certificates == 1
