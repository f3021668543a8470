"""Correct: which corrections apply at once, and what no sequence of them can change."""

import pytest

from plateful import errors
from plateful.client import Client
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import common_pb2 as pb
from support.catalog_client import update_attributes
from support.colour_detector import PROGRAM
from support.corrections import (
    blend_dishes,
    find_ambiguous_image,
    list_entry_ids,
    queue_correction,
)
from support.helpers import (
    DISH_LABELS,
    create_jpeg,
    create_samples,
    encode_image,
    get_predictions,
    get_sample_counts,
)
from support.trays import create_trays, draw_tray, get_bill_items, get_box


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory, bundle):
    """A client of a daemon whose detector finds the synthetic dishes."""
    data_directory = tmp_path_factory.mktemp("data")
    with launch_daemon(data_directory, "--bundle", bundle.path, program=PROGRAM) as daemon:
        yield daemon.client


@pytest.fixture(autouse=True)
def erase_queue(shared_client):
    yield
    shared_client.purge()


def list_corrected_samples(client):
    return [(sample.label, sample.unreviewed) for sample in client.samples(source="corrected")]


def test_correct_queues_fifteen_false_corrections_and_changes_no_prediction(client):
    update_attributes(client, "pizza", price="8.00", currency="EUR")
    update_attributes(client, "rice", price="2.50", currency="EUR")
    expected = get_predictions(client)
    for seed in range(100, 115):
        queue_correction(client, create_jpeg("pizza", seed), "rice")
    assert get_predictions(client) == expected
    assert client.status().review_queue_entries == 15
    entry = next(client.list_review_entries())
    assert (entry.predicted[0].label, entry.claimed[0].label) == ("pizza", "rice")
    assert (entry.price_difference, entry.currency, entry.actor) == ("-5.50", "EUR", "local")
    assert entry.reason == pb.QUEUE_REASON_CONTRADICTS_PREDICTION


def test_correct_applies_close_candidate_and_second_correction_replaces_it(client):
    jpeg = find_ambiguous_image(client, "pizza", "rice")
    assert client.correct(jpeg, "pizza").correction.applied
    second = client.correct(jpeg, "rice")
    assert (second.correction.applied, second.correction.replaced) == (True, True)
    assert list_corrected_samples(client) == [("rice", True)]

    third = client.correct(jpeg, "background")
    assert third.correction.queue_reason == pb.QUEUE_REASON_TEACHES_BACKGROUND
    assert list_corrected_samples(client) == []
    assert client.correct(jpeg, "salad", reviewed=True).correction.replaced
    assert (list_corrected_samples(client), list_entry_ids(client)) == ([("salad", False)], [])

    client.undo(next(client.history()).id)
    assert list_entry_ids(client) == [third.correction.review_entry_id]
    client.undo(third.id)
    assert (list_corrected_samples(client), list_entry_ids(client)) == ([("rice", True)], [])


def test_correct_compares_claim_with_prediction_on_its_menu(client):
    jpeg = find_ambiguous_image(client, "pizza", "rice")
    client.set_menu("lunch", ["pizza", "salad"])
    queue_correction(client, jpeg, "rice", menu="lunch")
    with pytest.raises(errors.MenuNotFound):
        client.correct(jpeg, "rice", menu="dinner")


def test_correct_never_replaces_technicians_label_of_the_image(client):
    jpeg = find_ambiguous_image(client, "pizza", "rice")
    client.correct(jpeg, "pizza", reviewed=True)
    correction = client.correct(jpeg, "rice").correction
    assert correction.queue_reason == pb.QUEUE_REASON_CONTRADICTS_SAMPLES
    assert list_corrected_samples(client) == [("pizza", False)]


def test_correct_queues_unfamiliar_image_and_class_without_samples(client):
    client.create_class("soup")
    for label in "rice", "soup":
        correction = client.correct(create_jpeg("blueberries"), label).correction
        assert correction.queue_reason == pb.QUEUE_REASON_NOT_A_CANDIDATE
    assert [entry.claimed[0].label for entry in client.list_review_entries()] == ["soup"]


