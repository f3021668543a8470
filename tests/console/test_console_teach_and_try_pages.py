"""Tests of the Teach and Try pages, in Chromium against a real daemon."""

import io
import re
from collections import Counter

import numpy as np
import pytest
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
from console_network import hold_next_request, wait_for_held_request
from PIL import ExifTags, Image
from playwright.sync_api import expect

from plateful.client import boxed
from plateful.imaging.synthetic_dishes import draw_dish
from support.catalog_client import update_attributes
from support.helpers import create_jpeg, encode_image, get_sample_counts
from support.trays import create_trays, draw_tray


def create_tray_image(*labels):
    """Return the synthetic images of `labels` in one row, at 400 x 320 pixels each."""
    image = Image.new("RGB", (400 * len(labels), 320))
    for index, label in enumerate(labels):
        image.paste(draw_dish(label, 50), (400 * index, 0))
    return image


def load_latest_sample_pixels(client):
    """Return the stored image of the newest sample, as an array of floats."""
    *_, latest_sample = client.samples()
    return np.asarray(Image.open(io.BytesIO(client.sample_photo(latest_sample.id))), float)


def drag_box(page, start_position, end_position):
    """Drag the mouse in the box editor. Each position is (x, y) as fractions of the image."""
    bounds = page.get_by_role("application").bounding_box()
    for (x, y), mouse_action in (start_position, page.mouse.down), (end_position, page.mouse.up):
        page.mouse.move(bounds["x"] + x * bounds["width"], bounds["y"] + y * bounds["height"])
        mouse_action()


def drag_fingers(page, *steps):
    """Touch the editor's image. Each step has an (x, y) for each finger, in fractions of it."""
    bounds = page.get_by_role("application").bounding_box()
    session = page.context.new_cdp_session(page)
    for index, positions in enumerate(steps):
        points = [
            {"x": bounds["x"] + x * bounds["width"], "y": bounds["y"] + y * bounds["height"]}
            for x, y in positions
        ]
        event = {"type": "touchMove" if index else "touchStart", "touchPoints": points}
        session.send("Input.dispatchTouchEvent", event)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def drag_finger(page, *positions):
    """Move one finger through `positions`. A single position is a tap."""
    drag_fingers(page, *([position] for position in positions))


def get_latest_tray_boxes(client):
    """Return the boxes of the newest tray by label, in pixels of a `draw_tray` image."""
    *_, tray = client.samples("background")
    return {b.label: (960 * b.left, 720 * b.top, 960 * b.right, 720 * b.bottom) for b in tray.boxes}


def reload_page(page):
    """Reload `page`, once it would no longer warn of a draft that is not stored yet."""
    page.wait_for_function(
        "() => dispatchEvent(new Event('beforeunload', { cancelable: true }))", polling=50
    )
    page.reload()


def teach_with_lost_response(page, button_name):
    """Apply the Learn request but drop its response, and fail every query for its outcome."""
    page.route("**/api/Learn", lambda route: (route.fetch(), route.abort()))
    page.route("**/api/GetRequestOutcome", lambda route: route.abort())
    get_button(page, button_name).tap()
    expect(page.locator("form")).to_contain_text("The device may have saved these photos")


def get_camera_stream(page):
    """Return a handle to the MediaStream of the page's video element."""
    return page.locator("video").evaluate_handle("video => video.srcObject")


def upload_image_by_keyboard(page, button_name, jpeg):
    """Open the file chooser with Tab and Enter, and select `jpeg` in it."""
    focus_by_keyboard(page, get_button(page, button_name))
    with page.expect_file_chooser() as chooser_event:
        page.keyboard.press("Enter")
    chooser_event.value.set_files({"name": "image.jpg", "mimeType": "image/jpeg", "buffer": jpeg})


