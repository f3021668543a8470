"""The queue's bounds, and the queueing of flagged trays, on an in-process device."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.domain.review import QueueReason
from plateful.errors import BadRequest
from plateful.learning.classifier import UnknownReason
from plateful.recognition.bill import Bill, BillItem, ReviewReason
from plateful.recognition.classification import ClassificationResult, ClassifyOptions
from plateful.services.changes.learn import LearnSamples
from plateful.services.changes.review import RejectEntries, SubmitCorrection
from plateful.services.changes.samples import PurgeSamples
from plateful.services.review.corrections import prepare_correction
from plateful.services.review.queue import Relabelling
from plateful.storage import history, review_queue
from support.helpers import create_jpeg, create_samples, encode_image
from support.trays import draw_tray


@pytest.fixture
def open_services(tmp_path, bundle):
    """A function that returns a device that knows pizza and rice, with no background tasks."""

    def open_with_scope(scope):
        options = DeviceOptions(tmp_path, bundle.path, review_queue=scope)
        services = stack.enter_context(open_device(options)).services
        pairs = create_samples("pizza", "rice")
        samples = [services.preparer.prepare_sample(label, "", jpeg) for label, jpeg in pairs]
        services.change_runner.apply_change(LearnSamples(samples))
        return services

    with ExitStack() as stack:
        yield open_with_scope


def list_entries(services):
    with services.database.read_transaction() as db:
        return review_queue.list_entries(db)


def submit_unknown_item(services, seed):
    result = ClassificationResult(services.recognizer.snapshot.revision, UnknownReason.UNFAMILIAR)
    services.review_collector.submit_item(create_jpeg("blueberries", seed), result)


def collect_unknown_item(services, seed):
    submit_unknown_item(services, seed)
    services.review_collector.run_next_job()


def queue_false_correction(services, seed):
    image = create_jpeg("pizza", seed)
    correction = prepare_correction(services.preparer, image, "rice", "", is_reviewed=False)
    services.change_runner.apply_change(SubmitCorrection(correction, services.review_queue))


def collect_flagged_tray(services):
    """Submit a tray of a pizza and an unknown item."""
    image, items = draw_tray("pizza", "blueberries")
    pizza = services.recognizer.classify_item([create_jpeg("pizza")], ClassifyOptions())
    results = pizza, replace(pizza, unknown_reason=UnknownReason.UNFAMILIAR)
    bill_items = [BillItem(box, result) for (_, box), result in zip(items, results, strict=True)]
    reasons = frozenset([ReviewReason.UNCERTAIN_COUNT])
    bill = Bill(pizza.revision, *image.size, bill_items, "", 0.5, reasons)
    services.review_collector.submit_bill(encode_image(image), bill)
    services.review_collector.run_next_job()


@pytest.mark.parametrize(("scope", "expected_count"), [("corrections", 0), ("items", 1)])
def test_submit_bill_stores_no_whole_tray_unless_asked(open_services, scope, expected_count):
    collect_flagged_tray(services := open_services(scope))
    actual = [(e.reason, e.content.width < 300) for e in list_entries(services)]
    assert actual == [(QueueReason.UNKNOWN_ITEM, True)] * expected_count


def test_accepting_whole_tray_labels_its_unknown_items(open_services):
    collect_flagged_tray(services := open_services("trays"))
    tray, crop = list_entries(services)
    assert (tray.reason, tray.content.width, crop.cluster_id) == (QueueReason.FLAGGED_TRAY, 960, 2)
    with pytest.raises(BadRequest, match="give its label"):
        services.review_queue.prepare_samples(tray.id, Relabelling())
    samples = services.review_queue.prepare_samples(tray.id, Relabelling("blueberries"))
    pizza_id = next(c.uuid for c in services.recognizer.snapshot.classes if c.label == "pizza")
    assert [sample.label for sample in samples] == [pizza_id, "blueberries", "background"]


def test_full_queue_erases_resolved_entries_then_unknown_items_then_corrections(open_services):
    services = open_services("items")
    services.review_queue.bounds = replace(services.review_queue.bounds, max_entries=3)
    queue_false_correction(services, 11)
    collect_unknown_item(services, 12)
    queue_false_correction(services, 13)
    services.change_runner.apply_change(RejectEntries([3]))
    actual = []
    for queue_image in collect_unknown_item, *[queue_false_correction] * 3, collect_unknown_item:
        queue_image(services, 20 + len(actual))
        actual.append([entry.id for entry in list_entries(services)])
    assert actual == [[1, 2, 4], [1, 4, 5], [1, 5, 6], [5, 6, 7], [5, 6, 7]]
    assert "100% full" in services.review_queue.get_warnings()[0]

    with services.database.write_without_foreign_keys() as db:
        history.prune_changes(db, history.get_revision(db))
        assert not db.execute("PRAGMA foreign_key_check").fetchall()


def test_purge_discards_image_that_is_still_buffered(open_services):
    submit_unknown_item(services := open_services("items"), 1)
    services.change_runner.apply_change(PurgeSamples())
    services.review_collector.run_next_job()
    assert list_entries(services) == []


def test_cluster_continues_after_model_update(open_services):
    collect_unknown_item(services := open_services("items"), 1)
    with services.database.write_transaction() as db:
        review_queue.put_embedding(db, 1, "an earlier extractor", b"of another size")
    restarted = type(services)(
        services.database, services.recognizer.snapshot.extractor, review_scope="items"
    )
    collect_unknown_item(restarted, 2)
    assert [entry.cluster_id for entry in list_entries(services)] == [1, 1]
