"""Tests of the Classes, Menus, History and Status pages, in Chromium with a daemon."""

from urllib.parse import quote

from console_helpers import (
    activate_by_keyboard,
    click_dialog_button,
    focus_by_keyboard,
    get_button,
    has_horizontal_overflow,
    remove_fragment,
    upload_images,
    wait_for_change,
)
from console_network import hold_next_request, lose_next_response, wait_for_held_request
from playwright.sync_api import expect

from plateful.formats.attribute_tables import parse_attributes_update
from support.helpers import create_jpeg, create_samples, get_sample_counts


def get_attributes(client, label):
    """Return the attributes that the daemon stores for the class `label`."""
    return next(info.attributes for info in client.classes() if info.label == label)


def set_attributes(client, label, **values):
    """Return the change that sets attributes from their text."""
    return client.update_attributes([parse_attributes_update(label, values)]).change


def test_class_is_searched_and_its_attributes_and_samples_are_edited(client, open_page):
    client.update_attributes([parse_attributes_update("rice", {"sku": "007", "custom.old": "1"})])
    page = open_page("classes")
    expect(page.locator(".list img[src]")).to_have_count(3)
    page.get_by_label("Search").fill("007")
    expect(page.locator(".list li:visible b")).to_have_text(["rice"])
    page.get_by_role("link", name="rice").click()

    page.get_by_label("Price", exact=True).fill("cheap")
    get_button(page, "Save").click()
    expect(page.locator("#toast")).to_contain_text("'cheap' is not a number")
    client.update_attributes([parse_attributes_update("rice", {"sku": "008"})])
    get_button(page, "Remove this attribute").click()
    get_button(page, "Add an attribute").click()
    field_values = {"Price": "3,5", "Allergens": "soy, egg", "'s name": "shelf", "'s value": "4"}
    for field_label, value in field_values.items():
        page.get_by_label(field_label).first.fill(value)
    get_button(page, "Save").click()
    wait_for_change(page, "attributes")
    actual = get_attributes(client, "rice")
    assert (actual.sku, actual.price, actual.allergens) == ("008", "3.50", ["soy", "egg"])
    assert actual.custom == {"shelf": "4"}
    assert not has_horizontal_overflow(page)

    page.get_by_role("checkbox").first.check()
    get_button(page, "Delete").click()
    wait_for_change(page, "Deleted")
    page.get_by_role("checkbox").first.check()
    get_button(page, "Move").click()
    page.get_by_role("dialog").get_by_role("button", name="salad").click()
    wait_for_change(page, "Moved")
    assert get_sample_counts(client) == {"pizza": 4, "rice": 2, "salad": 5}


def test_class_is_renamed_merged_forgotten_and_restored_by_undo(client, open_page):
    page = open_page("class?label=RICE")
    get_button(page, "Rename").click()
    page.get_by_label("New name").fill("Pizza")
    click_dialog_button(page, "Rename")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("izza")
    page.get_by_label("New name").fill("Risotto")
    click_dialog_button(page, "Rename")
    wait_for_change(page, "Renamed")
    expect(page.locator("h1")).to_have_text("Risotto")

    get_button(page, "Merge").click()
    page.get_by_role("dialog").get_by_role("button", name="pizza").click()
    click_dialog_button(page, "Merge")
    expect(page.locator("h1")).to_have_text("pizza")
    assert get_sample_counts(client) == {"pizza": 8, "salad": 4}
    get_button(page, "Forget").click()
    click_dialog_button(page, "Forget")
    wait_for_change(page, "Forgot")
    expect(page.locator(".list b")).to_have_text(["salad"])

    forget_change_id = next(client.history()).id
    undo_change_id = forget_change_id + 1
    page.get_by_role("link", name="History").click()
    get_button(page, f"Undo change {forget_change_id}").click()
    expect(page.locator(".undone").first).to_contain_text(f"undone by change {undo_change_id}")
    expect(get_button(page, f"Redo change {undo_change_id}")).to_have_count(1)
    assert get_sample_counts(client) == {"pizza": 8, "salad": 4}