def test_new_class_is_learned_and_predicted(client, open_page):
    page = open_page()
    page.get_by_label("Name of the dish").fill("Blueberries")
    upload_images(page, b"not an image", *(create_jpeg("blueberries", seed) for seed in range(6)))
    expect(page.get_by_role("alert")).to_contain_text("“image1” was skipped: not a JPEG")
    expect(get_button(page, "Remove photo 6")).to_be_visible()
    expect(get_button(page, "Teach 6 photos")).to_be_in_viewport(ratio=1)
    get_button(page, "Remove photo 1").click()
    get_button(page, "Teach 5 photos").click()
    expect(page.locator(".assessment h2")).to_contain_text("Recognised")
    assert get_sample_counts(client)["Blueberries"] == 5
    assert not has_horizontal_overflow(page)

    page.get_by_role("link", name="Try it").click()
    expect(get_button(page, "Live camera")).to_be_visible()
    upload_images(page, create_jpeg("blueberries"))
    expected_confidence = client.classify(create_jpeg("blueberries")).candidates[0].confidence
    expect(page.locator(".box-label")).to_have_text(f"Blueberries{expected_confidence:.0%}")
    expect(page.locator(".prediction h2")).to_have_text("Blueberries")
    page.locator(".matches").scroll_into_view_if_needed()
    expect(page.locator(".matches img[src]")).to_have_count(4)
    assert not has_horizontal_overflow(page)


def test_learn_report_lists_confusions_undoes_change_and_recommends_samples(client, open_page):
    page, initial_counts = open_page(), get_sample_counts(client)
    page.get_by_label("Name of the dish").fill("Margherita")
    upload_images(page, create_jpeg("pizza", 0), create_jpeg("salad", 30))
    get_button(page, "Teach 2 photos").click()
    report = page.get_by_label("Result")
    expect(report).to_contain_text("Not recognised yet")
    expect(report).to_contain_text("More photos would help")
    expect(report).to_contain_text("Is also a photo of “pizza”")
    expect(report.get_by_role("link", name="salad")).to_contain_text("50%")
    get_button(page, "Undo this change").click()
    wait_for_change(page, "Undid")
    assert get_sample_counts(client) == initial_counts

    script = """async args =>
        (await import('./pages/learn-report.js')).assessClass(...args).join(' ')"""
    for recall, sample_count, class_count, expected in [
        (None, 2, 1, "only class, so nothing can be confused with it yet. More photos would help"),
        (None, 1, 2, "add 4 more"),
        (1, 3, 2, "add 2 more"),
        (0.9, 5, 2, "More photos are not needed"),
        (0.6, 8, 2, "how it differs from “soup”"),
        (0.6, 20, 2, "unlikely to help. Merge it with “soup”"),
    ]:
        class_report = {"confused_with": [{"label": "soup"}]}
        class_report |= {"expected_recall": recall} if recall else {}
        assert expected in page.evaluate(script, [class_report, sample_count, class_count])


@pytest.mark.parametrize("image_format", ["JPEG", "HEIF"])
def test_box_on_large_exif_rotated_image_is_learned_as_drawn(empty_client, open_page, image_format):
    upright_image = create_tray_image("pizza", "salad").resize((2000, 800))
    rotated_image = upright_image.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    page = open_page(device="desktop")
    page.get_by_label("Name of the dish").fill("salad")
    upload_images(page, encode_image(rotated_image, image_format, exif=exif.tobytes()))
    get_button(page, "Draw a box on photo 1").click()
    drag_box(page, (0.6, 0.1), (0.9, 0.9))
    click_dialog_button(page, "Done")
    get_button(page, "Teach 1 photo").click()
    expect(page.locator(".assessment")).to_contain_text("only class")

    actual_pixels = load_latest_sample_pixels(empty_client)
    empty_client.learn([("salad", boxed(upright_image, (1200, 80, 1800, 720)))])
    expected_pixels = load_latest_sample_pixels(empty_client)
    assert np.abs(actual_pixels - expected_pixels).mean() < 6


