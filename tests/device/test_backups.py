"""Backups of a real daemon, and their restores."""

import pytest

from plateful import errors
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.testing.daemon_process import launch_daemon
from support.helpers import (
    DISH_LABELS,
    create_samples,
    get_predictions,
    get_sample_counts,
    run_cli,
)


def test_restore_reproduces_whole_device(start_daemon, release_factory, tmp_path):
    client = start_daemon(*release_factory.trust_arguments).client
    client.learn(create_samples(*DISH_LABELS, "blueberries"), request_id="first")
    client.install(release_factory.create_release(1))
    client.update_attributes([parse_attributes_update("rice", {"price": "3.50"})])
    client.set_menu("today", ["rice"])
    client.forget("blueberries")
    backup_path, restored_directory = tmp_path / "device.backup", tmp_path / "new"
    assert run_cli("backup", backup_path, "--server", client.target).returncode == 0
    assert backup_path.stat().st_mode & 0o077 == 0
    assert run_cli("restore", backup_path, "--data", restored_directory).returncode == 0

    other_client = start_daemon(data=restored_directory).client
    assert get_predictions(other_client) == get_predictions(client)
    for method_name in "classes", "history", "samples", "menus":
        assert list(getattr(other_client, method_name)()) == list(getattr(client, method_name)())
    assert (other_client.status().release, other_client.status().extracted_at_start) == (1, 0)
    assert (
        other_client.learn(
            create_samples(*DISH_LABELS, "blueberries"), request_id="first"
        ).change.id
        == 1
    )
    other_client.undo()
    assert get_sample_counts(other_client)["blueberries"] == 4


def test_restore_preserves_existing_data(client, start_daemon, tmp_path):
    client.back_up(backup_path := tmp_path / "backup")
    daemon, data_directory = start_daemon(), DataDirectory(tmp_path / "data")
    daemon.client.learn(create_samples("blueberries"))
    with pytest.raises(errors.FolderInUse):
        backups.restore_backup(backup_path, data_directory, replace=True)
    daemon.kill()
    with pytest.raises(errors.FileExists, match="--replace"):
        backups.restore_backup(backup_path, data_directory)
    (corrupt_path := tmp_path / "corrupt").write_bytes(
        backup_path.read_bytes().replace(b"JFIF", b"JFIG")
    )
    with pytest.raises(errors.BadBackup):
        backups.restore_backup(corrupt_path, data_directory, replace=True)
    _, replaced_directory = backups.restore_backup(backup_path, data_directory, replace=True)
    assert get_predictions(start_daemon().client) == get_predictions(client)
    with launch_daemon(replaced_directory) as replaced_daemon:
        assert get_sample_counts(replaced_daemon.client) == {"blueberries": 4}