def test_class_form_shows_and_keeps_currency_barcodes_and_no_allergens(client, open_page):
    values = {"price": "3.50 EUR", "allergens": "none", "barcodes": "96385074", "description": "A"}
    client.update_attributes([parse_attributes_update("rice", values | {"pinned_price": "4"})])
    expected = get_attributes(client, "rice")
    page = open_page("class?label=rice")
    for field_label, value in ("Currency", "EUR"), ("Allergens", "none"), ("Barcodes", "96385074"):
        expect(page.get_by_label(field_label)).to_have_value(value)
    page.get_by_label("Price", exact=True).fill("¥300")
    get_button(page, "Save").click()
    expect(page.locator("#toast")).to_contain_text("cannot be the device's currency")
    page.get_by_label("Price", exact=True).fill("3.80")
    get_button(page, "Save").click()
    wait_for_change(page, "attributes")
    expected.price = "3.80"
    assert get_attributes(client, "rice") == expected


def test_merge_lists_dropped_and_gained_values_and_detects_later_edit(client, open_page):
    set_attributes(client, "rice", price="1", sku="7", allergens="soy", **{"custom.shelf": "a"})
    set_attributes(client, "pizza", price="2", allergens="none", **{"custom.shelf": "b"})
    page = open_page("class?label=rice")

    def open_merge_dialog():
        get_button(page, "Merge").tap()
        page.get_by_role("dialog").get_by_role("button", name="pizza").click()
        return page.get_by_role("dialog", name="Merge “rice” into “pizza”?")

    dialog = open_merge_dialog()
    expect(dialog.locator("ul").first.locator("li")).to_have_text(
        ["The name “rice”", "Price: 1.00 (2.00 is kept)", "shelf: a (b is kept)"]
    )
    for expected in "4 photos", "SKU: 7", "Allergens: none → soy":
        expect(dialog.locator("ul").last).to_contain_text(expected)
    set_attributes(client, "pizza", sku="8")
    get_button(dialog, "Merge").click()
    expect(dialog.get_by_role("alert")).to_contain_text("changed elsewhere")
    assert get_sample_counts(client)["rice"] == 4

    get_button(dialog, "Cancel").click()
    expect(open_merge_dialog()).to_contain_text("SKU: 7 (8 is kept)")
    get_button(dialog, "Merge").click()
    wait_for_change(page, "Merged")
    assert get_sample_counts(client) == {"pizza": 8, "salad": 4}
    assert get_attributes(client, "pizza").price == "2.00"


def test_attribute_input_survives_delete_rename_navigation_and_reload(client, open_page):
    page = open_page("class?label=rice")
    page.get_by_label("Allergens").fill("soy")
    for name in "shelf", "Shelf ":
        get_button(page, "Add an attribute").click()
        page.keyboard.type(name)
        page.get_by_label("Attribute's value").last.fill("4")
    page.get_by_role("checkbox").first.tap()
    get_button(page, "Delete").tap()
    wait_for_change(page, "Deleted 1 photo of 'rice'")
    get_button(page, "Rename").click()
    page.get_by_label("New name").fill("risotto")
    click_dialog_button(page, "Rename")
    expect(page.locator("h1")).to_have_text("risotto")
    page.get_by_role("link", name="History").click()
    page.go_back()
    page.reload()

    get_button(page, "Save").click()
    expect(page.locator("#toast")).to_contain_text("Two attributes are named “shelf”")
    get_button(page, "Remove this attribute").last.click()
    get_button(page, "Save").click()
    wait_for_change(page, "attributes")
    expect(get_button(page, "Discard changes")).to_be_hidden()
    actual = get_attributes(client, "risotto")
    assert (actual.allergens, actual.custom) == (["soy"], {"shelf": "4"})


def test_attribute_conflict_keeps_input_and_overwrites_nothing(client, open_page):
    page = open_page("class?label=rice")
    page.get_by_label("Allergens").fill("soy")
    page.get_by_label("SKU").fill("1")
    held_requests = hold_next_request(page, "UpdateAttributes")
    get_button(page, "Save").click()
    held_request = wait_for_held_request(page, held_requests)
    set_attributes(client, "rice", allergens="peanuts", sku="2", price="5")  # After the check.
    held_request.continue_()
    expect(page.locator("#toast .error")).to_contain_text("Nothing was saved")
    expect(page.get_by_label("Price", exact=True)).to_have_value("5.00")
    expect(page.get_by_label("Allergens")).to_have_value("soy")
    expect(page.locator("form .notice").first).to_be_in_viewport()
    assert get_attributes(client, "rice").allergens == ["peanuts"]

    get_button(page.locator(".notice", has_text="SKU was set to “2”"), "Use theirs").click()
    expect(page.get_by_label("SKU")).to_have_value("2")
    page.get_by_label("Allergens").fill("soy, peanuts")
    get_button(page.locator(".notice", has_text="“peanuts”"), "Keep mine").click()
    expect(page.locator("form .notice")).to_have_count(0)
    get_button(page, "Save").click()
    wait_for_change(page, "attributes")
    actual = get_attributes(client, "rice")
    assert (actual.allergens, actual.sku, actual.price) == (["soy", "peanuts"], "2", "5.00")


