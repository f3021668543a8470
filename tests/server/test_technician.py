"""Learn and the catalog's edits, through a real daemon."""

import io

import grpc
import pytest
from PIL import Image

from plateful import errors
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes, Photo
from plateful.v1.technician_pb2_grpc import TechnicianStub
from support.catalog_client import get_attributes, update_attributes
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    encode_image,
    get_predictions,
    get_sample_counts,
)

INITIAL_SAMPLE_COUNTS = dict.fromkeys(DISH_LABELS, 4)


def test_learned_class_is_recognised_immediately(client):
    response = client.learn(create_samples("blueberries", seeds=range(5)))
    (report,) = response.classes
    assert (report.label, report.added, report.samples) == ("blueberries", 5, 5)
    assert (report.expected_recall, list(report.confused_with)) == (1, [])
    assert client.classify(create_jpeg("blueberries")).label == "blueberries"
    single_sample_report = client.learn(create_samples("tomato soup", seeds=[0])).classes[0]
    assert not single_sample_report.HasField("expected_recall")


def test_learn_report_names_confused_class(client):
    similar_samples = [("risotto", create_jpeg("rice", seed)) for seed in range(10, 18)]
    (report,) = client.learn(similar_samples).classes
    assert report.expected_recall < 1
    (confusion,) = report.confused_with
    assert confusion.label == "rice"
    assert 0 < confusion.share <= 1 - report.expected_recall


def test_learn_flags_duplicates_and_mislabelled_samples(client):
    client.learn(create_samples(*DISH_LABELS, seeds=range(4, 12)))
    rice_ids = [sample.id for sample in client.samples("rice")]
    reencoded = encode_image(draw_dish("rice", 1), quality=80)
    response = client.learn(
        [("rice", create_jpeg("rice", 0)), ("rice", reencoded), ("rice", create_jpeg("salad"))]
    )
    assert [(flag.kind, flag.other_label, flag.other_sample_id) for flag in response.flags] == [
        (pb.Flag.DUPLICATE, "rice", rice_ids[0]),
        (pb.Flag.DUPLICATE, "rice", rice_ids[1]),
        (pb.Flag.LOOKS_LIKE, "salad", 0),
    ]


def test_relearning_same_images_keeps_predictions_and_survives_undo_of_original(client):
    before, first = get_predictions(client), client.status()
    client.learn(create_samples(*DISH_LABELS))
    assert get_predictions(client) == before
    assert client.status().storage_bytes - first.storage_bytes < 3 * len(
        client.sample_photo(next(client.samples()).id)
    )
    client.undo(first.revision)
    assert get_predictions(client) == before


def test_learn_accepts_100_images_of_12_megapixels(empty_client):
    large_image = encode_image(draw_dish("rice", 0).resize((4032, 3024))) + bytes(3_000_000)
    assert empty_client.learn(("rice", large_image) for _ in range(100)).classes[0].added == 100


def test_invalid_image_fails_learn_unless_skipping_is_enabled(client, tmp_path):
    (invalid_path := tmp_path / "bad.jpg").write_text("no image")
    samples = [
        *create_samples("blueberries"),
        ("blueberries", invalid_path),
        ("rice", tmp_path / "missing.jpg"),
    ]
    with pytest.raises(errors.NotAnImage, match=r"bad\.jpg"):
        client.learn(samples[:-1])
    with pytest.raises(errors.UnreadableFile, match=r"missing\.jpg"):
        client.learn([*samples[:-2], samples[-1]])
    assert get_sample_counts(client) == INITIAL_SAMPLE_COUNTS
    response = client.learn(samples, skip_bad_photos=True)
    skipped = [(entry.index, entry.error.reason) for entry in response.skipped]
    assert skipped == [(4, "NOT_AN_IMAGE"), (5, "UNREADABLE_FILE")]
    assert get_sample_counts(client) == INITIAL_SAMPLE_COUNTS | {"blueberries": 4}
    assert not client.learn(samples[-2:], skip_bad_photos=True).HasField("change")


def test_aborted_learn_stream_stores_nothing(client):
    def generate_samples_then_fail():
        yield from create_samples("blueberries")
        raise KeyError("camera disconnected")

    with pytest.raises(KeyError):
        client.learn(generate_samples_then_fail())
    with pytest.raises(errors.BadRequest, match="no images"):
        client.learn([])
    with (
        grpc.insecure_channel(client.target) as channel,
        pytest.raises(grpc.RpcError, match="last"),
    ):
        TechnicianStub(channel).Learn(
            iter([pb.LearnRequest(label="x", photo=Photo(encoded=create_jpeg("rice")))])
        )
    assert get_sample_counts(client) == INITIAL_SAMPLE_COUNTS


def test_retry_is_idempotent_and_reused_request_id_is_rejected(client):
    first = client.learn(create_samples("blueberries"), request_id="a")
    assert client.learn(create_samples("blueberries"), request_id="a") == first
    assert get_sample_counts(client)["blueberries"] == 4
    with pytest.raises(errors.RequestIdReused):
        client.learn(create_samples("rice"), request_id="a")
    assert client.undo(request_id="b") == client.undo(request_id="b")
    assert get_sample_counts(client) == INITIAL_SAMPLE_COUNTS


