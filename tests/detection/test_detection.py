"""Bills, boxes and multiple views, through a daemon with `support.colour_detector`."""

import io
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from plateful import limits
from plateful.bundles.bundle import add_detector
from plateful.client import boxed, pixels
from plateful.errors import BadRequest, ClassNotFound, MenuNotFound
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.imaging.boxes import compute_iou
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.inference.default_bundle import create_default_bundle
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import kiosk_pb2
from support.colour_detector import PROGRAM
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    encode_image,
    get_sample_counts,
    run_cli,
    write_files,
)
from support.trays import create_trays, draw_tray, get_bill_items, get_box


def get_reasons(response):
    names = map(kiosk_pb2.ReviewReason.Name, response.totals.review_reasons)
    return [name.removeprefix("REVIEW_REASON_").lower() for name in names]


def assert_items_match(response, items):
    assert sorted(item.label for item in response.items) == sorted(label for label, _ in items)
    ious = compute_iou(
        np.array([box for _, box in items]), np.array([get_box(i) for i in response.items])
    )
    assert ious.max(axis=1).min() > 0.5
    assert [response.items[i].label for i in ious.argmax(axis=1)] == [label for label, _ in items]


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory, bundle):
    """Yield the client that `empty_client` uses in this module."""
    data_directory = tmp_path_factory.mktemp("data")
    with launch_daemon(data_directory, "--bundle", bundle.path, program=PROGRAM) as daemon:
        yield daemon.client


@pytest.fixture(scope="module")
def tray_client(tmp_path_factory, bundle):
    """Yield a client of a daemon with trays and prices. Tests must undo their changes."""
    data_directory = tmp_path_factory.mktemp("canteen")
    with launch_daemon(data_directory, "--bundle", bundle.path, program=PROGRAM) as daemon:
        daemon.client.learn(create_trays())
        attributes_by_label = {"pizza": {"price": "0.10", "kcal": "300"}, "rice": {"price": "2.20"}}
        daemon.client.update_attributes(
            parse_attributes_update(*pair) for pair in attributes_by_label.items()
        )
        yield daemon.client


def test_bill_counts_repeated_items_and_sums_prices_exactly(tray_client):
    image, items = draw_tray("pizza", "rice", "pizza", seed=7)
    response = tray_client.classify_items(encode_image(image), matches=1)
    assert_items_match(response, items)
    assert (response.width, response.height, len(response.items[0].matches)) == (960, 720, 1)
    expected = {"count": 3, "price": "2.40", "kcal": 600, "kcal_incomplete": True}
    confidence = response.totals.confidence
    assert confidence > 0.65
    assert response.totals == kiosk_pb2.Totals(
        **expected, allergens_incomplete=True, confidence=confidence
    )


def test_missing_price_needs_review(tray_client):
    image, items = draw_tray("salad", "pizza", seed=8)
    response = tray_client.classify_items(encode_image(image))
    assert_items_match(response, items)
    assert (response.totals.price, get_reasons(response)) == ("0.10", ["missing_price"])


def test_bill_of_empty_tray_has_no_items(tray_client):
    totals = tray_client.classify_items(draw_tray()[0]).totals
    assert (totals.count, totals.price, totals.needs_review) == (0, "0", False)
    for colour, reason in ("black", "dark_image"), ((120, 120, 125), "occluded_image"):
        for size in (1, 1), (640, 480):
            assert reason in get_reasons(tray_client.classify_items(Image.new("RGB", size, colour)))
    with pytest.raises(MenuNotFound):
        tray_client.classify_items(draw_tray()[0], menu="lunch")


def test_out_of_distribution_item_is_unknown_until_learned_from_crops(
    pretrained_weights, tiny_detector, tmp_path
):
    """Uses the default weights, as random ones do not separate soup from pizza."""
    bundle = create_default_bundle(tmp_path / "fast.plateful", model="fast")
    options = "--bundle", add_detector(bundle, tiny_detector).path
    with launch_daemon(tmp_path / "data", *options, program=PROGRAM) as daemon:
        (client := daemon.client).learn(create_trays())
        for unknown_label in "blueberries", "tomato soup":
            image, items = draw_tray("pizza", unknown_label, seed=7)
            response = client.classify_items(image)
            assert_items_match(response, [items[0], ("", items[1][1])])
            assert (response.totals.unknown, response.totals.price_incomplete) == (1, True)
        single_dish_trays = [draw_tray("tomato soup", seed=seed) for seed in range(3)]
        client.learn(
            [
                ("tomato soup", boxed(tray_image, box))
                for tray_image, ((_, box),) in single_dish_trays
            ]
        )
        assert_items_match(client.classify_items(image), items)


