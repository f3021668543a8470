"""Corrupt images and bundles: detection, repair, and their effect on backups and restores."""

import sqlite3
import subprocess
import sys
import threading
import zipfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from plateful import errors
from plateful.device import backups
from plateful.device.backup_format import BACKUP
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.formats.archives import ArchiveWriter
from plateful.storage import state
from plateful.v1.operator_pb2 import Chunk
from support.helpers import (
    DISH_LABELS,
    create_samples,
    get_predictions,
    get_sample_counts,
    run_cli,
    wait_until,
)

RELEASED_BACKUP = Path(__file__).parents[1] / "stored/backup-1.backup"


def flip_byte(data):
    index = len(data) // 2
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def corrupt_image(data_directory, sample_id=1):
    with closing(sqlite3.connect(data_directory / "lessons.sqlite")) as db, db:
        query = "SELECT photo, data FROM samples JOIN jpegs USING (photo) WHERE id = ?"
        image_id, jpeg = db.execute(query, (sample_id,)).fetchone()
        db.execute("UPDATE jpegs SET data = ? WHERE photo = ?", (flip_byte(jpeg), image_id))


def corrupt_bundle(data_directory):
    (path,) = data_directory.glob("bundles/*.plateful")
    path.write_bytes(flip_byte(path.read_bytes()))


def delete_bundle(data_directory):
    (path,) = data_directory.glob("bundles/*.plateful")
    path.unlink()


def get_warnings(client):
    return " ".join(client.status().warnings)


@pytest.mark.parametrize(
    ("corrupt_data", "expected_message", "expected_sample_count"),
    [
        (corrupt_bundle, "bundle", 12),
        (delete_bundle, "bundle", 12),
        (corrupt_image, "samples delete 1`", 11),
    ],
)
def test_backup_of_corrupt_device_keeps_previous_file_and_saves_intact_samples(
    start_daemon, tmp_path, corrupt_data, expected_message, expected_sample_count
):
    client, path = start_daemon().client, tmp_path / "output/device.backup"
    client.learn(create_samples(*DISH_LABELS))
    client.back_up(path)
    previous_content = path.read_bytes()
    corrupt_data(tmp_path / "data")

    result = run_cli("backup", path, "--server", client.target)
    partial_backup_path = path.with_name("device.backup.damaged")
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert str(partial_backup_path) in result.stderr
    assert path.read_bytes() == previous_content
    assert set(path.parent.iterdir()) == {path, partial_backup_path}
    assert expected_message in get_warnings(client)

    result = run_cli("restore", partial_backup_path, "--data", tmp_path / "restored")
    assert (result.returncode, "corrupt" in result.stderr) == (0, True)
    restored_client = start_daemon(data=tmp_path / "restored").client
    assert sum(get_sample_counts(restored_client).values()) == expected_sample_count
    assert get_warnings(restored_client) == ""


@pytest.mark.parametrize("mutate", [flip_byte, lambda data: data[:-100], lambda data: b""])
def test_backup_corrupted_in_transit_replaces_nothing(client, tmp_path, monkeypatch, mutate):
    client.back_up(path := tmp_path / "backup")
    content = path.read_bytes()
    monkeypatch.setattr(client, "_call_streaming_rpc", lambda *_: [Chunk(data=mutate(content))])
    with pytest.raises((errors.BadBackup, errors.DamagedData), match="was not written"):
        client.back_up(path)
    assert path.read_bytes() == content


def test_backup_verification_imports_neither_numpy_nor_pillow(client, tmp_path):
    script = (
        "import sys; from plateful.client import Client; Client(sys.argv[1]).back_up(sys.argv[2]);"
        "assert not {'numpy', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, client.target, tmp_path / "backup"], check=True)
    assert zipfile.is_zipfile(tmp_path / "backup")


def test_released_backup_with_corrupt_bundle_and_image_is_restored(tmp_path, tiny_weights):
    path = tmp_path / "backup"
    with BACKUP.open_reader(RELEASED_BACKUP) as source, path.open("wb") as file:
        writer = ArchiveWriter(BACKUP, file)
        for name in source.digests:
            data = source.read_member(name)
            if name == "bundle/0":
                data = flip_byte(data)
            elif name == "jpegs/0.msgpack":
                (image_id, jpeg), *other_rows = msgspec.msgpack.decode(data)
                data = msgspec.msgpack.encode([(image_id, flip_byte(jpeg)), *other_rows])
            writer.add_member(name, data)
        writer.finish(source.manifest)
    restored, _ = backups.restore_backup(path, DataDirectory(tmp_path / "data"))
    assert (restored.skipped.is_bundle_corrupt, restored.skipped.images) == (True, {1: [1]})
    with open_device(DeviceOptions(tmp_path / "data", weights=tiny_weights)) as device:
        assert (
            sum(record.sample_count for record in device.services.recognizer.snapshot.classes) == 5
        )


@pytest.mark.parametrize("method", ["teach", "import"])
def test_scan_reports_corrupt_image_until_it_is_repaired(start_daemon, tmp_path, method):
    daemon = start_daemon()
    daemon.client.learn(create_samples(*DISH_LABELS))
    daemon.client.export_pack(tmp_path / "pack")
    expected_jpeg, expected_predictions = (
        daemon.client.sample_photo(1),
        get_predictions(daemon.client),
    )
    daemon.kill()
    corrupt_image(tmp_path / "data")

    client = start_daemon().client
    assert "samples delete 1`" in wait_until(lambda: get_warnings(client))
    if method == "teach":
        response = client.learn(create_samples(DISH_LABELS[0], seeds=[0]))
    else:
        response = client.import_pack(tmp_path / "pack")
    assert "repaired 1 corrupt image" in response.change.summary
    assert (client.sample_photo(1), get_predictions(client)) == (
        expected_jpeg,
        expected_predictions,
    )
    assert get_warnings(client) == ""


def test_read_reports_corrupt_image_until_it_is_purged(start_daemon, tmp_path):
    client = start_daemon().client
    client.learn(create_samples(*DISH_LABELS))
    corrupt_image(tmp_path / "data", 2)
    with pytest.raises(errors.DamagedData):
        client.sample_photo(2)
    assert "samples delete 2`" in get_warnings(client)
    client.delete_samples([2])
    assert "removed samples" in get_warnings(client)
    client.purge()
    assert get_warnings(client) == ""


def test_scan_reports_corrupt_bundle_and_stops_when_database_closes(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        corrupt_bundle(tmp_path)
        device.services.warm_up()
        (warning,) = wait_until(device.services.database.verifier.get_warnings)
        assert "--bundle FILE" in warning
    assert "storage maintenance" not in [thread.name for thread in threading.enumerate()]


def test_restore_keeps_revocations_rejected_releases_and_unknown_files(tmp_path):
    directory = DataDirectory(tmp_path)
    backups.restore_backup(RELEASED_BACKUP, directory)
    expected_state = {
        "revoked 00": b"list",
        "rejected releases": b'["ab"]',
        "rejected release numbers": b"[7]",
    }
    with closing(sqlite3.connect(directory.database_path)) as db, db:
        for key, value in expected_state.items():
            state.put_value(db, key, value)
    (tmp_path / "notes").write_text("content")
    backups.restore_backup(RELEASED_BACKUP, directory, replace=True)
    with closing(sqlite3.connect(directory.database_path)) as db:
        assert {key: state.get_value(db, key) for key in expected_state} == expected_state
    assert (tmp_path / "notes").read_text() == "content"
