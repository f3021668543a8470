"""Issuing, renewing and revoking certificates with `plateful certs`."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from click.testing import CliRunner

from plateful.cli import main
from plateful.rpc import certificates
from plateful.rpc.authority import CertificateAuthority
from plateful.rpc.certificates import Identity


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def shift_clock(monkeypatch):
    def shift(days):
        now = datetime.now(timezone.utc) + timedelta(days)
        monkeypatch.setattr(certificates, "get_current_time", lambda: now)

    return shift


def run_certs(command, exit_code=0):
    result = CliRunner().invoke(main, ["certs", *command.split()], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_principal(name):
    return Identity.read(Path(f"{name}.pem")).principal


def test_name_is_issued_again_only_after_revocation_or_expiry(shift_clock):
    run_certs("issue ana --role operator")
    assert "certs renew" in run_certs("issue ana --role kiosk", 1).stderr
    revoked = read_principal("ana")
    run_certs("revoke ana")
    assert "is revoked" in run_certs("renew ana", 1).stderr
    run_certs("issue ana --role kiosk --days 5")
    assert read_principal("ana").roles == {"kiosk"}
    assert CertificateAuthority(Path("authority")).list_revoked() == {revoked.serial}
    assert json.loads(run_certs("list --json").stdout)["revoked"] is False
    shift_clock(6)
    run_certs("issue ana --role corrector")
    assert read_principal("ana").roles == {"corrector"}


def test_renewal_keeps_roles_and_validity_and_revocation_covers_both(shift_clock):
    run_certs("issue ana --role operator --role kiosk --days 200")
    previous, previous_key = read_principal("ana"), Identity.read(Path("ana.pem")).key
    shift_clock(150)
    run_certs("renew ANA --out ana.pem")
    renewed = read_principal("ana")
    assert (renewed.name, renewed.roles) == ("ana", previous.roles)
    assert (renewed.expiry - previous.expiry).days == 150
    assert Identity.read(Path("ana.pem")).key != previous_key
    assert Path("ana.pem").stat().st_mode & 0o777 == 0o600
    run_certs("revoke ana")
    assert CertificateAuthority(Path("authority")).list_revoked() == {
        previous.serial,
        renewed.serial,
    }


def test_renewal_defaults_to_ten_years_without_validity_header():
    run_certs("issue ana --role kiosk --days 5")
    Path("authority/issued/ana.crt").write_bytes(Identity.read(Path("ana.pem")).certificate)
    run_certs("renew ana")
    assert (read_principal("ana").expiry - datetime.now(timezone.utc)).days == 3649


@pytest.mark.parametrize(
    "output_path", ["ben.pem", "authority/authority.key", "authority/issued/ana.crt"]
)
def test_renewal_overwrites_only_the_same_names_identity(output_path):
    run_certs("issue ana --role kiosk")
    run_certs("issue ben --role kiosk")
    expected = Path(output_path).read_bytes()
    assert "another --out" in run_certs(f"renew ana --out {output_path}", 1).stderr
    assert Path(output_path).read_bytes() == expected


def test_expiry_warning_appears_in_commands_and_client_log(shift_clock, caplog):
    run_certs("issue ana --role kiosk --days 100")
    read_principal("ana")
    assert run_certs("list").stderr == caplog.text == ""
    for days, expected in (11, "'ana' expires on"), (101, "'ana' expired on"):
        shift_clock(days)
        assert expected in run_certs("list").stderr
        read_principal("ana")
        assert expected in caplog.text


def test_authority_is_renewed_before_a_certificate_would_outlast_it(shift_clock):
    run_certs("issue ana --role kiosk")
    previous = Identity.read(Path("ana.pem"))
    shift_clock(21 * 365)
    run_certs("renew ana")
    renewed = Identity.read(Path("ana.pem"))
    assert (
        renewed.principal.expiry
        > certificates.Principal.from_certificate(previous.authority).expiry
    )
    assert certificates.get_key_id(renewed.authority) == certificates.get_key_id(previous.authority)


@pytest.mark.parametrize("days", [-50 * 365, 50 * 365])
def test_implausible_clock_prevents_issuing_but_not_revoking(shift_clock, days):
    run_certs("issue ana --role kiosk")
    shift_clock(days)
    for command in "issue ben --role kiosk", "issue ben --role kiosk --authority new", "renew ana":
        assert "set the clock" in run_certs(command, 1).stderr
    assert {path.name for path in Path().iterdir()} == {"ana.pem", "authority"}
    run_certs("revoke ana")


def test_clock_before_previous_issue_is_rejected():
    run_certs("issue ana --role kiosk")
    os.utime("authority/issued/ana.crt", (0, time.time() + 3 * 86_400))
    assert "ana.crt was written" in run_certs("issue ben --role kiosk", 1).stderr


def test_concurrent_commands_lose_no_revocation():
    def issue_and_revoke(name):
        authority = CertificateAuthority(Path("authority"), create=True)
        principal = authority.issue_certificate(name, ["kiosk"], [], 365, Path(f"{name}.pem"))
        authority.revoke_certificates(name)
        return principal.serial

    with ThreadPoolExecutor(8) as pool:
        serials = set(pool.map(issue_and_revoke, "abcdefgh"))
    assert CertificateAuthority(Path("authority")).list_revoked() == serials