def test_off_menu_item_gets_no_label(tray_client):
    tray_client.set_menu("lunch", ["rice", "salad"])
    response = tray_client.classify_items(draw_tray("pizza", "rice", seed=7)[0], menu="lunch")
    tray_client.undo()
    assert sorted(item.label for item in response.items) == ["", "rice"]
    assert get_reasons(response) == ["unknown_item"]


def test_caution_moves_threshold_and_keeps_boxes(tray_client):
    image = draw_tray("pizza", "rice", "blueberries", seed=7)[0]
    low, high = (tray_client.classify_items(image, caution=level) for level in ("low", "high"))
    assert len(low.items) == 3
    assert list(map(get_box, low.items)) == list(map(get_box, high.items))
    assert high.totals.unknown >= low.totals.unknown


def test_item_cut_off_by_frame_needs_review(tray_client):
    image = draw_tray("pizza", "rice", seed=7, positions=[(100, 100), (800, 300)])[0]
    assert "item_cut_off" in get_reasons(tray_client.classify_items(image))


def test_boxes_are_in_pixels_of_upright_full_size_image(tray_client):
    image, items = draw_tray("pizza", "salad", "rice", seed=7)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large_jpeg = encode_image(
        image.resize((3840, 2880)).transpose(Image.Transpose.ROTATE_90), exif=exif
    )
    items = [(label, 4 * np.array(box)) for label, box in items]
    assert_items_match(tray_client.classify_items(large_jpeg), items)
    assert_items_match(
        tray_client.classify_items(boxed(large_jpeg, (1900, -50, 5000, 1440))), items[1:2]
    )
    for label, box in items:
        assert tray_client.classify(boxed(large_jpeg, box)).label == label


def test_detections_stay_within_limits_for_dense_and_narrow_images(tray_client):
    dense_image = Image.new("RGB", (1280, 960))
    for left, top in np.ndindex(16, 12):
        dense_image.paste(
            draw_dish(DISH_LABELS[(left + top) % 3], 1).resize((80, 80)), (80 * left, 80 * top)
        )
    for image in dense_image, dense_image.crop((0, 0, 1280, 5)), dense_image.crop((0, 0, 300, 960)):
        response = tray_client.classify_items(pixels(np.asarray(image), "RGB"))
        assert len(response.items) <= limits.MAX_DETECTIONS
        for left, top, right, bottom in map(get_box, response.items):
            assert 0 <= left < right <= image.width
            assert 0 <= top < bottom <= image.height


def test_rerank_changes_confidences_and_keeps_label(tray_client):
    image = draw_tray("pizza", "rice", seed=7)[0]
    unranked, reranked = (
        tray_client.classify_items(image, rerank=rerank).items[0] for rerank in (False, True)
    )
    assert reranked.label == unranked.label
    assert sum(c.confidence for c in reranked.candidates[1:]) != sum(
        c.confidence for c in unranked.candidates[1:]
    )


def test_tighten_box_shrinks_loose_box_to_foreground():
    from plateful.imaging.grabcut import tighten_box

    image, ((_, box),) = draw_tray("salad")
    loose_box = np.add(box, (-55, -50, 70, 60))
    assert (
        compute_iou(np.array([box]), np.array([loose_box, tighten_box(image, tuple(loose_box))]))[
            0, 1
        ]
        > 0.85
    )
    assert tighten_box(draw_tray()[0], (10, 10, 200, 200)) == (10, 10, 200, 200)


def test_invalid_boxes_and_too_many_views_are_rejected(tray_client):
    image, items = draw_tray("pizza")
    before = get_sample_counts(tray_client)
    for box in (0, 0, 0, 0), (300, 10, 100, 90), (2000, 0, 2400, 400), (1, 2, 3):
        with pytest.raises(BadRequest, match="box"):
            tray_client.classify(boxed(image, box, tighten=True))
        with pytest.raises(BadRequest, match="box"):
            tray_client.learn([([*items, ("rice", box)], image)])
    with pytest.raises(BadRequest, match="at most"):
        tray_client.learn([(items * (limits.MAX_DETECTIONS + 1), image)])
    with pytest.raises(BadRequest, match="at most"):
        tray_client.classify(image, other_views=[create_jpeg("rice")] * limits.MAX_VIEWS)
    with pytest.raises(ClassNotFound):
        tray_client.correct(image, [("pizzza", items[0][1])])
    assert get_sample_counts(tray_client) == before


def test_tray_correction_is_one_reversible_change(tray_client):
    before, (image, items) = get_bill_items(tray_client), draw_tray("rice", "rice", seed=5)
    change = tray_client.correct(boxed(image, None, tighten=True), items, reviewed=True)
    assert change.kind == "correction"
    assert get_sample_counts(tray_client) == {"background": 5, "pizza": 4, "rice": 6, "salad": 4}
    tray_client.undo(change.id)
    assert get_bill_items(tray_client) == before


