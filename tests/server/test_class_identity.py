"""Attributes and menu entries stay with their class, through a real daemon."""

import uuid

import pytest

from plateful import errors
from plateful.domain.attributes import is_valid_gtin
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate
from support.catalog_client import get_attributes, get_class, get_menus, update_attributes
from support.helpers import create_jpeg, get_sample_counts

RICE_ATTRIBUTES = Attributes(price="2.00", allergens=["soy"], sku="1001")
BARCODE = "4006381333931"


@pytest.fixture
def rice_id(client):
    """The id of "rice", which has `RICE_ATTRIBUTES` and is on the menu "lunch" with "salad"."""
    update_attributes(client, "rice", price="2.00", allergens=["soy"], sku="1001")
    client.set_menu("lunch", ["rice", "salad"])
    return get_class(client, "rice").id


def reuse_label(client, method):
    if method == "rename":
        return client.rename("pizza", "rice")
    return client.learn([("rice", create_jpeg("pizza"))]).change


@pytest.mark.parametrize("method", ["rename", "learn"])
@pytest.mark.parametrize("purge", [False, True])
def test_reused_label_inherits_nothing(client, rice_id, method, purge):
    client.forget("rice", purge=purge)
    reuse_label(client, method)
    assert get_class(client, "rice").id != rice_id
    assert get_attributes(client, "rice") == Attributes()
    assert get_menus(client) == {"lunch": ["salad"]}


@pytest.mark.parametrize("method", ["rename", "learn"])
def test_undo_of_forget_fails_until_label_is_free(client, rice_id, method):
    forget_change = client.forget("rice")
    reuse_change = reuse_label(client, method)
    with pytest.raises(errors.CannotUndo, match="already a class 'rice'"):
        client.undo(forget_change.id)
    client.undo(reuse_change.id)
    client.undo(forget_change.id)
    restored = get_class(client, "rice")
    assert (restored.id, restored.samples, restored.attributes) == (rice_id, 4, RICE_ATTRIBUTES)
    assert get_menus(client) == {"lunch": ["rice", "salad"]}


def test_saved_menu_keeps_entry_of_forgotten_class(client, rice_id):
    forget_change = client.forget("rice")
    client.set_menu("lunch", get_menus(client)["lunch"])
    client.undo(forget_change.id)
    assert sorted(get_menus(client)["lunch"]) == ["rice", "salad"]


def test_rename_keeps_attributes_of_untaught_label(client, rice_id):
    update_attributes(client, "pie", allergens=["egg"], price="9.00")
    with pytest.raises(errors.AttributeConflict, match=r"price \('9.00' and '2.00'\)"):
        client.rename("rice", "pie")
    update_attributes(client, "pie", "price")
    client.rename("rice", "pie")
    assert get_class(client, "pie").id == rice_id
    assert get_attributes(client, "pie") == Attributes(
        price="2.00", sku="1001", allergens=["soy", "egg"]
    )
    client.undo()
    assert get_attributes(client, "pie") == Attributes(allergens=["egg"])
    assert get_attributes(client, "rice") == RICE_ATTRIBUTES


def test_rename_rejects_label_of_class_whose_samples_were_deleted(client, rice_id):
    client.delete_samples(label="rice")
    with pytest.raises(errors.LabelTaken):
        client.rename("pizza", "rice")


def test_merge_unites_allergens_and_reports_other_conflicts(client, rice_id):
    update_attributes(client, "pizza", price="5.00", allergens=["milk"])
    with pytest.raises(errors.AttributeConflict, match=r"price \('2.00' and '5.00'\)"):
        client.merge("rice", "pizza")
    client.merge("rice", "pizza", force=True)
    expected = Attributes(price="5.00", sku="1001", allergens=["milk", "soy"])
    assert get_attributes(client, "pizza") == expected
    assert get_menus(client) == {"lunch": ["pizza", "salad"]}
    assert {sample.label for sample in client.samples(rice_id)} == {"pizza"}


def test_merge_does_not_extend_no_allergens_to_unstated_class(client):
    update_attributes(client, "salad", no_allergens=True)
    client.merge("rice", "salad")
    assert get_attributes(client, "salad") == Attributes()


