"""Full and read-only disks, and corrupt files."""

import sqlite3
import subprocess
from contextlib import closing

import pytest

from plateful import errors
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.storage.database import WRITE_ERRORS
from support.helpers import (
    DISH_LABELS,
    create_samples,
    fill_disk,
    get_predictions,
    get_sample_counts,
    run_cli,
)


def stop_daemon(daemon, stop_method):
    getattr(daemon.process, stop_method)()
    daemon.process.wait()


@pytest.mark.parametrize("stop_method", ["kill", "terminate"])
def test_full_disk_fails_only_changes(small_tmpfs, start_daemon, tmp_path, stop_method):
    daemon = start_daemon(data=small_tmpfs / "data")
    daemon.client.learn(create_samples(*DISH_LABELS))
    expected_predictions = get_predictions(daemon.client)
    for should_restart in False, True:
        if should_restart:
            stop_daemon(daemon, stop_method)
        fill_disk(small_tmpfs)
        if should_restart:
            daemon = start_daemon(data=small_tmpfs / "data")
        # Both counts exceed the WAL's allocated space, and the larger is spooled to disk.
        for sample_count in 20, 60:
            with pytest.raises(WRITE_ERRORS, match=r"full|No space"):
                daemon.client.learn(create_samples("blueberries", seeds=range(sample_count)))
        assert get_predictions(daemon.client) == expected_predictions
        assert "disk" in daemon.client.status().warnings[0]
        daemon.client.back_up(tmp_path / "backup")
    (small_tmpfs / "filler").unlink()
    daemon.client.learn(create_samples("blueberries"))
    assert (len(get_sample_counts(daemon.client)), list(daemon.client.status().warnings)) == (4, [])


@pytest.mark.parametrize("stop_method", ["kill", "terminate"])
def test_read_only_disk_fails_only_changes(small_tmpfs, start_daemon, tmp_path, stop_method):
    daemon = start_daemon(data=small_tmpfs / "data")
    daemon.client.learn(create_samples(*DISH_LABELS))
    expected_predictions = get_predictions(daemon.client)
    stop_daemon(daemon, stop_method)
    subprocess.run(["mount", "-o", "remount,ro", small_tmpfs], check=True)
    client = start_daemon(data=small_tmpfs / "data").client
    with pytest.raises(errors.StorageFailed, match=r"(?i)read-only"):
        client.learn(create_samples("blueberries"))
    assert get_predictions(client) == expected_predictions
    assert len(list(client.export_samples())) == 12
    client.back_up(tmp_path / "backup")
    subprocess.run(["mount", "-o", "remount,rw", small_tmpfs], check=True)
    client.learn(create_samples("blueberries"))
    assert len(get_sample_counts(client)) == 4


@pytest.fixture
def data_directory(client, tmp_path):
    """A data directory with samples and no daemon. Its backup is `tmp_path / "backup"`."""
    client.back_up(tmp_path / "backup")
    backups.restore_backup(tmp_path / "backup", data_directory := DataDirectory(tmp_path / "data"))
    return data_directory


CORRUPTIONS = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "header overwritten": lambda data: b"x" * 100 + data[100:],
    "pages overwritten": lambda data: data[:8192] + b"x" * (len(data) - 8192),
    "deleted": None,
}


@pytest.mark.parametrize("corruption_name", CORRUPTIONS)
def test_corrupt_database_is_unmodified_and_restorable(data_directory, tmp_path, corruption_name):
    def read_database():
        return (
            data_directory.database_path.read_bytes()
            if data_directory.database_path.exists()
            else None
        )

    if corrupt_content := CORRUPTIONS[corruption_name]:
        data_directory.database_path.write_bytes(corrupt_content(read_database()))
    else:
        data_directory.database_path.unlink()
    corrupted_content = read_database()
    with pytest.raises(errors.DamagedData, match="plateful restore"):
        open_device(DeviceOptions(data_directory.path)).__enter__()
    assert read_database() == corrupted_content
    _, replaced_directory = backups.restore_backup(
        tmp_path / "backup", data_directory, replace=True
    )
    assert (
        corrupted_content is None
        or (replaced_directory / data_directory.database_path.name).read_bytes()
        == corrupted_content
    )
    with open_device(DeviceOptions(data_directory.path)) as device:
        assert len(device.services.recognizer.snapshot.classes) == 3


def test_corrupt_wal_loses_no_change(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.client.learn(create_samples(*DISH_LABELS))
    daemon.kill()
    (wal_path := tmp_path / "data/lessons.sqlite-wal").write_bytes(b"x" * wal_path.stat().st_size)
    assert len(get_sample_counts(start_daemon().client)) == 3


def test_corrupt_image_fails_export_and_stage_with_its_sample_id(
    data_directory, start_daemon, release_factory, tmp_path
):
    with closing(sqlite3.connect(data_directory.database_path)) as db, db:
        db.execute(
            "UPDATE jpegs SET data = substr(data, 2) WHERE photo = (SELECT max(id) FROM photos)"
        )
    client = start_daemon(*release_factory.trust_arguments).client
    corrupt_sample_id = max(sample.id for sample in client.samples())
    for read_images in (
        lambda: client.export_pack(tmp_path / "pack"),
        lambda: client.stage(release_factory.create_release(1)),
    ):
        with pytest.raises(errors.DamagedData, match=f"samples delete {corrupt_sample_id}"):
            read_images()
    client.delete_samples([corrupt_sample_id])
    assert client.install(release_factory.create_release(1)).samples == 11


def test_bundle_option_replaces_corrupt_bundle(data_directory, start_daemon, client, tmp_path):
    next(data_directory.bundle_directory.iterdir()).write_bytes(b"corrupt")
    serve_result = run_cli("serve", "--data", data_directory.path, "--listen", tmp_path / "socket")
    assert "--bundle FILE" in serve_result.stderr
    assert get_predictions(start_daemon().client) == get_predictions(client)