def test_labels_are_equal_across_case_spacing_and_unicode_form(empty_client):
    label_variants = ["Crème brûlée", " cre\u0300me  BRU\u0302LE\u0301E ", "CRÈME\u00a0BRÛLÉE"]
    empty_client.learn(
        (label, create_jpeg("rice", seed)) for seed, label in enumerate(label_variants)
    )
    assert get_sample_counts(empty_client) == {"Crème brûlée": 3}


@pytest.mark.parametrize("label", ["", "  ", "a\x1b[2J", "x" * 201])
def test_learn_rejects_invalid_label(empty_client, label):
    with pytest.raises(errors.BadName):
        empty_client.learn([(label, create_jpeg("rice"))])


def test_label_is_stored_literally(empty_client):
    labels = ["../../x", "'); DROP TABLE samples; --", "=1+1", "寿司"]
    empty_client.learn((label, create_jpeg("rice", seed)) for seed, label in enumerate(labels))
    assert get_sample_counts(empty_client) == dict.fromkeys(labels, 1)


def test_forget_and_undo_restore_previous_predictions(client):
    without_soup = get_predictions(client)
    client.learn(create_samples("tomato soup"))
    with_soup = get_predictions(client)
    assert with_soup != without_soup
    client.forget("Tomato Soup")
    assert get_predictions(client) == without_soup
    client.undo()
    assert get_predictions(client) == with_soup
    undone = client.undo()
    assert get_predictions(client) == without_soup
    client.undo(undone.id)
    assert get_predictions(client) == with_soup


def test_rejected_undo_reports_its_cause(client):
    first = update_attributes(client, "rice", price="1.00").change
    second = update_attributes(client, "rice", price="2.00").change
    with pytest.raises(errors.CannotUndo, match=f"change {second.id} edited it since"):
        client.undo(first.id)
    client.undo()
    assert get_attributes(client, "rice").price == "1.00"
    with pytest.raises(errors.CannotUndo, match="already undone"):
        client.undo(second.id)
    with pytest.raises(errors.ChangeNotFound):
        client.undo(client.status().revision + 1)
    forget_change = client.forget("rice")
    client.purge()
    for change in (0, forget_change.id):
        with pytest.raises(errors.CannotUndo, match="purged"):
            client.undo(change)


def test_rename_preserves_attributes_and_menus(client):
    update_attributes(client, "rice", price="2.00")
    client.set_menu("lunch", ["rice", "salad"])
    before = get_predictions(client)
    with pytest.raises(errors.LabelTaken):
        client.rename("rice", "SALAD")
    client.rename("rice", "pilaf")
    client.rename("pilaf", "Pilaf")
    response = client.classify(create_jpeg("rice"), menu="lunch")
    assert (response.label, response.attributes.price) == ("Pilaf", "2.00")
    assert client.classify(create_jpeg("rice")).candidates[0].confidence == before[1][1][0][1]
    client.undo()
    client.undo()
    assert get_predictions(client) == before
    assert get_attributes(client, "rice").price == "2.00"
    assert [list(menu.labels) for menu in client.menus()] == [["rice", "salad"]]


def test_attributes_merge_by_field_and_may_precede_their_class(client):
    update_attributes(
        client, "rice", sku="007", kcal=0, allergens=["soy"], custom={"a": "1", "b": "2"}
    )
    update_attributes(client, "rice", "price", "sku", "custom.a", price="3.50")
    expected = Attributes(price="3.50", kcal=0, allergens=["soy"], custom={"b": "2"})
    assert client.classify(create_jpeg("rice")).candidates[0].attributes == expected
    assert list(update_attributes(client, "Blueberries", price="9").untaught) == ["Blueberries"]
    assert get_sample_counts(client) == INITIAL_SAMPLE_COUNTS
    client.learn(create_samples("blueberries"))
    assert client.classify(create_jpeg("blueberries")).attributes.price == "9"
    for invalid_values in ({"price": "3,50"}, {"kcal": float("nan")}, {"sku": "x" * 5000}):
        with pytest.raises(errors.BadRequest):
            update_attributes(client, "rice", **invalid_values)


def test_samples_are_listed_fetched_and_deleted_atomically(client):
    first, second, *_ = client.samples("salad")
    assert Image.open(io.BytesIO(client.sample_photo(first.id))).size == (400, 320)
    with pytest.raises(errors.SampleNotFound):
        client.delete_samples([first.id, 10**9])
    client.delete_samples([first.id, second.id])
    assert get_sample_counts(client)["salad"] == 2
    with pytest.raises(errors.SampleNotFound):
        client.sample_photo(first.id)
    client.undo()
    assert get_sample_counts(client) == INITIAL_SAMPLE_COUNTS


@pytest.mark.parametrize(
    ("method", "request_class", "field", "client_method"),
    [
        ("ListClasses", pb.ListRequest, "classes", "classes"),
        ("ListSamples", pb.ListSamplesRequest, "samples", "samples"),
        ("ListMenus", pb.ListRequest, "menus", "menus"),
        ("ListChanges", pb.ListRequest, "changes", "history"),
    ],
)
def test_pages_concatenate_to_full_list(client, method, request_class, field, client_method):
    for label in DISH_LABELS:
        client.set_menu(label, [label])
    with grpc.insecure_channel(client.target) as channel:
        call = getattr(TechnicianStub(channel), method)
        pages = [call(request_class(page_size=2))]
        while token := pages[-1].next_page_token:
            pages.append(call(request_class(page_size=2, page_token=token)))
    assert len(pages) > 1
    assert [row for page in pages for row in getattr(page, field)] == list(
        getattr(client, client_method)()
    )