def test_undo_cannot_drop_allergen_through_merge(client, rice_id):
    attributes_change = update_attributes(client, "rice", allergens=["peanut"]).change
    client.merge("rice", "pizza")
    with pytest.raises(errors.CannotUndo, match="edited it since"):
        client.undo(attributes_change.id)
    undo_change = client.undo()
    update_attributes(client, "rice", kcal=100)
    with pytest.raises(errors.CannotUndo, match="would have attributes"):
        client.undo(undo_change.id)


def test_redo_of_merge_fails_if_target_would_lack_allergen(client, rice_id):
    update_attributes(client, "pizza", allergens=["soy"])
    client.merge("rice", "pizza")
    undo_change = client.undo()
    update_attributes(client, "pizza", allergens=["milk"])
    assert not next(change for change in client.history() if change.id == undo_change.id).can_undo
    with pytest.raises(errors.CannotUndo, match="would lack the allergen 'soy'"):
        client.undo(undo_change.id)


@pytest.mark.parametrize(("method", "new_label"), [("rename", "pilaf"), ("merge", "salad")])
def test_attributes_under_former_label_fail_with_new_label(client, method, new_label):
    getattr(client, method)("rice", new_label)
    with pytest.raises(errors.ClassNotFound, match=f"is now '{new_label}'"):
        update_attributes(client, "rice", price="1.00")
    client.undo()
    assert get_sample_counts(client)["rice"] == 4


def test_background_label_is_reserved(client):
    with pytest.raises(errors.BadName, match="reserved"):
        client.rename("rice", "Background")
    with pytest.raises(errors.BadName, match="reserved"):
        client.create_class("background")


def test_class_is_addressed_by_id_sku_and_barcode(client, rice_id):
    update_attributes(client, "1001", barcodes=[BARCODE])
    for seed, reference in enumerate([rice_id, "1001", BARCODE, f"0{BARCODE}"], 10):
        response = client.learn([(reference, create_jpeg("rice", seed))])
        assert [report.class_id for report in response.classes] == [rice_id]
        assert client.correct(create_jpeg("rice", seed + 10), reference).class_ids == [rice_id]
    assert get_sample_counts(client) == {"pizza": 4, "rice": 12, "salad": 4}
    client.rename(BARCODE, "pilaf")
    assert client.classify(create_jpeg("rice")).class_id == rice_id
    assert next(client.menus()).class_ids[0] == rice_id


def test_large_update_is_addressed_by_barcodes(client):
    codes = (f"{number:08d}" for number in range(400))
    barcodes = list(filter(is_valid_gtin, codes))
    client.update_attributes(
        AttributesUpdate(label=f"item {code}", attributes=Attributes(barcodes=[code]))
        for code in barcodes
    )
    response = client.update_attributes(
        AttributesUpdate(label=code.zfill(13), attributes=Attributes(price="1"))
        for code in barcodes
    )
    assert response.untaught == [f"item {code}" for code in barcodes]


def test_ambiguous_identifiers_are_rejected(client, rice_id):
    with pytest.raises(errors.LabelTaken, match="already identifies 'rice'"):
        client.rename("pizza", "1001")
    update_attributes(client, "pizza", sku="1001", barcodes=[BARCODE])
    with pytest.raises(errors.BadRequest, match="shared by"):
        client.correct(create_jpeg("rice"), "1001")
    with pytest.raises(errors.BadRequest, match="already belongs to 'pizza'"):
        update_attributes(client, "rice", barcodes=[f"0{BARCODE}"])
    with pytest.raises(errors.BadRequest, match="not a GTIN"):
        update_attributes(client, "rice", barcodes=["4006381333932"])


def test_uuid_is_a_label_unless_it_is_a_class_id(client, rice_id):
    client.forget("rice")
    with pytest.raises(errors.ClassNotFound, match="was removed"):
        client.learn([(rice_id, create_jpeg("rice"))])
    client.learn([(label := str(uuid.uuid4()), create_jpeg("rice"))])
    assert get_sample_counts(client)[label] == 1
