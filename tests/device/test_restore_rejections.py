"""A restore does not reactivate a release that the device rolled back or rejected."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from plateful import errors
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from support.helpers import DISH_LABELS, create_samples, get_predictions, run_cli
from support.staging import stage_bundle

RELEASED_BACKUP = Path(__file__).parents[1] / "stored/backup-1.backup"
"""Its active release is 3."""


@pytest.fixture
def options(tmp_path, release_factory):
    """The options of a device on release 1, with a backup of release 2, which it rolled back."""
    (data_directory := tmp_path / "data").mkdir()
    options = DeviceOptions(
        data_directory, release_factory.create_release(1), trust=(release_factory.public_key_path,)
    )
    with open_device(options) as device:
        install_bundle(device, release_factory.create_release(2))
        blocks = backups.stream_backup(device.data_directory, device.services.database)
        (tmp_path / "backup").write_bytes(b"".join(blocks))
        device.roll_back()
    return options


def install_bundle(device, path):
    stage_bundle(device, path)
    device.activate()
    device.commit()


def test_restore_keeps_device_release_and_restores_samples(start_daemon, release_factory, tmp_path):
    daemon = start_daemon(*release_factory.trust_arguments)
    daemon.client.install(release_factory.create_release(1))
    daemon.client.learn(create_samples(*DISH_LABELS))
    expected_predictions = get_predictions(daemon.client)
    daemon.client.install(release_factory.create_release(2))
    daemon.client.back_up(tmp_path / "backup")
    daemon.client.roll_back()
    daemon.client.forget("rice", purge=True)
    daemon.kill()

    for _ in range(2):
        result = run_cli("restore", tmp_path / "backup", "--data", tmp_path / "data", "--replace")
        assert result.returncode == 0
        assert "release 2 was rolled back or rejected" in result.stderr
        assert "keeps release 1" in result.stderr
        assert "corrupt" not in result.stderr
    client = start_daemon("--bundle", release_factory.create_release(2)).client
    assert client.status().release == 1
    assert get_predictions(client) == expected_predictions


def test_restore_without_usable_release_requires_other_bundle(
    options, release_factory, tmp_path, caplog
):
    for path in options.data.glob("bundles/*"):
        path.write_bytes(b"corrupt")
    for _ in range(2):  # The second restore finds rejections, but no slots.
        caplog.clear()
        backups.restore_backup(tmp_path / "backup", DataDirectory(options.data))
        assert "--bundle FILE" in caplog.text
    rejected_options = DeviceOptions(options.data, release_factory.create_release(2))
    with pytest.raises(errors.BadBundle, match="rejected"), open_device(rejected_options):
        pass
    with open_device(options) as device:
        assert device.releases.active.release == 1


def test_restore_serves_release_that_was_installed_again(options, release_factory, tmp_path):
    with open_device(options) as device:
        for release in 2, 3:
            install_bundle(device, release_factory.create_release(release))
    backups.restore_backup(tmp_path / "backup", DataDirectory(options.data))
    with open_device(options) as device:
        assert device.releases.active.release == 2


def test_restore_respects_rollback_stored_without_digest(options):
    data_directory = DataDirectory(options.data)
    with closing(sqlite3.connect(data_directory.database_path)) as db, db:
        db.execute("DELETE FROM state WHERE key GLOB 'rejected *'")
        db.execute(
            "UPDATE state SET value = CAST(json_set(CAST(value AS TEXT), '$.left', 3) AS BLOB)"
        )
    backups.restore_backup(RELEASED_BACKUP, data_directory)
    with open_device(options) as device:
        assert (device.releases.active.release, device.releases.rejected_numbers) == (1, (3,))