def test_draft_with_camera_frame_and_dropped_file_survives_reload_and_is_shared_by_tabs(
    empty_client, open_page
):
    page = open_page()
    page.get_by_label("Name of the dish").fill("salad")
    get_button(page, "Take photos").tap()
    click_dialog_button(page, "Take photo")
    expect(page.locator(".captured-frames")).to_contain_text("1 photo")
    stream = get_camera_stream(page)
    click_dialog_button(page, "Done")
    expect(page.locator("dialog")).to_have_count(0)
    assert not stream.evaluate("stream => stream.active")

    data_transfer = page.evaluate_handle(
        """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "salad.jpg"));
            return dataTransfer;
        }""",
        list(create_jpeg("salad")),
    )
    page.route("**/api/NormalizeImage", lambda route: route.abort(), times=1)
    page.locator(".drop-zone").dispatch_event("drop", {"dataTransfer": data_transfer})
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    reload_page(page)
    expect(get_button(page, "Remove photo 2")).to_be_visible()

    other_page = page.context.new_page()
    other_page.goto(page.url)
    get_button(other_page, "Teach 2 photos").tap()
    expect(other_page.locator(".assessment")).to_be_visible()
    assert get_sample_counts(empty_client) == {"salad": 2}
    expect(page.locator(".tile-grid li")).to_have_count(0)


def test_retry_after_lost_response_adds_each_image_once(empty_client, open_page):
    page = open_page()
    page.get_by_label("Name of the dish").fill("rice")
    upload_images(page, *(create_jpeg("rice", seed) for seed in range(5)))
    teach_with_lost_response(page, "Teach 5 photos")
    upload_images(page, create_jpeg("rice", 5))
    expect(get_button(page, "Remove photo 6")).to_be_visible()
    page.unroute_all()
    # Whether the poll or the tap queries the outcome first, one image remains to be sent.
    page.locator("form .primary").tap()
    expect(page.get_by_label("Result").first).to_contain_text("6 photos")
    assert get_sample_counts(empty_client) == {"rice": 6}

    page.get_by_label("Name of the dish").fill("pizza")
    upload_images(page, create_jpeg("pizza"))
    teach_with_lost_response(page, "Teach 1 photo")
    empty_client.undo()
    page.unroute_all()
    get_button(page, "Teach 1 photo").tap()
    expect(page.get_by_label("Result")).to_contain_text("pizza")
    assert get_sample_counts(empty_client) == {"rice": 6, "pizza": 1}


def test_reload_during_save_shows_result(empty_client, open_page):
    page = open_page()
    held_requests = hold_next_request(page, "Learn")
    page.get_by_label("Name of the dish").fill("rice")
    upload_images(page, create_jpeg("rice"))
    get_button(page, "Teach 1 photo").tap()
    wait_for_held_request(page, held_requests).fetch()
    reload_page(page)
    expect(page.get_by_label("Result")).to_contain_text("1 photo")
    expect(page.locator(".tile-grid li")).to_have_count(0)
    assert get_sample_counts(empty_client) == {"rice": 1}


def test_request_that_arrives_after_its_retry_is_not_applied(empty_client, open_page):
    page, requests = open_page(), []
    page.route(
        "**/api/Learn", lambda route: (requests.append(route.request), route.abort()), times=1
    )
    page.get_by_label("Name of the dish").fill("rice")
    upload_images(page, create_jpeg("rice", 0))
    get_button(page, "Teach 1 photo").tap()
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    upload_images(page, create_jpeg("rice", 1))
    get_button(page, "Teach 2 photos").tap()
    expect(page.locator(".assessment")).to_be_visible()
    assert page.request.fetch(requests[0]).json()["reason"] == "REQUEST_ID_REUSED"
    assert get_sample_counts(empty_client) == {"rice": 2}


