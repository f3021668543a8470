"""Rollbacks on a real daemon: they pre-empt staging, and `serve --bundle` does not undo them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from plateful import errors
from plateful.device.options import DeviceOptions
from plateful.device.stage_jobs import StageJob
from plateful.device.startup import open_device
from plateful.domain.release_state import ReleaseState
from plateful.storage import state
from support.helpers import DISH_LABELS, create_jpeg, create_samples, run_cli, wait_until
from support.staging import stage_bundle, upload_bundle

TIMEOUT_SECONDS = 90


@pytest.fixture
def restart_device(tmp_path, release_factory):
    """A function that opens the device in this process, with `--bundle` set to a release."""
    (data_directory := tmp_path / "data").mkdir()
    return lambda release: open_device(
        DeviceOptions(
            data_directory,
            release_factory.create_release(release),
            trust=(release_factory.public_key_path,),
        )
    )


@pytest.fixture
def stage_release(release_factory):
    """A function that stages a release on a device in this process."""
    return lambda device, release: stage_bundle(device, release_factory.create_release(release))


def get_slot_numbers(device):
    releases = device.releases
    return [slot and slot.release for slot in (releases.previous, releases.active, releases.staged)]


def test_rolled_back_release_stays_inactive_after_restart(start_daemon, release_factory, tmp_path):
    bundle_path = shutil.copy(release_factory.create_release(1), tmp_path / "bundle.plateful")
    daemon = start_daemon("--bundle", bundle_path, *release_factory.trust_arguments)
    daemon.client.install(shutil.copy(release_factory.create_release(2), bundle_path))
    rollback_arguments = ("update", "rollback", "--server", daemon.client.target)
    assert run_cli(*rollback_arguments).returncode == 0
    assert run_cli(*rollback_arguments, "--release", 2).returncode == 0
    repeated_result = run_cli(*rollback_arguments)
    assert repeated_result.returncode == 1
    assert "no previous release" in repeated_result.stderr
    daemon.kill()

    with (log_path := tmp_path / "log").open("wb") as log_file:
        client = start_daemon(
            "--bundle", bundle_path, *release_factory.trust_arguments, log=log_file
        ).client
    assert client.status().release == 1
    assert "--bundle is not used: it was rolled back" in log_path.read_text()
    assert client.install(bundle_path).release == 2


def test_bundle_option_skips_discarded_superseded_and_invalid_releases(
    restart_device, stage_release, monkeypatch
):
    def fail_to_build(*_):
        raise errors.EngineFailed("injected")

    with restart_device(1) as device:
        stage_release(device, 2)
        device.roll_back(2)
        stage_release(device, 3)
        stage_release(device, 4)
        device.activate()
        stage_release(device, 5)
        device.activate()
        device.roll_back()
        with monkeypatch.context() as patch:
            patch.setattr(DeviceOptions, "open_extractor", fail_to_build)
            with pytest.raises(errors.EngineFailed):
                stage_release(device, 6)
    for release in range(2, 7):
        with restart_device(release) as device:
            assert get_slot_numbers(device) == [None, 1, None]
    with restart_device(7) as device:
        assert get_slot_numbers(device) == [None, 7, None]


def test_bundle_option_does_not_undo_automatic_rollback(restart_device, stage_release):
    with restart_device(1) as device:
        stage_release(device, 2)
        device.activate()
        device.mark_release_failed()
    for _ in range(2):
        with restart_device(2) as device:
            assert get_slot_numbers(device) == [None, 1, None]
            assert "release 2 failed" in device.releases.rollback_cause


def test_bundle_option_preserves_staged_release_and_trial(restart_device, stage_release):
    with restart_device(1) as device:
        stage_release(device, 2)
    for release in 2, 3:
        with restart_device(release) as device:
            assert get_slot_numbers(device) == [None, 1, 2]
    with restart_device(1) as device:
        device.activate()
        device.data_directory.get_bundle_path(device.releases.active).write_bytes(b"corrupt")
    for release in 2, 3:  # The first start repairs the corrupt file.
        with restart_device(release) as device:
            assert get_slot_numbers(device) == [1, 2, None]
            assert device.releases.state is ReleaseState.ON_TRIAL


def test_bundle_option_replaces_corrupt_only_release_and_keeps_staged_one(
    restart_device, stage_release
):
    with restart_device(1) as device:
        stage_release(device, 3)
        device.data_directory.get_bundle_path(device.releases.active).write_bytes(b"corrupt")
    with restart_device(2) as device:
        assert get_slot_numbers(device) == [None, 2, 3]


def test_rejections_outlive_restore_without_bundle(restart_device, stage_release):
    with restart_device(1) as device:
        stage_release(device, 2)
        device.roll_back(2)
        with device.services.database.write_transaction() as db:
            state.delete_releases(db)
    with pytest.raises(errors.BadBundle, match="rejected"), restart_device(2):
        pass
    for release in 1, 2:
        with restart_device(release) as device:
            assert get_slot_numbers(device) == [None, 1, None]


@pytest.mark.parametrize("step_count", [1, 2, 3])
def test_preempted_stage_never_commits(restart_device, stage_release, release_factory, step_count):
    with restart_device(1) as device:
        stage_release(device, 2)
        device.activate()
        upload_path = upload_bundle(device, release_factory.create_release(3))
        steps = device.stage(upload_path, job=StageJob())
        for _ in range(step_count):
            next(steps)
        device.roll_back()
        with pytest.raises(errors.WrongState, match="cancelled by a rollback"):
            list(steps)
        assert get_slot_numbers(device) == [None, 1, None]


@pytest.mark.parametrize(("release", "expected_release"), [(0, 0), (2, 1)])
def test_rollback_preempts_engine_build(
    start_faulty_daemon, fault_directory, release_factory, tmp_path, release, expected_release
):
    daemon = start_faulty_daemon(*release_factory.trust_arguments)
    client, blocked_path = daemon.client, fault_directory / "blocked"
    client.learn(create_samples(*DISH_LABELS))
    client.install(release_factory.create_release(1))
    (fault_directory / "open.after.block").touch()
    with ThreadPoolExecutor() as pool:
        try:
            install_future = pool.submit(
                client.install, release_factory.create_release(2), force=True
            )
            wait_until(blocked_path.exists)
            assert pool.submit(client.roll_back, 9).result(TIMEOUT_SECONDS).release == 1
            assert not install_future.done()
            status = pool.submit(client.roll_back, release).result(TIMEOUT_SECONDS)
            assert status.release == expected_release
            with pytest.raises(errors.WrongState, match="cancelled by a rollback"):
                install_future.result(TIMEOUT_SECONDS)
        finally:
            blocked_path.unlink(missing_ok=True)
    status = client.commit()  # Runs after the pre-empted build has returned.
    assert not status.HasField("staged_release")
    assert client.classify(create_jpeg("rice")).label == "rice"
    assert len(list((tmp_path / "data/bundles").iterdir())) == 1 + expected_release
    daemon.kill()
    client = start_faulty_daemon(
        "--bundle", release_factory.create_release(2), *release_factory.trust_arguments
    ).client
    assert client.status().release == expected_release
    assert client.install(release_factory.create_release(2), force=True).release == 2
