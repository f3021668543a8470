"""Successful updates, and automatic rollbacks of releases that fail."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from plateful import errors
from plateful.bundles import signing
from plateful.bundles.bundle import read_bundle
from plateful.cli import main
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.engines import tensorrt
from support.gate_bundles import write_weak_bundle
from support.gpu.gpu_double import fake_gpu
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    get_predictions,
    get_sample_counts,
    inject_engine_failure,
    run_cli,
)
from support.staging import stage_bundle


def get_release_fields(status):
    optional_fields = [
        getattr(status, name) if status.HasField(name) else None
        for name in ("staged_release", "previous_release")
    ]
    return status.release, status.on_trial, *optional_fields


def test_cli_signs_installs_and_rolls_back_release(start_daemon, release_factory, tmp_path):
    bundle_path = shutil.copyfile(
        release_factory.create_unsigned_bundle(1), tmp_path / "new.plateful"
    )
    assert run_cli("keygen", "mine", cwd=tmp_path).returncode == 0
    assert "exists" in run_cli("keygen", "mine", cwd=tmp_path).stderr
    assert (tmp_path / "mine.key").stat().st_mode & 0o077 == 0
    assert (
        run_cli("sign", bundle_path, "--key", tmp_path / "mine.key", "--release", 7).returncode == 0
    )
    daemon = start_daemon("--trust", tmp_path / "mine.pub")
    daemon.client.learn(create_samples(*DISH_LABELS))
    initial_predictions, server_arguments = (
        get_predictions(daemon.client),
        ("--json", "--server", daemon.client.target),
    )

    install_result = run_cli("update", "install", bundle_path, *server_arguments)
    assert json.loads(install_result.stdout)["release"] == 7
    assert "Extracting: 12 of 12" in install_result.stderr
    assert (updated_predictions := get_predictions(daemon.client)) != initial_predictions
    assert [label for label, _ in updated_predictions[:3]] == list(DISH_LABELS)

    daemon.kill()
    client = start_daemon().client  # With its original --bundle.
    assert (get_predictions(client), client.status().extracted_at_start) == (updated_predictions, 0)
    rollback_result = run_cli("update", "rollback", "--json", "--server", client.target)
    assert json.loads(rollback_result.stdout)["release"] == 0
    assert get_predictions(client) == initial_predictions


def test_update_steps_are_idempotent_and_preserve_samples(start_daemon, release_factory, tmp_path):
    client = start_daemon(*release_factory.trust_arguments).client
    for step in client.activate, client.roll_back:
        with pytest.raises(errors.NoSuchRelease):
            step()
    steps = [
        (lambda: client.stage(release_factory.create_release(1)), (0, False, 1, None)),
        (client.activate, (1, True, None, 0)),
        (client.commit, (1, False, None, 0)),
        (lambda: client.install(release_factory.create_release(1)), (1, False, None, 0)),
        (lambda: client.stage(release_factory.create_release(9)), (1, False, 9, 0)),
        (lambda: client.roll_back(9), (1, False, None, 0)),
        (lambda: client.stage(release_factory.create_release(2), force=True), (1, False, 2, 0)),
        (lambda: client.activate(2), (2, True, None, 1)),
        (lambda: client.stage(release_factory.create_release(3), force=True), (2, True, 3, 1)),
        (lambda: client.activate(3), (3, True, None, 1)),  # Release 2 was never committed.
        (lambda: client.roll_back(2), (3, True, None, 1)),
        (lambda: client.roll_back(3), (1, False, None, None)),
    ]
    for index, (step, expected) in enumerate(steps):
        client.learn(create_samples(DISH_LABELS[index % 3], seeds=[index]))
        step()
        status = client.status()
        step()
        assert get_release_fields(status) == get_release_fields(client.status()) == expected
        assert client.status().revision == status.revision
    assert len(list((tmp_path / "data/bundles").iterdir())) == 1
    reference_client = start_daemon(
        "--bundle", release_factory.create_release(1), data=tmp_path / "reference"
    ).client
    reference_client.learn(
        [
            sample
            for seed in range(12)
            for sample in create_samples(DISH_LABELS[seed % 3], seeds=[seed])
        ]
    )
    assert get_predictions(client) == get_predictions(reference_client)
    client.undo()  # Skips the update changes.
    assert sum(get_sample_counts(client).values()) == 11


def test_learn_across_update_uses_new_extractor(start_daemon, release_factory, tmp_path):
    client = start_daemon(*release_factory.trust_arguments).client

    def generate_samples_across_update():
        yield from create_samples(*DISH_LABELS[:2])
        client.install(release_factory.create_release(1))
        yield from create_samples(DISH_LABELS[2])

    client.learn(generate_samples_across_update())
    reference_client = start_daemon(
        "--bundle", release_factory.create_release(1), data=tmp_path / "reference"
    ).client
    reference_client.learn(create_samples(*DISH_LABELS))
    assert get_predictions(client) == get_predictions(reference_client)


def test_staging_blocks_neither_learn_nor_classify(
    start_faulty_daemon, fault_directory, release_factory
):
    client = start_faulty_daemon(*release_factory.trust_arguments).client
    staging_started = threading.Event()
    client.learn(create_samples(*DISH_LABELS[:2]))
    (hang_path := fault_directory / "open.after.hang").touch()
    with ThreadPoolExecutor() as pool:
        install_future = pool.submit(
            client.install,
            release_factory.create_release(1),
            progress=lambda _: staging_started.set(),
        )
        assert staging_started.wait(60)
        client.learn(create_samples("salad"))
        assert client.classify(create_jpeg("salad")).label == "salad"
        assert client.status().release == 0
        hang_path.unlink()
        assert install_future.result().release == 1
    assert client.classify(create_jpeg("salad")).label == "salad"


def test_updates_fail_no_concurrent_request_and_daemon_exits_cleanly(start_daemon, release_factory):
    daemon = start_daemon(*release_factory.trust_arguments)
    client, stop_event = daemon.client, threading.Event()
    client.learn(create_samples(*DISH_LABELS))

    def classify_until_stopped():
        labels = set()
        while not stop_event.is_set():
            labels.add(client.classify(create_jpeg("rice")).candidates[0].label)
        return labels

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(classify_until_stopped) for _ in range(2)]
        try:
            for release in (1, 2):
                client.install(release_factory.create_release(release))
            client.roll_back()
            client.stage(release_factory.create_release(3), shadow_share=1)
        finally:
            stop_event.set()
        assert [future.result() for future in futures] == [{"rice"}] * 2
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0


def test_key_rotation_needs_no_restart(start_daemon, release_factory, tmp_path):
    (key_directory := tmp_path / "keys").mkdir()
    shutil.copy(release_factory.public_key_path, key_directory)
    signing.generate_key_pair(tmp_path / "next.key", key_directory / "next.pub")
    client = start_daemon("--trust", key_directory).client
    client.install(release_factory.create_release(1))
    (key_directory / release_factory.public_key_path.name).unlink()
    with pytest.raises(errors.UntrustedKey):
        client.install(release_factory.create_release(2))
    signing.sign_bundle(
        bundle_path := shutil.copy(release_factory.create_release(2), tmp_path / "b"),
        tmp_path / "next.key",
        2,
    )
    assert client.install(bundle_path).release == 2


def test_less_accurate_release_requires_force(start_daemon, release_factory, bundle, tmp_path):
    worse_path = release_factory.sign_release(write_weak_bundle(bundle, tmp_path / "b", 1), 1)
    client = start_daemon(*release_factory.trust_arguments).client
    client.learn(create_samples(*DISH_LABELS, seeds=range(6)))
    with pytest.raises(errors.WorseRelease, match="--force"):
        client.install(worse_path)
    assert get_release_fields(client.status()) == (0, False, None, None)
    comparison = client.stage(worse_path, force=True).comparison
    assert (comparison.samples, comparison.old_right, comparison.clearly_worse) == (18, 18, True)
    assert client.activate().release == 1


def test_start_rolls_back_corrupt_release(start_daemon, release_factory, tmp_path):
    daemon = start_daemon(*release_factory.trust_arguments)
    daemon.client.learn(create_samples(*DISH_LABELS[:2]))
    daemon.client.install(release_factory.create_release(1))
    daemon.client.learn(create_samples("salad"))
    daemon.kill()
    for bundle_path in (tmp_path / "data/bundles").iterdir():
        if read_bundle(bundle_path).manifest.release:
            bundle_path.write_bytes(b"corrupt")
    client = start_daemon(*release_factory.trust_arguments).client
    assert get_release_fields(client.status()) == (0, False, None, None)
    assert "release 1 failed" in client.status().warnings[0]
    assert client.classify(create_jpeg("salad")).label == "salad"
    assert next(client.history()).actor == "the daemon"
    assert not client.install(release_factory.create_release(1)).warnings


def test_start_rolls_back_trial_release_that_crashes(
    start_faulty_daemon, fault_directory, release_factory
):
    daemon = start_faulty_daemon(*release_factory.trust_arguments)
    daemon.client.stage(release_factory.create_release(1))
    daemon.client.activate()
    daemon.kill()
    for _ in range(2):
        (fault_directory / "open.after.die").touch()
        with pytest.raises(errors.Unavailable):
            start_faulty_daemon()
    client = start_faulty_daemon().client
    assert client.status().release == 0
    with pytest.raises(errors.NoSuchRelease, match="crashed"):
        client.commit(1)


def test_engine_failure_rolls_back_trial_release(
    start_faulty_daemon, fault_directory, release_factory
):
    client = start_faulty_daemon(*release_factory.trust_arguments).client
    client.stage(release_factory.create_release(1))
    client.activate()
    inject_engine_failure(client, fault_directory / "run.before.fail")
    assert client.wait_until_ready().release == 0


def test_prebuilt_engine_requires_signature_and_matching_platform(
    release_factory, bundle, tmp_path, monkeypatch
):
    def get_detector_network(device):
        return device.services.recognizer.snapshot.extractor.detector.get_network()

    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    bundle_path = shutil.copyfile(
        release_factory.create_unsigned_bundle(1), tmp_path / "new.plateful"
    )
    with fake_gpu():
        assert CliRunner().invoke(main, ["prebuild", str(bundle_path)]).exit_code == 0
    release_factory.sign_release(bundle_path, 1)
    options = DeviceOptions(tmp_path, bundle.path, trust=(release_factory.public_key_path,))
    with fake_gpu() as gpu, open_device(options) as device:
        get_detector_network(device)
        stage_bundle(device, bundle_path)
        device.activate()
        assert len(gpu.builds) == 2
    for version, expected_build_count in ("10.3.0", 0), ("10.16.1", 2):
        with fake_gpu(version) as gpu, open_device(options) as device:
            get_detector_network(device)
            assert (device.releases.active.release, len(gpu.builds)) == (1, expected_build_count)
    (other_directory := tmp_path / "other").mkdir()
    with fake_gpu() as gpu, open_device(DeviceOptions(other_directory, bundle_path)) as device:
        get_detector_network(device)
        assert len(gpu.builds) == 2


def test_stage_rejects_release_that_falls_back_to_cpu(
    release_factory, bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr(tensorrt, "is_gpu_present", lambda: True)
    options = DeviceOptions(tmp_path, bundle.path, trust=(release_factory.public_key_path,))
    with fake_gpu() as gpu, open_device(options) as device:
        device.services.recognizer.snapshot.extractor.detector.get_network()
        gpu.failing["build_serialized_network"] = 2
        with pytest.raises(errors.WorseRelease, match="on the CPU"):
            stage_bundle(device, release_factory.create_release(1))
