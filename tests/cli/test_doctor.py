"""The checks of `plateful doctor`."""

import json
import sqlite3
import sys
from contextlib import closing
from datetime import datetime, timedelta

import pytest
from click.testing import CliRunner

from plateful.cli import health_checks, main
from plateful.engines import tensorrt
from plateful.rpc import certificates
from plateful.rpc.authority import CertificateAuthority
from support.gpu.gpu_double import fake_gpu
from support.helpers import DISH_LABELS, create_samples, get_predictions, run_cli


@pytest.fixture
def run_doctor(tmp_path):
    """A function that returns the exit status, and the findings by check name."""

    def run(*options):
        arguments = ["--json", "--data", tmp_path / "data", "--server", tmp_path / "none", *options]
        result = CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)
        findings = map(json.loads, result.stdout.splitlines())
        return result.exit_code, {finding["check"]: finding for finding in findings}

    return run


@pytest.fixture
def gpu_present(monkeypatch):
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)


def test_doctor_reads_settings_and_does_not_change_running_device(
    start_daemon, release_factory, tmp_path
):
    client = start_daemon().client
    client.learn(create_samples(*DISH_LABELS))
    expected_state = get_predictions(client), client.status().revision
    settings_path = tmp_path / "plateful.toml"
    settings_path.write_text(
        f"data = 'data'\ntrust = '{release_factory.public_key_path}'\nlisten = '{client.target}'"
    )
    result = run_cli("doctor", "--config", settings_path)
    assert result.returncode == 0, result.stdout
    for expected_text in (
        "12 images are intact",
        "1 trusted",
        "ms per image",
        "release 0 and 3 classes",
    ):
        assert expected_text in result.stdout
    assert (get_predictions(client), client.status().revision) == expected_state


def test_doctor_warns_with_remedies_on_unconfigured_machine(run_doctor, tmp_path):
    exit_status, findings = run_doctor("--backend", "cpu")
    assert exit_status == 0
    for check in ("data", "keys", "engine", "daemon"):
        assert findings[check]["level"] == "warn"
        assert findings[check]["mend"]
    assert not (tmp_path / "data").exists()


def test_doctor_reports_corruption_with_remedy(run_doctor, start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.client.learn(create_samples("rice"))
    daemon.process.terminate()
    daemon.process.wait()
    with closing(sqlite3.connect(database := tmp_path / "data/lessons.sqlite")) as db, db:
        db.execute("UPDATE jpegs SET data = x'00' WHERE photo = 1")
    next(tmp_path.glob("data/bundles/*")).write_bytes(b"corrupt")
    exit_status, findings = run_doctor()
    assert exit_status == 1
    assert "plateful samples delete" in findings["data"]["mend"]
    assert findings["engine"]["level"] == "fail"
    database.write_bytes(b"corrupt" * 1000)
    assert "plateful restore" in run_doctor()[1]["data"]["found"]


def test_doctor_builds_tensorrt_engine_once(run_doctor, bundle, gpu_present, tmp_path):
    (tmp_path / "data").mkdir()
    with fake_gpu() as gpu:
        for _ in range(2):
            exit_status, findings = run_doctor("--bundle", bundle.path)
            assert exit_status == 0
            assert findings["gpu"]["found"] == "Orin, TensorRT 10.3.0"
            assert "on tensorrt" in findings["engine"]["found"]
            assert "owlvit matches its reference on tensorrt" in findings["detector"]["found"]
        assert len(gpu.builds) == 2


def test_doctor_fails_when_gpu_is_present_but_unusable(
    run_doctor, bundle, gpu_present, monkeypatch
):
    with fake_gpu(failing={"build_serialized_network": 2}):
        exit_status, findings = run_doctor("--bundle", bundle.path)
    assert (exit_status, findings["gpu"]["level"], findings["engine"]["level"]) == (1, "ok", "fail")
    assert "add swap" in findings["engine"]["mend"]
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert "python3-libnvinfer" in run_doctor()[1]["gpu"]["found"]


def test_identity_check_reports_expiring_and_client_certificates(run_doctor, tmp_path):
    authority = CertificateAuthority(tmp_path / "authority", create=True)
    for name, roles, hosts, days, expected_level in [
        ("valid", (), ["kiosk"], 365, "ok"),
        ("expiring", (), ["kiosk"], 5, "warn"),
        ("client", ["kiosk"], (), 365, "fail"),
    ]:
        authority.issue_certificate(name, roles, hosts, days, tmp_path / name)
        assert run_doctor("--identity", tmp_path / name)[1]["identity"]["level"] == expected_level


@pytest.mark.parametrize(
    ("remaining_days", "expected_level"),
    [
        (certificates.EXPIRY_WARNING_DAYS + 2, "ok"),
        (certificates.EXPIRY_WARNING_DAYS - 2, "warn"),
        (-2, "fail"),
    ],
)
def test_identity_check_advises_renewal_within_warning_period(
    run_doctor, tmp_path, monkeypatch, remaining_days, expected_level
):
    authority = CertificateAuthority(tmp_path / "authority", create=True)
    holder = authority.issue_certificate("till", (), ["kiosk"], 365, tmp_path / "till.pem")

    class ShiftedDatetime(datetime):
        @classmethod
        def now(cls, tz=None):
            return holder.expiry - timedelta(remaining_days)

    monkeypatch.setattr(health_checks, "datetime", ShiftedDatetime)
    monkeypatch.setattr(certificates, "get_current_time", ShiftedDatetime.now)
    finding = run_doctor("--identity", tmp_path / "till.pem")[1]["identity"]
    assert finding["level"] == expected_level
    assert ("`plateful certs renew till`" in finding["mend"]) == (expected_level != "ok")