def test_trays_survive_pack_import_restart_and_rename(tray_client, start_daemon, tmp_path):
    tray_client.export_pack(tmp_path / "trays.lessons")
    first_daemon = start_daemon(program=PROGRAM)
    first_daemon.client.import_pack(tmp_path / "trays.lessons")
    assert get_bill_items(first_daemon.client) == get_bill_items(tray_client)
    first_daemon.process.terminate()
    first_daemon.process.wait()
    client = start_daemon(program=PROGRAM).client
    assert get_bill_items(client) == get_bill_items(tray_client)
    client.rename("rice", "pilaf")
    assert {label for label, *_ in get_bill_items(client)} == {"pilaf", "pizza"}
    client.forget("pilaf")
    assert {label for label, *_ in get_bill_items(client)} == {"", "pizza"}


def test_background_samples_suppress_detections_and_labels(empty_client):
    def draw_scene(*dishes, seed):
        image, items = draw_tray(*dishes, seed=seed)
        image.paste(draw_tray("blueberries", seed=seed)[0].crop((0, 0, 400, 340)), (520, 380))
        return image, items

    empty_client.learn(
        [(label, boxed(jpeg, box)) for items, jpeg in create_trays() for label, box in items]
    )
    image, _ = draw_scene("pizza", seed=7)
    assert sorted(item.label for item in empty_client.classify_items(image).items) == ["", "pizza"]
    response = empty_client.learn([("Background", draw_scene(seed=seed)[0]) for seed in range(3)])
    assert [(c.label, c.added) for c in response.classes] == [("Background", 3)]
    assert [item.label for item in empty_client.classify_items(image).items] == ["pizza"]
    response = empty_client.classify(draw_scene(seed=7)[0])
    assert (response.label, {c.label for c in response.candidates}) == ("", set(DISH_LABELS))


def test_classify_combines_multiple_views(empty_client):
    empty_client.learn(create_samples(*DISH_LABELS))
    ambiguous_image = Image.blend(draw_dish("pizza", 50), draw_dish("salad", 50), 0.7)
    assert empty_client.classify(ambiguous_image).label != "pizza"
    views = [create_jpeg("pizza", seed) for seed in range(51, 55)]
    assert empty_client.classify(ambiguous_image, other_views=views).label == "pizza"


def format_voc_xml(items, size=(960, 720)):
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for label, (x, y, right, bottom) in items
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{size_element}{objects}</annotation>"


def test_cli_learns_voc_and_draws_detections(empty_client, tmp_path):
    files = {"JPEGImages/lone.jpg": create_jpeg("rice"), "JPEGImages/bad.jpg": create_jpeg("rice")}
    files["Annotations/bad.xml"] = format_voc_xml([("rice", (1, 2, "x", 4))]).encode()
    for index, (items, jpeg) in enumerate(create_trays()):
        files |= {
            f"JPEGImages/{index}.jpg": jpeg,
            f"Annotations/{index}.xml": format_voc_xml(items).encode(),
        }
    server_arguments = ("--server", empty_client.target)
    teach_result = run_cli("teach", write_files(tmp_path / "voc", files), *server_arguments)
    assert teach_result.returncode == 1
    assert "bad.xml: the box '1 2 x 4' is not four numbers" in teach_result.stderr
    assert "lone.jpg: not taught, as it has no usable annotation" in teach_result.stderr
    assert get_sample_counts(empty_client) == dict.fromkeys(("background", *DISH_LABELS), 4)

    image, items = draw_tray("salad", seed=7)
    write_files(
        tmp_path / "in", {"a/1.jpg": encode_image(image), "b/1.jpg": encode_image(draw_tray()[0])}
    )
    classify_result = run_cli(
        "classify",
        "--items",
        "--json",
        "--draw",
        tmp_path / "out",
        tmp_path / "in",
        *server_arguments,
    )
    full_tray, empty_tray = map(json.loads, classify_result.stdout.splitlines())
    (item,) = full_tray["items"]
    assert full_tray["label"] == full_tray["candidates"][0]["label"] == item["label"] == "salad"
    assert compute_iou(np.array([item["box"]]), np.array([items[0][1]])) > 0.5
    assert (empty_tray["label"], empty_tray["items"], len(empty_tray["candidates"])) == (
        None,
        [],
        3,
    )
    drawing = Image.open(io.BytesIO((tmp_path / "out/1.items.png").read_bytes()))
    assert drawing.getpixel((item["box"][0] + 1, item["box"][3] - 1)) == (0, 0x80, 0x3C)
    assert (tmp_path / "out/1.2.items.png").exists()

    box = ",".join(map(str, items[0][1]))
    view_paths = [tmp_path / "in/a/1.jpg"] * 2
    multi_view_result = run_cli(
        "classify", "--together", "--box", box, "--json", *view_paths, *server_arguments
    )
    assert json.loads(multi_view_result.stdout)["label"] == "salad"