def test_result_lists_skipped_files_after_typing_and_navigation_during_save(client, open_page):
    page = open_page()
    held_requests = hold_next_request(page, "NormalizeImage")
    page.get_by_label("Name of the dish").fill("Soup")
    tiny_image = encode_image(Image.new("RGB", (1, 1)))
    upload_images(page, b"not an image", create_jpeg("tomato soup"), tiny_image)
    get_button(page, "Teach 3 photos").tap()
    expect(page.locator(".card.progress")).to_contain_text("Teaching 3 photos of “Soup”")
    page.get_by_label("Name of the dish").fill("Next dish")
    page.get_by_role("link", name="Classes").tap()
    expect(page.get_by_role("heading", name="Classes")).to_be_visible()
    wait_for_held_request(page, held_requests).continue_()
    wait_for_change(page, "2 files skipped")
    page.get_by_role("link", name="Report").tap()
    expect(page.get_by_label("Result").get_by_role("listitem")).to_contain_text(
        ["“image1” was skipped: not a JPEG", "“image3” was skipped: it is too small"]
    )
    expect(page.get_by_label("Name of the dish")).to_have_value("Next dish")
    assert get_sample_counts(client)["Soup"] == 1


def test_add_photos_opens_own_draft_and_rejected_draft_is_kept(client, open_page):
    page = open_page()
    label_input = page.get_by_label("Name of the dish")
    label_input.fill("x" * 300)
    upload_images(page, create_jpeg("tomato soup"))
    get_button(page, "Teach 1 photo").tap()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^The label .* 300 characters"))
    label_input.fill("Soup")

    page.goto(f"{remove_fragment(page.url)}#teach?label=rice")
    expect(label_input).to_have_value("rice")
    expect(page.locator(".tile-grid li")).to_have_count(0)
    get_button(page, "Open 1 photo of “Soup”").tap()
    get_button(page, "Teach 1 photo").tap()
    expect(page.locator(".assessment")).to_be_visible()
    assert get_sample_counts(client)["Soup"] == 1


def test_teach_by_name_shows_report_or_keeps_draft(empty_client, open_page):
    page = open_page()
    page.get_by_text("By name", exact=True).tap()
    page.get_by_label("Name of the dish").fill("Menu 2")
    page.get_by_label("Description").fill("lentil soup")
    get_button(page, "Teach by name").tap()
    expect(page.get_by_role("alert")).to_contain_text("accurate")  # The daemon has the fast model.

    # tests/server/test_teach_names.py tests the daemon's side, which needs the accurate model.
    report = {"label": "Menu 2", "status": "NAME_STATUS_UNRECOGNIZED"}
    response = {"change": {"id": 1, "summary": ""}, "classes": [report]}
    page.route("**/api/TeachByName", lambda route: route.fulfill(json=response))
    with page.expect_request("**/api/TeachByName") as request_event:
        get_button(page, "Teach by name").tap()
    assert request_event.value.post_data_json["description"] == "lentil soup"
    expect(page.locator(".assessment h2")).to_have_text("The name is not enough")
    get_button(page, "Add photos").tap()
    expect(page.get_by_label("One dish")).to_be_checked()
    expect(page.get_by_label("Name of the dish")).to_have_value("Menu 2")


def test_tray_is_edited_by_touch_and_taught_whole(client, open_page):
    image, [(_, pizza_box), _, (_, rice_box)] = draw_tray("pizza", "salad", "rice", seed=3)
    client.learn(create_trays()[:1])
    page = open_page()
    page.get_by_text("Trays", exact=True).tap()
    upload_images(page, encode_image(image))
    get_button(page, "Check tray 1").tap()
    expect(page.locator("dialog .overlay .bounding-box")).to_have_count(3)

    initial_width = page.locator("dialog .image-frame").bounding_box()["width"]
    drag_fingers(page, [(0.4, 0.3), (0.6, 0.3)], [(0.3, 0.3), (0.7, 0.3)])
    actual_width = page.locator("dialog .image-frame").bounding_box()["width"]
    assert actual_width == pytest.approx(2 * initial_width, rel=0.05)
    expect(get_button(page, "Undo the last edit")).to_be_disabled()
    drag_fingers(page, [(0.3, 0.3), (0.7, 0.3)], [(0.45, 0.3), (0.55, 0.3)])

    drag_finger(page, (0.65, 0.25))  # The salad.
    get_button(page, "Delete the box").tap()
    drag_finger(page, (0.2, 0.25), (0.25, 0.25))  # Moves the pizza by 48 pixels.
    drag_finger(page, (0.6, 0.6), (0.8, 0.8))
    drag_finger(page, (0.8, 0.8), (0.9, 0.9))  # Resizes the new box by its corner.
    click_dialog_button(page, "Done")
    expect(page.get_by_role("alert")).to_contain_text("Box 3 has no label")
    reload_page(page)
    get_button(page, "Edit tray 1").tap()
    get_button(page, "3 No label").tap()
    get_button(page, "Other…").tap()
    page.get_by_label("Search").fill("Napkin ring")
    get_button(page, "New class “Napkin ring”").tap()
    expect(get_button(page, "Box 3: Napkin ring")).to_be_visible()
    assert not has_horizontal_overflow(page)
    click_dialog_button(page, "Done")
    get_button(page, "Teach 1 tray").tap()
    expect(page.locator(".assessment h2")).to_have_text("Taught 1 tray")

    expected_boxes = {
        "pizza": np.add(pizza_box, (48, 0, 48, 0)),
        "rice": rice_box,
        "Napkin ring": (576, 432, 864, 648),
    }
    assert get_latest_tray_boxes(client) == {
        label: pytest.approx(tuple(box), abs=12) for label, box in expected_boxes.items()
    }


