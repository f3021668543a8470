"""Stored trays open whole. stored/make_trays.py wrote them; 0.1.0 had the boxes in the JPEG."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from plateful.device import backups
from plateful.device.data_directory import DataDirectory
from plateful.imaging.tray_annotations import extract_annotations
from plateful.storage import boxes, samples
from plateful.storage.database import Database
from plateful.storage.transaction import Transaction
from plateful.testing.daemon_process import launch_daemon
from stored.make_trays import BUNDLE_PATH, draw_flat_tray, get_bills
from support import colour_detector
from support.helpers import run_cli

EXPECTED_LABELS = 3 * [["tomato", "lettuce", "cheese"]] + [["cheese", "lettuce", "tomato"]]


@pytest.fixture
def root(tmp_path, archive_name):
    shutil.unpack_archive(BUNDLE_PATH.with_name(archive_name), tmp_path)
    return tmp_path


def launch_released_bundle(data_directory):
    trust = BUNDLE_PATH.with_suffix(".pub")
    return launch_daemon(
        data_directory, "--bundle", BUNDLE_PATH, "--trust", trust, program=colour_detector.PROGRAM
    )


def assert_trays_and_bills(client, root):
    trays = list(client.samples("background"))
    labels = [[box.label for box in tray.boxes] for tray in trays]
    assert sorted(labels) == sorted(EXPECTED_LABELS)
    expected_boxes = {box for seed in range(3) for _, box in draw_flat_tray(seed)[0]}
    assert expected_boxes == {
        tuple(map(round, (box.left * 512, box.top * 384, box.right * 512, box.bottom * 384)))
        for tray in trays
        for box in tray.boxes
    }
    jpegs = {client.sample_photo(tray.id) for tray in trays}
    assert len(jpegs) == 3
    assert not any(b"plateful boxes" in jpeg for jpeg in jpegs)
    expected_bills = json.loads((root / "bills.json").read_text())
    assert len(expected_bills) == 6
    for actual, expected in zip(get_bills(client), expected_bills, strict=True):
        # The expected boxes are those of the release's own detector.
        assert (actual[0], actual[1:5]) == (expected[0], pytest.approx(expected[1:5], abs=15))
    assert not client.import_pack(root / "pack").HasField("change")


@pytest.mark.parametrize(
    ("archive_name", "source"),
    [
        *(("trays-0.1.0.zip", source) for source in ("data", "backup", "pack", "classes")),
        ("trays-data-3.zip", "backup"),
    ],
)
def test_released_trays_keep_boxes_and_bills(root, source):
    data_directory = root / ("data" if source == "data" else "new")
    if source == "backup":
        backups.restore_backup(root / source, DataDirectory(data_directory))
    with launch_released_bundle(data_directory) as daemon:
        if source in ("pack", "classes"):
            command = "import" if source == "pack" else "teach"
            result = run_cli(command, root / source, "--server", daemon.client.target)
            assert result.returncode == 0, result.stderr
        assert_trays_and_bills(daemon.client, root)


@pytest.mark.parametrize("archive_name", ["trays-0.1.0.zip"])
def test_tray_that_is_corrupt_during_migration_can_be_repaired(root):
    with closing(sqlite3.connect(path := root / "data/lessons.sqlite")) as db, db:
        query = "SELECT id, photo, data FROM samples JOIN jpegs USING (photo) ORDER BY id DESC"
        tray_id, image_id, annotated_jpeg = db.execute(query).fetchone()
        db.execute("UPDATE jpegs SET data = X'00' WHERE photo = ?", (image_id,))
    jpeg, expected = extract_annotations(annotated_jpeg)
    with closing(Database(path)) as database, database.write_transaction() as db:
        assert [box.label for box in boxes.list_boxes(db, tray_id)] == EXPECTED_LABELS[-1]
        sample = samples.NewSample("background", "", jpeg, b"", "", boxes=tuple(expected))
        assert samples.repair_image(Transaction(db), sample)
        assert samples.read_jpeg(db, database.verifier, tray_id) == jpeg
        assert [box.box for box in boxes.list_boxes(db, tray_id)] == [box.box for box in expected]
        assert not db.execute("PRAGMA foreign_key_check").fetchall()
