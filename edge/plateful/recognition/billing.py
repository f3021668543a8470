"""From an image to its bill: decode, detect, classify, re-rank and assess."""

import numpy as np

from plateful.imaging.decode import ImageSource
from plateful.recognition.bill import Bill, BillItem
from plateful.recognition.bill_confidence import assess_bill
from plateful.recognition.classification import ClassifyOptions
from plateful.recognition.cooccurrence import compute_cooccurrence_prior
from plateful.recognition.item_selection import select_items
from plateful.recognition.regions import RegionClassifier
from plateful.recognition.scene_image import decode_scene
from plateful.recognition.snapshot import Snapshot


def compute_bill(snapshot: Snapshot, source: ImageSource, options: ClassifyOptions) -> Bill:
    """Return the items of `source`, with boxes in pixels of the full-size upright image."""
    scene = decode_scene(source)
    classifier = RegionClassifier(snapshot, options, scene.image)
    selection = select_items(classifier)
    regions = selection.items
    request_classifier = classifier.create_request_classifier(len(regions))
    embeddings = np.array([region.embedding for region in regions])
    ratios = [region.likelihood_ratios for region in regions]
    predictions = list(map(request_classifier.predict_class, embeddings, ratios))
    if options.rerank:
        ratios = list(map(np.multiply, ratios, compute_cooccurrence_prior(snapshot, predictions)))
        predictions = list(map(request_classifier.predict_class, embeddings, ratios))
    results = list(map(request_classifier.build_result, embeddings, predictions))

    boxes = scene.project_boxes(np.array([region.box for region in regions]))
    results = request_classifier.apply_barcodes(scene.full_source, boxes, embeddings, results)
    confidence, reasons = assess_bill(classifier, selection, results, options.caution)
    pixel_boxes = (boxes * (scene.full_size * 2)).tolist()
    items = [BillItem(tuple(box), result) for box, result in zip(pixel_boxes, results, strict=True)]
    return Bill(snapshot.revision, *scene.full_size, items, snapshot.currency, confidence, reasons)