def test_bill_shows_review_reasons_and_second_correction_replaces_first(client, open_page):
    client.learn(create_trays())
    jpeg = encode_image(draw_tray("pizza", "salad", seed=9)[0])
    initial_counts, items = get_sample_counts(client), client.classify_items(jpeg).items
    page = open_page("try?mode=tray")
    upload_images(page, jpeg)
    expect(page.locator(".review-status")).to_contain_text("Needs review")
    expect(page.locator(".review-status")).to_contain_text("A class has no price. Price “")
    expect(page.locator(".bill summary bdi")).to_have_text([item.label for item in items])
    image_bounds = page.get_by_alt_text("The photo").bounding_box()
    for item, box_element in zip(items, page.locator(".bounding-box").all(), strict=True):
        bounds, scale = box_element.bounding_box(), 960 / image_bounds["width"]
        actual_corner = [(bounds[axis] - image_bounds[axis]) * scale for axis in "xy"]
        assert actual_corner == pytest.approx([item.box.left, item.box.top], abs=4)

    page.locator(".bounding-box", has_text="pizza").tap()
    click_dialog_button(page, "rice")
    reload_page(page)
    get_button(page, "Continue").tap()
    click_dialog_button(page, "Save the tray")
    wait_for_change(page, "rice")
    assert sorted(get_latest_tray_boxes(client)) == ["rice", "salad"]

    for label in "pizza", "rice", "salad":
        update_attributes(client, label, price="2")
    get_button(page, "Correct the bill").tap()
    drag_finger(page, (0.2, 0.25))
    click_dialog_button(page, "pizza")
    click_dialog_button(page, "Save the tray")
    wait_for_change(page, "replaces an earlier correction")
    assert get_sample_counts(client) == {
        label: count + (label != "rice") for label, count in initial_counts.items()
    }
    expect(page.locator(".review-status h2")).to_have_text("No review needed")
    expect(page.locator(".totals")).to_contain_text("Total 4")
    expect(get_button(page, "Continue")).to_be_hidden()


def test_shelf_comparison_lists_removed_and_added_items(client, open_page):
    client.learn(create_trays())
    page = open_page("try?mode=shelf")
    for title, dishes in ("Before", ("salad", "pizza", "pizza")), ("After", ("salad", "rice")):
        jpeg = encode_image(draw_tray(*dishes, seed=7)[0])
        file = {"name": "shelf.jpg", "mimeType": "image/jpeg", "buffer": jpeg}
        page.get_by_label(title, exact=True).locator("input").set_input_files(file)
    expect(page.get_by_label("Removed").locator(".list-item")).to_have_text(["2 \u00d7pizza"])
    expect(page.get_by_label("Added").locator(".list-item")).to_have_text(["1 \u00d7rice"])
    expect(page.locator(".review-status")).to_contain_text("A class has no price")
    expect(page.get_by_label("Before", exact=True).locator(".bounding-box")).to_have_count(2)
    assert not has_horizontal_overflow(page)


