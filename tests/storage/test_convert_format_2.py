"""The migration to data format 3 is atomic, and keeps the catalog, the history and its undos."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import msgspec
import pytest

from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import SampleFilter
from plateful.errors import StorageFull
from plateful.services.changes.undo import UndoChange
from plateful.storage import catalog, history, samples
from plateful.storage import database as database_module
from plateful.storage.convert_format_2 import convert_format_2
from plateful.storage.database import Database
from plateful.storage.transaction import Transaction, insert_edits

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
HISTORIES_PATH = STORED_DIRECTORY / "histories-2.zip"
"""Written by stored/make_histories.py."""


def assert_catalog(db, expected):
    records = {record.id: record for record in catalog.list_classes(db) if record.sample_count}
    assert {
        r.label: (r.attributes, [s.id for s in samples.list_samples(db, SampleFilter(r.uuid))])
        for r in records.values()
    } == {
        label: (msgspec.convert(attributes, Attributes), sample_ids)
        for label, (attributes, sample_ids) in expected["classes"].items()
    }
    assert {
        menu.name: [records[i].label for i in menu.class_ids if i in records]
        for menu in catalog.list_menus(db)
    } == expected["menus"]


def undo_change(db, change_id):
    transaction = Transaction(db, history.begin_change(db, "undo", "", b""))
    UndoChange(change_id).apply(transaction)
    transaction.write_values()
    insert_edits(db, transaction.change_id, transaction.edits)


def assert_migrated_history(database, expected):
    with database.write_transaction() as db:
        assert db.execute("PRAGMA foreign_key_check").fetchall() == []
        assert_catalog(db, expected["catalog"])
        assert list(map(asdict, history.list_changes(db, 0, -1))) == expected["history"]
        attributes = {record.label: record.attributes for record in catalog.list_classes(db)}
        for label, values in expected["attributes"].items():
            assert attributes.get(label, Attributes()) == msgspec.convert(values, Attributes)
        for sequence in expected["undos"]:
            db.execute("SAVEPOINT sequence")
            for change_id, expected_catalog in sequence:
                undo_change(db, change_id)
                assert_catalog(db, expected_catalog)
            db.execute("ROLLBACK TO sequence")


@pytest.mark.parametrize("seed", range(4))
def test_migration_keeps_catalog_history_and_undos(seed, tmp_path):
    with zipfile.ZipFile(HISTORIES_PATH) as archive:
        expected = json.loads(archive.read(f"{seed}/expected.json"))
        backup_path = Path(archive.extract(f"{seed}/backup", tmp_path))
    backups.restore_backup(backup_path, data_directory := DataDirectory(tmp_path / "data"))
    with closing(Database(data_directory.database_path)) as database:
        assert_migrated_history(database, expected)


def test_failed_migration_leaves_format_2_unchanged(tmp_path, monkeypatch):
    def dump_database():
        with closing(sqlite3.connect(path)) as db:
            return [*db.execute("PRAGMA user_version"), *db.iterdump()]

    def convert_and_fail(db):
        convert_format_2(db)
        raise sqlite3.OperationalError("database or disk is full")

    shutil.unpack_archive(STORED_DIRECTORY / "data-2.zip", tmp_path)
    path = DataDirectory(tmp_path).database_path
    expected = dump_database()
    monkeypatch.setattr(database_module, "convert_format_2", convert_and_fail)
    with pytest.raises(StorageFull):
        Database(path)
    monkeypatch.undo()
    assert dump_database() == expected
    with closing(Database(path)) as database, database.read_transaction() as db:
        assert [record.label for record in catalog.list_classes(db)] == ["pizza", "salad"]
