"""`plateful fleet status` against real daemons, and its assessment of statuses."""

import json
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from plateful.cli import main
from plateful.fleet.devices import Device
from plateful.fleet.runner import DeviceResult
from plateful.fleet.sources import open_source
from plateful.fleet.status import assess_device, find_majority_catalog
from plateful.fleet.sync import sync_device
from plateful.v1.operator_pb2 import Status
from support.helpers import create_samples


def create_result(**fields):
    status = Status(**{"free_disk_bytes": 2**30, "storage_budget_bytes": 100, **fields})
    return DeviceResult(Device("unix:socket"), status, None, 0)


def run_status(*arguments):
    arguments = ["fleet", "status", "--timeout=100", *map(str, arguments)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def get_catalog_states(*arguments):
    """Return the exit status, and each device's catalog state."""
    result = run_status("--json", *arguments)
    return result.exit_code, [json.loads(line)["catalog"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("digests", "expected_states", "expected_severities"),
    [
        (["", ""], ["unsynced", "unsynced"], [0, 0]),
        (["a", "b", "a", ""], ["matches", "differs", "matches", "unsynced"], [0, 1, 0, 1]),
        (["a", "b"], ["differs", "differs"], [1, 1]),
    ],
)
def test_catalogs_are_compared_with_majority(digests, expected_states, expected_severities):
    results = [create_result(catalog_digest=digest) for digest in digests]
    reports = [assess_device(result, find_majority_catalog(results)) for result in results]
    assert [report.catalog for report in reports] == expected_states
    assert [report.severity for report in reports] == expected_severities


@pytest.mark.parametrize(
    ("fields", "expected_warnings"),
    [
        ({"recent_bills": 20, "flagged_share": 0.75}, ["75% of 20 bills were flagged"]),
        ({"recent_bills": 19, "flagged_share": 1}, []),
        ({"recent_bills": 20, "flagged_share": 0.5}, []),
        ({"free_disk_bytes": 2**20}, ["only 1 MiB of the disk is free"]),
        ({"storage_bytes": 91}, ["over 90% of the storage budget is used"]),
        ({"warnings": ["the camera is dark"]}, ["the camera is dark"]),
    ],
)
def test_assessment_warns_above_thresholds(fields, expected_warnings):
    assert assess_device(create_result(**fields), None).warnings == expected_warnings


def test_status_follows_syncs_and_edits_of_either_side(source, target):
    addresses = source.target, target.target
    assert get_catalog_states(*addresses) == (0, ["unsynced", "unsynced"])
    assert get_catalog_states("--from", source.target, *addresses) == (1, ["matches", "unsynced"])
    with open_source(source.target) as catalog:
        sync_device(target, catalog)
    target.learn(create_samples("tomato soup", seeds=[0]))
    assert get_catalog_states(*addresses) == (0, ["matches", "matches"])
    assert get_catalog_states("--from", Path(__file__), target.target) == (3, ["unknown"])
    target.rename("rice", "pilaf")
    assert get_catalog_states(*addresses) == (1, ["matches", "modified"])
    source.create_class("water")
    assert get_catalog_states("--from", source.target, *addresses) == (1, ["matches", "differs"])


def test_status_reports_hung_and_missing_devices(source, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # It never reads or responds.
        hung_address = f"127.0.0.1:{listener.getsockname()[1]}"
        hung_result = run_status("--json", "--timeout=0.2", hung_address)
    assert (hung_result.exit_code, json.loads(hung_result.stdout)["state"]) == (2, "unreachable")

    missing_address = f"unix:{tmp_path}/missing"
    result = run_status(missing_address, source.target)
    summary, header, missing_row, row, error = result.stdout.splitlines()
    assert (result.exit_code, summary) == (2, "CRITICAL: 2 devices: 1 ok, 1 unreachable.")
    assert " ".join(header.split()) == (
        "Device Name State Release Engine Catalog Flagged Review Disk Warnings"
    )
    assert missing_row.split() == [missing_address, "unreachable"]
    assert row.split()[:5] == [source.target, source.status().device_name, "ok", "0", "openvino"]
    assert error.startswith(f"{missing_address}: no daemon answers")


def test_status_prints_text_of_device_literally(monkeypatch, tmp_path):
    text = "[red]a\x1b[2J\x9b\nb[/]"
    status = create_result(device_name=text, backend=text, warnings=[text]).value
    monkeypatch.setattr("plateful.client.Client.status", lambda _: status)
    result = run_status(f"unix:{tmp_path}/socket")
    assert result.stdout.count(r"[red]a\x1b[2J\x9b\x0ab[/]") == 3
    assert len(result.stdout.splitlines()) == 4


@pytest.mark.parametrize("arguments", [[], ["--no-such-option"], ["--max-flagged-share=2", "a"]])
def test_status_exits_with_unknown_after_usage_error(arguments):
    result = run_status(*arguments)
    assert (result.exit_code, result.stdout) == (3, "")
    assert "Error" in result.stderr
