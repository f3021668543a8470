"""Where a device takes its detector from, and how it behaves until that is loaded."""

import asyncio
import json
import shutil
import threading
import urllib.request
from dataclasses import replace

import pytest
from click.testing import CliRunner

from plateful import errors
from plateful.bundles.bundle import read_bundle
from plateful.cli import main
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.inference import detector_loader, weights
from plateful.inference.detector_loader import DetectorState
from plateful.server import watchdog
from plateful.server.detector_wait import wait_for_detector
from support.helpers import create_jpeg, find_free_port, run_cli, wait_until
from support.staging import stage_bundle


@pytest.fixture
def options(tmp_path, release_factory, tiny_detector_weights):
    """The options of a device whose bundle has no detector."""
    (data := tmp_path / "data").mkdir()
    bundle_path, trust = release_factory.create_release(1), (release_factory.public_key_path,)
    return DeviceOptions(data, bundle_path, tiny_detector_weights, trust=trust)


@pytest.fixture
def offline(monkeypatch):
    """Makes the default weights unavailable."""

    def fail_download(*_):
        raise errors.NoWeights("no network; pass --weights DIRECTORY")

    monkeypatch.setattr(detector_loader, "find_weights", lambda f, path: path and path / f.name)
    monkeypatch.setattr(detector_loader, "fetch_weights", fail_download)


def get_detector(device):
    return device.services.recognizer.snapshot.extractor.detector


def await_detector(device):
    asyncio.run(wait_for_detector(device.services.recognizer))


def test_stored_detector_needs_no_weights_and_is_rewritten_if_corrupt(options, offline):
    with open_device(options) as device:
        cache_key = get_detector(device).cache_key
        await_detector(device)
    with open_device(replace(options, weights=None)) as device:
        assert get_detector(device).cache_key == cache_key
        await_detector(device)
    path = DataDirectory(options.data).detector_path
    intact = path.read_bytes()
    path.write_bytes(intact[:1000] + bytes(100) + intact[1100:])
    with open_device(options) as device:
        await_detector(device)
    assert path.read_bytes() == intact


def test_offline_device_classifies_and_retries_download(
    options, offline, tiny_detector_weights, monkeypatch
):
    with open_device(replace(options, weights=None)) as device:
        detector = get_detector(device)
        wait_until(lambda: detector.state is DetectorState.FAILED)
        assert device.services.recognizer.snapshot.extractor(create_jpeg("rice")).any()
        with pytest.raises(errors.DetectorUnavailable, match="--weights DIRECTORY"):
            await_detector(device)

        download_finished, path = threading.Event(), tiny_detector_weights / weights.OWLVIT.name
        monkeypatch.setattr(
            detector_loader, "fetch_weights", lambda *_: download_finished.wait() and path
        )
        monkeypatch.setattr(detector_loader, "_RETRY_INTERVAL_SECONDS", 0)
        with pytest.raises(errors.Overloaded):
            await_detector(device)
        with pytest.raises(errors.DetectorUnavailable):
            detector.get_network()
        download_finished.set()
        wait_until(lambda: detector.state is DetectorState.READY)
        assert not detector.warnings


def test_call_is_overloaded_before_its_deadline_while_detector_loads(options, monkeypatch):
    may_load, open_network = threading.Event(), detector_loader.open_network
    monkeypatch.setattr(
        detector_loader, "open_network", lambda *a: may_load.wait() and open_network(*a)
    )
    with open_device(options) as device:
        try:
            assert device.services.recognizer.snapshot.extractor(create_jpeg("rice")).any()
            with pytest.raises(errors.Overloaded, match="still loading"):
                asyncio.run(wait_for_detector(device.services.recognizer, remaining_seconds=0.05))
        finally:
            may_load.set()


def test_daemon_stops_cleanly_while_detector_load_hangs(start_faulty_daemon, fault_directory):
    (fault_directory / "detector.before.hang").touch()
    daemon = start_faulty_daemon()
    daemon.process.terminate()
    try:
        wait_until(lambda: daemon.process.poll() is not None)
        assert daemon.process.returncode == 0
    finally:
        daemon.kill()


def test_releases_share_one_detector_until_device_closes(options, release_factory):
    with open_device(options) as device:
        network = get_detector(device).get_network()
        stage_bundle(device, release_factory.create_release(2))
        device.activate()
        device.roll_back()
        assert get_detector(device).get_network() is network
        network.run_reference_check()
    with pytest.raises(errors.EngineFailed, match="closed"):
        network.run_reference_check()


def test_offline_device_takes_detector_from_update_and_does_not_lose_it(
    options, offline, release_factory, tmp_path
):
    path = shutil.copyfile(release_factory.create_release(2), tmp_path / "update.plateful")
    arguments = ["add-detector", str(path), "--weights", str(options.weights)]
    assert [CliRunner().invoke(main, arguments).exit_code for _ in range(2)] == [0, 0]
    assert len(read_bundle(path).other_networks) == 1
    with open_device(replace(options, weights=None)) as device:
        stage_bundle(device, release_factory.sign_release(path, 2))
        device.activate()
        device.commit()
        await_detector(device)
        with pytest.raises(errors.WorseRelease, match="detector"):
            stage_bundle(device, release_factory.create_release(3))


def test_watchdog_detects_failure_of_detector(options):
    with open_device(options) as device:
        network = get_detector(device).get_network()
        network.engine.close()
        with pytest.raises(errors.EngineFailed):
            network.run_engine(network.model.reference_pixels)
        failure = asyncio.run(watchdog.wait_for_engine_failure(device.services.recognizer))
    assert failure == "the engine fails: the engine is closed"


def test_daemon_bills_right_after_start_and_reports_review_status(start_daemon, tmp_path):
    address, path = f"127.0.0.1:{find_free_port()}", tmp_path / "tray.jpg"
    path.write_bytes(create_jpeg("rice"))
    client = start_daemon("--metrics", address).client
    assert client.classify_items(path).totals.needs_review  # The device has no classes.
    status = client.status()
    assert (status.detector_state, status.detector_engine[:8]) == ("ready", "openvino")
    command = "classify", "--items", "--server", client.target, path
    assert "%; needs review: " in run_cli(*command, "--draw", tmp_path / "drawings").stdout
    assert json.loads(run_cli(*command, "--json").stdout)["totals"]["review_reasons"]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as response:
        assert b'plateful_bills_total{result="needs_review"} 3.0' in response.read()