def test_menu_conflict_between_two_tabs_keeps_both_edits_and_class_without_samples(
    client, open_page
):
    client.create_class("pie")
    client.set_menu("today", ["pie"])
    first_tab, second_tab = open_page("menu?name=today"), open_page("menu?name=today")
    expect(second_tab.get_by_role("checkbox", name="pie")).to_be_checked()
    second_tab.get_by_role("checkbox", name="salad").check()
    first_tab.get_by_role("checkbox", name="rice").check()
    client.learn(create_samples("rice", seeds=[9]))  # An unrelated change is no conflict.
    get_button(first_tab, "Save menu").click()
    wait_for_change(first_tab, "today")

    get_button(second_tab, "Save menu").click()
    expect(second_tab.locator("main .notice")).to_contain_text("someone added “rice”")
    assert next(client.menus()).labels == ["pie", "rice"]
    get_button(second_tab, "Keep both").click()
    expect(second_tab.get_by_role("checkbox", name="rice")).to_be_checked()
    get_button(second_tab, "Save menu").click()
    wait_for_change(second_tab, "today")
    assert sorted(next(client.menus()).labels) == ["pie", "rice", "salad"]
    client.forget("pie")


def test_history_offers_undo_only_for_changes_without_conflict(client, open_page):
    first_id, second_id = (set_attributes(client, "rice", sku=sku).id for sku in "12")
    page = open_page("history")
    expect(get_button(page, f"Undo change {second_id}")).to_be_visible()
    expect(get_button(page, f"Undo change {first_id}")).to_have_count(0)
    expect(page.locator(".history li").first).to_contain_text("rice · SKU: 1 → 2")
    expect(page.locator(".history li").nth(1)).to_contain_text("Cannot be undone: ")
    expect(page.locator(".history li").nth(1)).to_contain_text("'1' → '2'")
    get_button(page, f"Undo change {second_id}").click()
    expect(get_button(page, f"Undo change {first_id}")).to_be_visible()


def test_menu_is_created_and_deleted_by_keyboard(client, open_page):
    page = open_page(device="desktop")
    activate_by_keyboard(page, page.get_by_role("link", name="Menus"))
    activate_by_keyboard(page, page.get_by_role("link", name="New menu"))
    focus_by_keyboard(page, page.get_by_label("Name of the menu"))
    page.keyboard.type("today")
    activate_by_keyboard(page, get_button(page, "Save menu"))
    expect(page.locator("#toast")).to_contain_text("at least one class")
    for label in "pizza", "salad":
        activate_by_keyboard(page, page.get_by_role("checkbox", name=label), "Space")
    activate_by_keyboard(page, get_button(page, "Save menu"))
    wait_for_change(page, "today")
    assert [(menu.name, menu.labels) for menu in client.menus()] == [("today", ["pizza", "salad"])]
    activate_by_keyboard(page, page.get_by_role("link", name="today pizza"))
    activate_by_keyboard(page, get_button(page, "Delete menu"))
    wait_for_change(page, "Deleted")
    assert not list(client.menus())


def test_status_page_shows_daemon_status_and_purges(client, open_page):
    client.classify(create_jpeg("pizza"))
    page, status = open_page("status"), client.status()
    for expected in status.model, status.precision, "0, unsigned", "ms, median", "Free on disk":
        expect(page.locator(".status-grid")).to_contain_text(expected)
    assert not has_horizontal_overflow(page)
    client.purge()
    client.correct(create_jpeg("pizza"), "rice")
    client.delete_samples([next(client.samples("rice")).id])
    client.forget("salad")
    get_button(page, "Erase removed photos").click()
    expect(page.get_by_role("dialog").locator("li")).to_have_text(
        [
            "5 removed photos of 'rice', 'salad'.",
            "The attributes of 'salad'.",
            "1 pending in the review queue.",
        ]
    )
    click_dialog_button(page, "Erase")
    wait_for_change(page, "Erased 5 removed photos")
    assert next(client.history()).kind == "purge"


