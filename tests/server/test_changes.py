"""The history, undo, change options and repeated imports, through a real daemon."""

import sqlite3
from contextlib import closing
from datetime import timedelta, timezone

import pytest

from plateful import errors
from plateful.device.data_directory import DataDirectory
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import SAMPLE_SOURCE_CORRECTED
from support.catalog_client import get_attributes, get_class, get_menus, update_attributes
from support.helpers import create_jpeg, create_samples, get_sample_counts


def get_history_entry(client, change):
    return next(entry for entry in client.history() if entry.id == change.id)


def list_edits(change):
    return [(edit.label, edit.field, edit.old_value, edit.new_value) for edit in change.edits]


def test_history_gives_values_and_whether_undo_is_possible(client):
    first = update_attributes(client, "rice", price="1.00").change
    second = update_attributes(client, "rice", price="2.00").change
    client.rename("rice", "pilaf")
    first, second = (get_history_entry(client, change) for change in (first, second))
    assert list_edits(second) == [("pilaf", "price", "1.00", "2.00")]
    assert second.class_ids == [get_class(client, "pilaf").id]
    assert (first.can_undo, second.can_undo) == (False, True)
    assert f"change {second.id} edited it since" in first.undo_error
    client.undo(second.id)
    assert get_history_entry(client, first).can_undo
    assert not get_history_entry(client, second).can_undo


def test_stale_revision_fails_with_what_differs(client):
    revision = client.status().revision
    update_attributes(client, "rice", price="1.00")
    with pytest.raises(errors.StaleRevision, match=r"price of 'rice': '' -> '1\.00'"):
        client.forget("rice", expected_revision=revision)
    options = {"expected_revision": revision + 1, "request_id": f"forget {revision}"}
    assert client.forget("rice", **options) == client.forget("rice", **options)


def test_dry_run_describes_change_and_changes_nothing(client):
    history, classes = list(client.history()), list(client.classes())
    change = client.rename("rice", "pilaf", dry_run=True)
    assert (change.id, list_edits(change)) == (0, [("pilaf", "label", "rice", "pilaf")])
    assert "4 samples" in client.forget("rice", purge=True, dry_run=True).summary
    with pytest.raises(errors.LabelTaken):
        client.rename("rice", "salad", dry_run=True)
    assert (list(client.history()), list(client.classes())) == (history, classes)
    assert client.sample_photo(next(client.samples("rice")).id)


def test_menu_additions_and_removals_are_undone_independently(client):
    client.set_menu("lunch", ["rice"])
    addition = client.update_menu("lunch", add=["salad"])
    removal = client.update_menu("Lunch", add=["pizza"], remove=["rice"])
    assert list_edits(addition) == [("salad", "on_menu", "no", "yes")]
    assert get_menus(client) == {"lunch": ["salad", "pizza"]}
    client.undo(addition.id)
    assert get_menus(client) == {"lunch": ["pizza"]}
    client.undo(removal.id)
    assert get_menus(client) == {"lunch": ["rice"]}
    with pytest.raises(errors.MenuNotFound):
        client.update_menu("dinner", add=["rice"])
    with pytest.raises(errors.BadRequest):
        client.update_menu("lunch", add=["rice"], remove=["Rice"])


def test_price_is_undone_after_purge(client):
    change = update_attributes(client, "rice", price="1.00").change
    client.forget("salad")
    client.purge()
    client.undo(change.id)
    assert get_attributes(client, "rice") == Attributes()


def test_undo_without_id_skips_corrections(client):
    client.learn(create_samples("blueberries"))
    client.correct(create_jpeg("rice"), "rice")
    client.undo()
    assert get_sample_counts(client) == {"pizza": 4, "rice": 5, "salad": 4}


def test_samples_are_filtered_by_time_actor_and_source(client):
    change = client.correct(create_jpeg("rice"), "rice")
    (sample,) = client.samples(source="corrected")
    assert (sample.time, sample.actor) == (change.time, "local")
    assert sample.source == SAMPLE_SOURCE_CORRECTED
    time, second = change.time.ToDatetime(timezone.utc), timedelta(seconds=1)
    assert sample in client.samples(since=time, before=time + second, actor="local")
    for condition in ({"since": time + second}, {"before": time}, {"actor": "loc"}):
        assert sample not in client.samples(**condition)
    client.delete_samples(label="rice", source="taught")
    assert list(client.samples("rice")) == [sample]
    with pytest.raises(errors.SampleNotFound):
        client.delete_samples(actor="nobody")


def test_import_reports_differences_and_purge_erases_them(client, start_daemon, tmp_path):
    other_client, path = start_daemon().client, tmp_path / "pack"
    update_attributes(client, "rice", price="1234.56", sku="rice-sku")
    client.export_pack(path)
    other_client.import_pack(path)
    assert get_class(other_client, "rice").id == get_class(client, "rice").id
    update_attributes(client, "rice", price="6543.21")
    client.export_pack(path)
    response = other_client.import_pack(path)
    expected = [("rice", "price", "1234.56", "6543.21")]
    assert [
        (d.label, d.field, d.device_value, d.request_value) for d in response.differences
    ] == expected
    assert not response.HasField("change")

    (image_path := tmp_path / "rice-file-name.jpg").write_bytes(create_jpeg("rice", 0))
    client.learn([("rice", image_path), ("salad", create_jpeg("salad"))])
    client.export_pack(path)
    assert other_client.import_pack(path).differences  # This outcome is stored.
    assert other_client.learn([("rice", image_path)]).flags
    update_attributes(other_client, "pie", allergens=["pie-allergen"])
    other_client.merge("pie", "rice")
    other_client.merge("rice", "salad")
    other_client.undo()
    other_client.forget("rice", purge=True)
    with closing(sqlite3.connect(DataDirectory(tmp_path / "data").database_path)) as db:
        rows = [db.execute(f"SELECT * FROM {table}").fetchall() for table in ("edits", "changes")]
    for text in ("1234.56", "6543.21", "rice-sku", "pie-allergen", "rice-file-name"):
        assert text not in repr(rows)


def test_undo_of_import_restores_attributes(client, tmp_path):
    change = update_attributes(client, "rice", price="1.00", allergens=["soy"]).change
    client.learn(create_samples("blueberries"))
    update_attributes(client, "blueberries", price="3.00")
    client.export_pack(tmp_path / "pack")
    client.undo(change.id)
    client.forget("blueberries")
    classes = list(client.classes(include_empty=True))
    client.import_pack(tmp_path / "pack", restore_deleted=True)
    assert get_attributes(client, "rice") == Attributes(price="1.00", allergens=["soy"])
    assert get_attributes(client, "blueberries").price == "3.00"
    client.undo()
    assert list(client.classes(include_empty=True)) == classes


@pytest.mark.parametrize("purge", [False, True])
def test_import_skips_and_counts_deleted_samples(client, tmp_path, purge):
    client.export_pack(tmp_path / "pack")
    client.delete_samples([sample.id for sample in client.samples("rice")][:2])
    client.forget("salad")
    if purge:
        client.purge()
    assert client.import_pack(tmp_path / "pack").deleted_count == 6
    assert get_sample_counts(client) == {"pizza": 4, "rice": 2}
