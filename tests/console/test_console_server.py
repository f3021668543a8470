"""Tests of the console's TLS and of its start-up from the command line."""

import hashlib
import http.client
import io
import ssl
import subprocess
import sys
from functools import partial
from urllib.parse import urlsplit

import pytest
import segno
from console_helpers import send_request

from benchmarks.browser import launch_console
from plateful.rpc.authority import CertificateAuthority
from plateful.rpc.certificates import ensure_self_signed_certificate
from support.helpers import run_cli


def test_non_loopback_address_uses_tls_and_prints_qr_code(empty_client, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    certificate_path = tmp_path / "plateful/console.pem"
    with launch_console(
        empty_client.target, "--listen", "0.0.0.0:0", "--host", "Kiosk.test"
    ) as console:
        request_status = partial(send_request, console, "/api/GetStatus")
        assert console.login_url.startswith("https://kiosk.test:")
        assert request_status(ca_path=certificate_path, Host="kiosk.test").status == 200
        assert request_status(ca_path=certificate_path, Host="other.test").status == 403
        with pytest.raises((ConnectionError, http.client.BadStatusLine)):
            request_status()
        served_pem = ssl.get_server_certificate(("127.0.0.1", urlsplit(console.login_url).port))
    fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(served_pem)).digest().hex(":")
    assert fingerprint in console.startup_output.lower()
    segno.make(console.login_url).terminal(qr_code := io.StringIO(), compact=True)
    assert qr_code.getvalue() in console.startup_output
    assert certificate_path.stat().st_mode & 0o077 == 0


def test_self_signed_certificate_is_reused_while_it_covers_hostnames(tmp_path):
    certificate_path = tmp_path / "console.pem"
    certificate_path.write_text("corrupt")
    fingerprint = ensure_self_signed_certificate(certificate_path, ["a.test", "127.0.0.1"])
    assert ensure_self_signed_certificate(certificate_path, ["a.test"]) == fingerprint
    assert ensure_self_signed_certificate(certificate_path, ["b.test"]) != fingerprint


def test_custom_certificate_is_served(empty_client, tmp_path):
    certificate_path, ca_path = tmp_path / "kiosk.pem", tmp_path / "ca/authority.crt"
    CertificateAuthority(tmp_path / "ca", create=True).issue_certificate(
        "kiosk", [], ["127.0.0.1"], 9, certificate_path
    )
    with launch_console(empty_client.target, "--certificate", certificate_path) as console:
        assert send_request(console, "/api/GetStatus", ca_path=ca_path).status == 200


def test_invalid_option_exits_with_actionable_error(empty_client, console):
    for options, expected_message in [
        (["--listen", urlsplit(console.login_url).netloc], "Specify another address with --listen"),
        (["--listen", "8750"], "HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--certificate", __file__], "must contain a private key"),
    ]:
        result = run_cli("console", "--server", empty_client.target, *options)
        assert result.returncode == 1
        assert expected_message in result.stderr


def test_missing_dependency_error_names_install_command():
    script = "import sys; sys.modules['uvicorn'] = None; from plateful.cli import main; main()"
    command = [sys.executable, "-c", script, "console"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "pip install '.[console]'" in result.stderr
