"""Bills after a food was taught as background."""

from dataclasses import replace

import numpy as np

from plateful.client import boxed
from plateful.detection.candidates import compute_candidates
from plateful.device.startup import open_device
from plateful.device.updater import DeviceOptions
from plateful.domain.detections import Detections
from plateful.inference.detector_network import DetectorNetwork
from plateful.recognition import regions
from plateful.recognition.bill import ReviewReason
from plateful.recognition.classification import ClassifyOptions
from plateful.services.changes.learn import LearnSamples
from plateful.v1.kiosk_pb2 import REVIEW_REASON_BACKGROUND_CONFLICT
from support import colour_detector
from support.helpers import create_samples, encode_image
from support.trays import draw_tray


def get_bill_summary(client, image):
    """Return the sorted labels of the bill, and whether it has a background conflict."""
    bill = client.classify_items(image)
    has_conflict = REVIEW_REASON_BACKGROUND_CONFLICT in bill.totals.review_reasons
    return sorted(item.label for item in bill.items), has_conflict


def mark_rice_as_background(client, seed):
    image, [(_, box)] = draw_tray("rice", seed=seed)
    return client.correct(boxed(image, box), "background", reviewed=True)


def test_food_left_out_as_background_flags_bill_until_three_samples_match(empty_client):
    client = empty_client
    client.learn(create_samples("pizza", "salad", "rice"))
    with_rice, without_rice = (draw_tray(dish, "pizza", seed=9)[0] for dish in ("rice", "salad"))
    assert get_bill_summary(client, with_rice) == (["pizza", "rice"], False)

    change = mark_rice_as_background(client, 20)
    assert get_bill_summary(client, with_rice) == (["pizza"], True)
    assert get_bill_summary(client, without_rice) == (["pizza", "salad"], False)
    client.undo(change.id)
    assert get_bill_summary(client, with_rice) == (["pizza", "rice"], False)

    for seed in 20, 21, 22:
        mark_rice_as_background(client, seed)
    assert get_bill_summary(client, with_rice) == (["pizza"], False)


def test_food_without_box_on_only_tray_flags_bills_that_omit_it(bundle, tmp_path, monkeypatch):
    def compute_suppressed_candidates(outputs, head_weights):
        """Return candidates of which the head suppresses those on the image's left half."""
        candidates = compute_candidates(outputs, head_weights)
        is_suppressed = (candidates.prior_logits > 0) & (candidates.boxes[:, 2] < 0.5)
        return replace(
            candidates,
            logits=np.where(is_suppressed, -4.5, candidates.logits),
            prior_logits=np.where(is_suppressed, 0.3, candidates.prior_logits),
        )

    monkeypatch.setattr(regions, "compute_candidates", compute_suppressed_candidates)
    monkeypatch.setattr(DetectorNetwork, "compute_outputs", colour_detector.compute_colour_outputs)
    with open_device(DeviceOptions(tmp_path, bundle.path)) as device:
        services = device.services
        services.recognizer.snapshot.extractor.detector.get_network()
        image, items = draw_tray("rice", "pizza", "salad", seed=20)
        trays = [draw_tray("rice", "pizza", "salad", seed=seed) for seed in range(3)]
        samples = [
            services.preparer.prepare_sample(label, "", encode_image(tray.crop(box)))
            for tray, boxes in trays
            for label, box in boxes
        ]
        annotation = Detections.from_labelled_boxes(items[1:])
        samples += services.preparer.prepare_tray(annotation, "", encode_image(image))
        services.change_runner.apply_change(LearnSamples(samples))
        services.refitter.refit_models()
        for dish, expected in ("rice", (1, True)), ("blueberries", (1, False)):
            jpeg = encode_image(draw_tray(dish, "pizza", seed=9)[0])
            bill = services.recognizer.compute_bill(jpeg, ClassifyOptions())
            has_conflict = ReviewReason.BACKGROUND_CONFLICT in bill.detection_reasons
            assert (len(bill.items), has_conflict) == expected
