"""Every released format opens with no data loss. stored/make.py wrote the files."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from plateful.bundles.bundle import BUNDLE_FORMAT
from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.formats import packs
from plateful.storage.database import MIGRATIONS
from plateful.testing.daemon_process import launch_daemon
from stored.make import create_small_image
from support.helpers import get_sample_counts

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def parametrize_versions(pattern, latest_version):
    return pytest.mark.parametrize(
        "path", [STORED_DIRECTORY / pattern.format(index + 1) for index in range(latest_version)]
    )


def assert_samples_and_attributes(client):
    sample_counts = {label: count for label, count in get_sample_counts(client).items() if count}
    assert sample_counts == {"pizza": 3, "salad": 3}
    candidate = client.classify(create_small_image("pizza", 0)).candidates[0]
    assert (candidate.label, candidate.attributes.price, candidate.attributes.sku) == (
        "pizza",
        "3.50",
        "007",
    )
    assert (candidate.attributes.allergens, candidate.attributes.custom) == (
        ["milk"],
        {"shelf": "4"},
    )


def assert_device_state(data_directory):
    with launch_daemon(data_directory) as daemon:
        client = daemon.client
        assert_samples_and_attributes(client)
        assert (client.status().release, next(client.menus()).labels) == (3, ["pizza"])
        assert [change.kind for change in client.history()][:3] == ["forget", "menu", "attributes"]
        client.undo()
        assert get_sample_counts(client)["blueberries"] == 3


@parametrize_versions("data-{}.zip", len(MIGRATIONS))
def test_released_data_directory_opens(path, tmp_path):
    shutil.unpack_archive(path, tmp_path)
    assert_device_state(tmp_path)


def test_data_format_4_keeps_names_review_queue_and_default_menu(tmp_path):
    shutil.unpack_archive(STORED_DIRECTORY / "data-4.zip", tmp_path)
    with closing(sqlite3.connect(DataDirectory(tmp_path).database_path)) as db, db:
        db.execute("UPDATE review_entries SET time = ?", (int(time.time()),))  # Entries expire.
    with launch_daemon(tmp_path) as daemon:
        client = daemon.client
        (entry,) = client.list_review_entries()
        assert client.get_review_image(entry.id)
        assert client.status().default_menu == "today"
        client.export_pack(tmp_path / "soup.lessons", ["soup"])
        (message,) = (m for m in packs.read_pack(tmp_path / "soup.lessons") if m.label)
        assert (message.attributes.by_name, len(message.name_embedding)) == (True, 2 * 768)


@parametrize_versions("backup-{}.backup", backups.BACKUP.version)
def test_released_backup_restores(path, tmp_path):
    backups.restore_backup(path, DataDirectory(tmp_path))
    assert_device_state(tmp_path)


@parametrize_versions("pack-{}.lessons", packs.PACK_FORMAT.version)
def test_released_pack_imports(path, empty_client):
    empty_client.import_pack(path, restore_deleted=True)  # The other packs have the same images.
    if path.name != "pack-1.lessons":  # stored/make_pack.py adds an empty class and a tray.
        (tray,) = empty_client.samples("background")
        assert [box.label for box in tray.boxes] == ["tomato", "lettuce"]
        (pie,) = (c for c in empty_client.classes(include_empty=True) if not c.samples)
        assert (pie.label, pie.attributes.no_allergens) == ("pie", True)
        for label in ("background", "tomato", "lettuce"):
            empty_client.forget(label)
    assert_samples_and_attributes(empty_client)


@parametrize_versions("bundle-{}.plateful", BUNDLE_FORMAT.version)
def test_released_signed_bundle_installs(path, start_daemon):
    status = start_daemon("--trust", path.with_suffix(".pub")).client.install(path)
    assert (status.model, status.release, status.features) == ("quarters", 3, 12)
