"""The accounting, the limits and the permissions of stored data."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from plateful import errors, limits
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.services.changes.learn import LearnSamples
from plateful.services.changes.menus import SetMenu
from plateful.services.changes.samples import PurgeSamples
from plateful.services.changes.undo import UndoChange
from plateful.storage import database as database_module
from plateful.storage import history, maintenance
from plateful.storage.samples import NewSample
from plateful.storage.spool import SampleSpool
from support import colour_detector
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    encode_image,
    run_cli,
    write_files,
)
from support.trays import create_trays, draw_tray, get_bill_items

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def services(tmp_path, bundle):
    with open_device(DeviceOptions(tmp_path, bundle.path, storage_budget=limits.MIB)) as device:
        yield device.services


def learn_image(services, label):
    return services.change_runner.apply_change(
        LearnSamples([services.preparer.prepare_sample(label, "", create_jpeg(label))])
    ).entry.change


def test_status_counts_every_file_and_purge_shrinks_database(start_daemon, tmp_path):
    client, data_directory = start_daemon().client, tmp_path / "data"
    client.learn(create_samples(*DISH_LABELS))
    write_files(data_directory, {"replaced-1/bundles/file": bytes(100), "notes": bytes(7)})
    status = client.status()
    sizes = [path.stat().st_size for path in data_directory.rglob("*") if path.is_file()]
    assert status.data_directory_bytes == sum(sizes)
    assert (status.replaced_bytes, status.other_bytes, status.spool_bytes) == (100, 7, 0)
    assert status.storage_bytes == status.database_bytes
    client.forget("rice", purge=True)
    assert client.status().database_bytes < status.database_bytes


def test_tray_caches_fit_in_budget_and_eviction_changes_no_prediction(start_daemon, tmp_path):
    program = colour_detector.PROGRAM
    unlimited_client = start_daemon(data=tmp_path / "unlimited", program=program).client
    limited_client = start_daemon("--storage-mib", "1", program=program).client
    image, items = draw_tray("rice", "salad", seed=4)
    for client in (unlimited_client, limited_client):
        client.learn(create_trays())
        client.learn([(items, encode_image(image))])
    assert unlimited_client.status().storage_bytes > limits.MIB
    assert (tmp_path / "data/lessons.sqlite").stat().st_size <= limits.MIB
    assert get_bill_items(limited_client) == get_bill_items(unlimited_client)


def test_purge_enables_auto_vacuum_in_released_data_directory(tmp_path):
    shutil.unpack_archive(STORED_DIRECTORY / "data-2.zip", tmp_path)
    with open_device(DeviceOptions(tmp_path)) as device:
        device.services.change_runner.apply_change(PurgeSamples())
        with device.services.database.read_transaction() as db:
            assert db.execute("PRAGMA auto_vacuum").fetchone() == (1,)
            assert db.execute("PRAGMA freelist_count").fetchone() == (0,)


def test_learn_fails_while_blocked_wal_is_over_limit(services, monkeypatch):
    monkeypatch.setattr(database_module, "MAX_BLOCKED_WAL_BYTES", 1)
    with closing(sqlite3.connect(services.database.path)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM jpegs;")
        services.change_runner.apply_change(PurgeSamples())
        with pytest.raises(errors.StorageFull, match="checkpoint"):
            learn_image(services, "rice")
    assert learn_image(services, "rice").kind == "lesson"


def test_pruning_keeps_recent_and_referenced_changes(services):
    first_change = learn_image(services, "rice")
    undo = services.change_runner.apply_change(UndoChange(learn_image(services, "salad").id)).entry
    for index in range(130):
        services.change_runner.apply_change(SetMenu(f"menu {index}", ["rice"]))
    maintenance.prune_history(services.database, storage_budget=0)
    with services.database.read_transaction() as db:
        assert len(history.list_changes(db, 0, 1000)) == 103
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []
    services.change_runner.apply_change(UndoChange(undo.change.id))
    services.change_runner.apply_change(UndoChange(first_change.id))
    assert [record.label for record in services.recognizer.snapshot.classes] == ["salad"]


def test_concurrent_spools_share_storage_budget(services, tmp_path):
    with closing(SampleSpool(tmp_path)) as first, closing(SampleSpool(tmp_path)) as second:
        for spool in (first, second):
            spool.append(NewSample("rice", "", bytes(600_000), b"", ""))
        with pytest.raises(errors.Overloaded):
            learn_image(services, "rice")
    assert learn_image(services, "rice").kind == "lesson"


def test_restore_limits_replaced_directories(tmp_path):
    for _ in range(backups.MAX_REPLACED_DIRECTORIES + 1):
        backups.restore_backup(
            STORED_DIRECTORY / "backup-1.backup", DataDirectory(tmp_path), replace=True
        )
    with pytest.raises(errors.FileExists, match="move or delete"):
        backups.restore_backup(
            STORED_DIRECTORY / "backup-1.backup", DataDirectory(tmp_path), replace=True
        )


def test_files_with_images_and_their_new_directories_are_owner_only(client, tmp_path):
    for command in (
        ("export", "pack", tmp_path / "packs/new/pack"),
        ("export", "folders", tmp_path / "images/new"),
        ("backup", tmp_path / "backups/new/backup"),
        ("samples", "save", next(client.samples()).id, tmp_path / "sample.jpg"),
    ):
        assert run_cli(*command, "--server", client.target, umask=0).returncode == 0
    result = run_cli(
        "restore", tmp_path / "backups/new/backup", "--data", tmp_path / "a/b", umask=0
    )
    assert result.returncode == 0
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