def test_each_tap_replaces_correction_of_held_frame_and_moves_no_row(client, open_page):
    page, initial_counts = open_page("try", detects_double_taps=True), get_sample_counts(client)
    with page.expect_response("**/api/Classify") as first_response:
        get_button(page, "Live camera").tap()
    assert first_response.value.json()["label"] == "salad"
    expect(page.locator(".prediction h3").last).to_have_text("Closest photos of salad")
    expect(page.locator(".prediction button")).to_have_count(0)
    stream = get_camera_stream(page)
    get_button(page, "Hold").tap()
    expect(get_button(page, "It is rice")).to_be_visible()
    assert not stream.evaluate("stream => stream.active")

    script = "buttons => buttons.map(button => [button.ariaLabel, button.offsetTop])"
    initial_layout = page.locator(".candidates button").evaluate_all(script)
    for name, label in ("It is rice", "rice"), ("Not food", "background"), ("It is salad", "salad"):
        with page.expect_response("**/api/Classify"):
            get_button(page, name).dblclick()
        expect(page.locator("[aria-pressed=true]")).to_have_attribute("aria-label", name)
        assert get_sample_counts(client) == Counter(initial_counts) + Counter([label])
        assert page.locator(".candidates button").evaluate_all(script) == initial_layout
    get_button(page, "Undo").tap()
    expect(page.locator("[aria-pressed=true]")).to_have_text("Not food")
    assert get_sample_counts(client) == initial_counts | {"background": 1}


def test_off_menu_prediction_is_corrected_to_new_class(client, open_page):
    client.set_menu("today", ["rice"])
    page = open_page("try")
    upload_images(page, create_jpeg("pizza"))
    expect(page.locator(".prediction h3").last).to_have_text("Closest photos of pizza")
    page.get_by_label("Menu", exact=True).select_option("today")
    expect(page.locator(".prediction")).to_contain_text("not on this menu")
    get_button(page, "Something else…").click()
    page.get_by_label("Search").fill("Calzone")
    click_dialog_button(page, "New class “Calzone”")
    wait_for_change(page, "Calzone")
    assert get_sample_counts(client)["Calzone"] == 1
    get_button(page, "It is rice").click()
    wait_for_change(page, "replaces an earlier correction")
    assert "Calzone" not in get_sample_counts(client)
    get_button(page, "Draw a box").click()
    drag_box(page, (0.2, 0.2), (0.8, 0.8))
    click_dialog_button(page, "Done")
    expect(page.get_by_label("Result")).to_contain_text(
        "another box, this photo is taught as “rice”"
    )


def test_class_is_learned_and_corrected_by_keyboard(client, open_page):
    page = open_page(device="desktop")
    # Registered first, because Playwright enables file chooser interception asynchronously.
    page.on("filechooser", lambda _: None)
    focus_by_keyboard(page, page.get_by_label("Name of the dish"))
    page.keyboard.type("Soup")
    upload_image_by_keyboard(page, "Choose photos", create_jpeg("tomato soup"))
    activate_by_keyboard(page, get_button(page, "Draw a box on photo 1"))
    for key in "ArrowLeft", "Shift+ArrowRight", "Enter":
        page.keyboard.press(key)
    expect(page.locator(".box-indicator.active")).to_be_visible()
    activate_by_keyboard(page, get_button(page, "Teach 1 photo"))
    expect(page.get_by_label("Result")).to_be_focused()
    assert load_latest_sample_pixels(client).shape[1] < 400

    activate_by_keyboard(page, page.get_by_role("link", name="Try it"))
    upload_image_by_keyboard(page, "Choose photo", create_jpeg("pizza"))
    activate_by_keyboard(page, get_button(page, "It is Soup"))
    wait_for_change(page, "Soup")
    assert get_sample_counts(client)["Soup"] == 2