def test_correct_drift_in_small_steps_changes_no_label(client):
    probes = [blend_dishes("rice", "pizza", step / 10, seed=60) for step in range(11)]
    probes += [jpeg for _, jpeg in create_samples(*DISH_LABELS)]
    expected = {jpeg: label for jpeg in probes if (label := client.classify(jpeg).label)}
    steps = [blend_dishes("rice", "pizza", step / 20) for step in range(21)]
    is_applied = [client.correct(jpeg, "rice").correction.applied for jpeg in steps]
    assert (is_applied[0], is_applied[-1]) == (True, False)
    assert {jpeg: client.classify(jpeg).label for jpeg in expected} == expected


def test_correct_with_reviewed_requires_technician_role(client):
    jpeg = create_jpeg("pizza")
    with Client(client.target, role="corrector") as corrector:
        with pytest.raises(errors.WrongRole, match="technician"):
            corrector.correct(jpeg, "rice", reviewed=True)
        queue_correction(corrector, jpeg, "rice")
    with Client(client.target, role="technician") as technician:
        queue_correction(technician, jpeg, "rice")
        assert technician.correct(jpeg, "rice", reviewed=True).correction.applied


def test_correct_retry_and_dry_run_queue_nothing_more(client):
    jpeg = create_jpeg("pizza")
    dry_run = client.correct(jpeg, "rice", dry_run=True)
    assert (dry_run.correction.applied, dry_run.correction.review_entry_id) == (False, 0)
    assert list_entry_ids(client) == []
    change = client.correct(jpeg, "rice", request_id="sale 7")
    assert client.correct(jpeg, "rice", request_id="sale 7") == change
    with pytest.raises(errors.RequestIdReused):
        client.correct(jpeg, "rice", request_id="sale 7", reviewed=True)
    assert list_entry_ids(client) == [change.correction.review_entry_id]


def test_unreviewed_mark_survives_pack_and_is_cleared_by_move(client, tmp_path):
    client.correct(create_jpeg("rice"), "rice")
    client.export_pack(pack := tmp_path / "all.pack")
    client.forget("rice", purge=True)
    client.import_pack(pack, restore_deleted=True)
    (sample,) = client.samples(source="corrected")
    assert sample.unreviewed
    change = client.move_samples([sample.id], "rice")
    assert list_corrected_samples(client) == [("rice", False)]
    client.undo(change.id)
    assert list_corrected_samples(client) == [("rice", True)]


def test_correct_tray_never_trains_detector_without_review(empty_client):
    client = empty_client
    client.learn(create_trays())
    update_attributes(client, "pizza", price="8.00")
    update_attributes(client, "rice", price="2.50")
    expected, counts = get_bill_items(client), get_sample_counts(client)
    jpeg = encode_image(draw_tray("rice", "pizza", seed=9)[0])
    items = sorted((item.label, get_box(item)) for item in client.classify_items(jpeg).items)
    assert [label for label, _ in items] == ["pizza", "rice"]
    for claim, reason, price_difference in [
        ([], pb.QUEUE_REASON_TEACHES_BACKGROUND, "-10.50"),
        ([("background", items[0][1]), items[1]], pb.QUEUE_REASON_TEACHES_BACKGROUND, "-8.00"),
        ([("rice", items[0][1]), items[1]], pb.QUEUE_REASON_CONTRADICTS_PREDICTION, "-5.50"),
        (items[1:], pb.QUEUE_REASON_CHANGES_BOXES, "-8.00"),
    ]:
        queue_correction(client, jpeg, claim)
        (entry,) = client.list_review_entries()
        assert (entry.reason, entry.price_difference) == (reason, price_difference)
    assert (get_bill_items(client), get_sample_counts(client)) == (expected, counts)

    accept = client.accept_review_entries([entry.id], items)
    assert len(list(client.samples("background"))[-1].boxes) == 2
    client.undo(accept.id)
    assert client.correct(jpeg, items).correction.applied
    assert sorted(list_corrected_samples(client)) == [("pizza", True), ("rice", True)]
