"""Field masks, currencies, pinned prices and allergen statements, through a real daemon."""

import pytest

from plateful import errors
from plateful.client import Client
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate
from support.catalog_client import get_attributes, update_attributes
from support.helpers import create_jpeg, encode_image
from support.trays import create_trays, draw_tray


def test_update_changes_only_populated_fields_unless_mask_is_wildcard(client):
    update_attributes(client, "rice", sku="007", allergens=["soy"], currency="EUR")
    update_attributes(client, "rice", description="Steamed")
    update_attributes(client, "rice", price="3.50")
    assert get_attributes(client, "rice") == Attributes(
        sku="007", allergens=["soy"], currency="EUR", description="Steamed", price="3.50"
    )
    update_attributes(client, "rice", "*", price="4.00")
    assert get_attributes(client, "rice") == Attributes(price="4.00")
    with pytest.raises(errors.BadRequest, match="'prize' is not one of"):
        update_attributes(client, "rice", "prize")


def test_no_allergens_is_distinct_from_not_stated(client):
    update_attributes(client, "rice", allergens=["soy"])
    update_attributes(client, "rice", "no_allergens")
    assert get_attributes(client, "rice") == Attributes(allergens=["soy"])
    (edit,) = update_attributes(client, "rice", no_allergens=True).change.edits
    assert (edit.field, edit.old_value, edit.new_value) == ("allergens", "soy", "none")
    assert client.classify(create_jpeg("rice")).attributes == Attributes(no_allergens=True)
    update_attributes(client, "rice", "no_allergens")
    assert get_attributes(client, "rice") == Attributes()
    with pytest.raises(errors.BadRequest, match="contradicts"):
        update_attributes(client, "rice", no_allergens=True, allergens=["soy"])


def test_device_has_one_currency(client):
    update_attributes(client, "rice", price="3.50", currency="eur")
    with pytest.raises(errors.BadRequest, match="one currency"):
        update_attributes(client, "pizza", price="300", currency="JPY")
    with pytest.raises(errors.BadRequest, match="price is in EUR"):
        update_attributes(client, "rice", pinned_price="300", currency="JPY")
    update_attributes(client, "pizza", price="5.00", currency="EUR")
    client.update_attributes(
        AttributesUpdate(label=label, attributes=Attributes(price="300", currency="JPY"))
        for label in ("rice", "pizza")
    )
    assert get_attributes(client, "pizza") == Attributes(price="300", currency="JPY")


def test_kiosk_gets_pinned_price_and_export_does_not(client):
    update_attributes(client, "rice", sku="007", price="2.00", pinned_price="1.50")
    update_attributes(client, "rice", price="2.20")
    client.set_menu("lunch", ["rice"])
    expected = Attributes(sku="007", price="1.50")
    with Client(client.target, role="kiosk") as kiosk:
        assert kiosk.classify(create_jpeg("rice")).attributes == expected
        assert [(i.label, i.attributes) for i in kiosk.menu_items("lunch")] == [("rice", expected)]
        assert [item.label for item in kiosk.menu_items()] == ["pizza", "rice", "salad"]
        with pytest.raises(errors.MenuNotFound):
            list(kiosk.menu_items("dinner"))
    assert next(client.export_samples(["rice"])).attributes == Attributes(sku="007", price="2.20")


def test_undo_does_not_restore_price_in_another_currency(client):
    update_attributes(client, "rice", price="2.00", pinned_price="1.50", currency="EUR")
    update_attributes(client, "rice", "pinned_price")
    change_id = client.status().revision
    update_attributes(client, "rice", price="300", currency="JPY")
    with pytest.raises(errors.CannotUndo, match="changed the currency of 'rice'"):
        client.undo(change_id)
    client.undo()
    client.undo(change_id)
    attributes = client.classify(create_jpeg("rice")).attributes
    assert (attributes.price, attributes.currency) == ("1.50", "EUR")


def test_bill_has_currency_pinned_price_and_allergen_completeness(empty_client):
    client, image = empty_client, encode_image(draw_tray("rice", "pizza", seed=9)[0])
    client.learn(create_trays())
    update_attributes(client, "pizza", price="5.00", currency="EUR", allergens=["milk"])
    update_attributes(client, "rice", price="2.00", pinned_price="1.50")
    totals = client.classify_items(image).totals
    assert (totals.price, totals.currency, totals.price_incomplete) == ("6.50", "EUR", False)
    assert (totals.allergens, totals.allergens_incomplete) == (["milk"], True)
    update_attributes(client, "rice", no_allergens=True)
    totals = client.classify_items(image).totals
    assert (totals.allergens, totals.allergens_incomplete) == (["milk"], False)
