"""Changes that the released version stored can be undone, and their retries are recognised."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from plateful import errors
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.testing.daemon_process import launch_daemon
from support.helpers import get_sample_counts

RELEASED_DATA_DIRECTORY = Path(__file__).parents[1] / "stored/data-2.zip"

RENAME_UNDO_RECORD = (
    rb'{"classes":{"1":["pizza","{\"sku\":\"007\",\"price\":\"3.50\",\"kcal\":null,'
    rb'\"allergens\":[\"milk\"],\"custom\":{\"shelf\":\"4\"}}"],"5":["pie","{}"]},'
    rb'"menus":{"today":["today","[1]"]},"samples":{"1":1,"2":1,"3":1}}'
)
"""What the released version stores for `rename("pizza", "pie")` in that data directory."""

ATTRIBUTES_UPDATE = parse_attributes_update(
    "pie", {"price": "4", "allergens": "milk", "custom.shelf": "4"}
)
REQUESTS_BY_FINGERPRINT = {
    "b8fa9d2e128864fd8a0f68c38538e44ceb6cbea733db4b64a1fdf9ea9c3b4b77": ("rename", "pizza", "pie"),
    "cdd31b5bb3f28a313ca99a4d98d36d8be24e0c0061493ddcf8760c881cbd39ca": (
        "move_samples",
        [4],
        "pie",
    ),
    "cd804f8b1981330b0a27ffacd0fdf7ac15bc6c6aac1381cfc8824d6e6ed85741": ("merge", "salad", "pie"),
    "36e9eed4e077dfc5beb5e8341855f62cc2ef8ba22359f3db1aaa0dd277330633": (
        "update_attributes",
        [ATTRIBUTES_UPDATE],
    ),
    "92f837c4e25a580aaf4e0a4e35292cb6da6b4876c85132377cc6b8b9fca46931": (
        "set_menu",
        "today",
        ["pie"],
    ),
    "1a723f455bb43d5ca4354e53d20efe92e4f8d8ed939e95b553badd67bac4cec8": ("delete_menu", "today"),
    "5b182a34b682a522a4d46eae3f1c398a72fed03ad06754dec457fcae6ffe2576": ("delete_samples", [1, 2]),
    "b2c269e1450f824edcddde8f079bc1c7f22be2e18ab7223fa0af42dc0b66239e": ("undo",),
    "69b4553bb4139437e8f59ecc4e9664822a9f0d16cd210d59fbc81b20d1ca309c": ("forget", "pie"),
}
"""Client methods with their arguments, by the fingerprint that the released version stores."""


@pytest.fixture
def released_client(tmp_path):
    """A client of a daemon on the released data directory, unpacked in `tmp_path`."""
    shutil.unpack_archive(RELEASED_DATA_DIRECTORY, tmp_path)
    with launch_daemon(tmp_path) as daemon:
        yield daemon.client


def execute_statement(data_directory, statement, *parameters):
    with closing(sqlite3.connect(data_directory / "lessons.sqlite")) as db, db:
        assert db.execute(statement, parameters).rowcount == 1


def get_prices(client):
    return {record.label: record.attributes.price for record in client.classes()}


def test_undo_reverts_released_menu_and_attribute_changes(released_client):
    assert get_prices(released_client)["pizza"] == "3.50"
    assert [menu.name for menu in released_client.menus()] == ["today"]
    for _ in ("forget", "menu", "attributes"):
        released_client.undo()
    assert get_prices(released_client) == {"blueberries": "", "pizza": "", "salad": ""}
    assert list(released_client.menus()) == []


def test_undo_reverts_released_rename(tmp_path):
    shutil.unpack_archive(RELEASED_DATA_DIRECTORY, tmp_path)
    with closing(sqlite3.connect(tmp_path / "lessons.sqlite")) as db, db:
        db.execute(
            "INSERT INTO classes SELECT 5, 'pie', 'pie', attributes FROM classes WHERE id = 1"
        )
        db.execute("UPDATE classes SET attributes = '{}' WHERE id = 1")
        db.execute("UPDATE samples SET class = 5 WHERE class = 1")
        db.execute("UPDATE menus SET classes = '[5]'")
        db.execute(
            "INSERT INTO changes (kind, time, actor, fingerprint, before) "
            "VALUES ('rename', 0, 'local', X'', ?)",
            (RENAME_UNDO_RECORD,),
        )
    with launch_daemon(tmp_path) as daemon:
        client = daemon.client
        assert get_prices(client) == {"pie": "3.50", "salad": ""}
        client.undo()
        assert get_sample_counts(client) == {"pizza": 3, "salad": 3}
        assert get_prices(client)["pizza"] == "3.50"
        assert next(client.menus()).labels == ["pizza"]


def test_learn_recognises_released_request_id(released_client):
    revision = released_client.status().revision
    samples = [("pizza", released_client.sample_photo(sample_id)) for sample_id in (1, 2, 3)]
    assert released_client.learn(samples, request_id="pizza").change.id == 1
    with pytest.raises(errors.RequestIdReused):
        released_client.learn(samples[:2], request_id="pizza")
    assert released_client.status().revision == revision


def test_edits_match_released_fingerprints(released_client, tmp_path):
    for fingerprint, (method_name, *arguments) in REQUESTS_BY_FINGERPRINT.items():
        send_request = getattr(released_client, method_name)
        response = send_request(*arguments, request_id=method_name)
        statement = "UPDATE changes SET fingerprint = ? WHERE request_id = ?"
        execute_statement(tmp_path, statement, bytes.fromhex(fingerprint), method_name)
        assert send_request(*arguments, request_id=method_name) == response