def test_label_with_markup_is_rendered_as_text(client, open_page):
    label = "<img src=x onerror=alert(1)> &amp; \"#?/../%41 `it's` \\ " + "W" * 70
    client.rename("pizza", label)
    client.rename("rice", "__proto__")
    client.update_attributes([parse_attributes_update(label, {"sku": label})])
    client.set_menu(label, [label])
    client.classify(create_jpeg("pizza"), transaction_id="W" * 64)
    client.correct(create_jpeg("pizza"), "salad")
    page = open_page("try")
    base_url = remove_fragment(page.url)
    upload_images(page, create_jpeg("pizza"))
    expect(page.locator("main")).to_contain_text(f"Closest photos of {label}")
    assert not has_horizontal_overflow(page)
    for expected_title, route in [
        ("Classes", "classes"),
        (label, f"class?label={quote(label, '')}"),
        ("Menus", "menus"),
        (label, f"menu?name={quote(label, '')}"),
        ("History", "history"),
        ("Review", "review"),
        ("History", "decisions"),
        ("Classes", "statistics"),
    ]:
        page.goto(f"{base_url}#{route}")
        expect(page.locator("h1")).to_have_text(expected_title)
        expect(page.locator("main")).to_contain_text(label)
        expect(page.locator("main")).not_to_contain_text("it\\'s")
        expect(page.locator("img[onerror], main code:text('it')")).to_have_count(0)
        assert not has_horizontal_overflow(page), route


def test_class_list_fetches_only_thumbnails_near_viewport(empty_client, open_page):
    page, request_urls = open_page(), []
    empty_client.learn([(f"dish {index:03}", create_jpeg("rice")) for index in range(130)])
    page.on("request", lambda request: request_urls.append(request.url))
    page.get_by_role("link", name="Classes").click()
    expect(page.locator(".list li")).to_have_count(130)
    page.get_by_label("Search").fill("129 DISH")
    expect(page.locator(".list li:not([hidden]) img[src]")).to_have_count(1)
    assert 0 < sum(url.endswith("/api/GetSampleImage") for url in request_urls) < 60
    empty_client.undo()  # Faster than the next test's fixture, which removes each class.


def test_spreadsheet_sets_menu_after_column_is_selected_and_preview_is_current(client, open_page):
    client.set_menu("today", ["pizza", "salad"])
    set_attributes(client, "rice", price="2")
    page = open_page("menus")
    page.get_by_role("link", name="Set today's menu").tap()
    get_button(page, "Preview").wait_for()
    upload_images(page, b"Dish,Staff price,Guest's price\nRICE,2.50,3\nPizza,7,8\nSatay,4,5\n")
    preview = page.get_by_role("region", name="Preview")
    expect(preview.get_by_role("alert")).to_contain_text("Select price for the column “Guest")
    page.get_by_label("Column Guest's price").select_option("price")
    expect(preview).to_contain_text("rice · Price: 2.00 → 3.00")
    expect(preview).to_contain_text("Never charged until they have photos: “Satay”")
    expect(preview.locator("ul").nth(0).locator("li")).to_have_text(["rice", "Satay (new class)"])
    expect(preview.locator("ul").nth(1)).to_have_text("salad")
    assert not has_horizontal_overflow(page)

    revision = set_attributes(client, "rice", price="9").id
    get_button(page, "Save menu").tap()
    expect(page.locator("#toast .error")).to_contain_text("Nothing was saved")
    expect(preview).to_contain_text("9.00 → 3.00")
    lose_next_response(page, "ImportMenu")
    get_button(page, "Save menu").click()
    expect(page.locator("#toast .error")).to_contain_text("may have been saved")
    get_button(page, "Save menu").click()
    wait_for_change(page, "Set the menu 'today'")
    expect(page.get_by_role("list", name="Need photos").locator("b")).to_have_text(["Satay"])
    assert next(client.menus()).labels == ["rice", "pizza", "Satay"]
    assert get_attributes(client, "rice").price == "3.00"
    assert client.status().revision == revision + 1


def test_typed_names_survive_reload_and_set_menu(client, open_page):
    page = open_page("menu-import")
    page.get_by_label("Dishes, one").fill('Rice\n\n Fish, chips; "peas" \nrice\n')
    page.reload()
    get_button(page, "Preview").tap()
    expect(page.get_by_role("region", name="Preview")).to_contain_text("2 classes on the menu")
    get_button(page, "Save menu").tap()
    wait_for_change(page, "today")
    assert next(client.menus()).labels == ["rice", 'Fish, chips; "peas"']
