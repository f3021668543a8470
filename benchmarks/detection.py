"""Accuracy of bills on whole trays and shelves, through the daemon.

`python -m benchmarks.detection [--model fast] [--draw DIRECTORY] [--rerank] [ROW...]`

Each row teaches with default settings, and gives every class a price. A bill is correct if it has
exactly the true labels and counts and no flag. F1 is over labelled items at an IoU of 0.5, so an
unknown item can be a miss but not a false positive.
"""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from benchmarks import common
from benchmarks.timing import run_command
from plateful.client import Client
from plateful.domain.catalog import BACKGROUND_LABEL
from plateful.domain.detections import Detections
from plateful.formats.annotations import Annotation, read_annotations
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.imaging.boxes import compute_iou
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse, ReviewReason

ROW_NAMES = "kiosk", "kiosk-close-ups", "plates", "trays", "cafeteria", "coolers", "food10"
MIN_IOU = 0.5
"""The PASCAL VOC criterion for a matching box."""
_FOOD10_TAUGHT_COUNT = 10
_TIMEOUT_SECONDS = 600
"""For one bill: a full shelf on a busy CPU exceeds the default."""
_BILL_OUTCOMES = "Correct", "Flagged", "Wrong with no flag"


def load_annotations(dataset_name: str, split: str) -> list[Annotation]:
    """Return the VOC annotations of one split."""
    directory = common.get_dataset_directory() / dataset_name / split
    return read_annotations(directory).annotations


def count_true_positives(actual: Detections, expected: Detections) -> int:
    """Return the number of pairs with equal labels that match, greedily by IoU."""
    ious = compute_iou(np.reshape(actual.boxes, (-1, 4)), np.reshape(expected.boxes, (-1, 4)))
    ious *= np.equal.outer(np.array(actual.labels, object), np.array(expected.labels, object))
    match_count = 0
    while ious.max(initial=0) >= MIN_IOU:
        row, column = np.unravel_index(ious.argmax(), ious.shape)
        ious[row] = ious[:, column] = 0
        match_count += 1
    return match_count


def get_detections(response: ClassifyItemsResponse) -> Detections:
    """Return the items of a bill. An unknown item has an empty label."""
    return Detections.from_labelled_boxes(
        (item.label, (item.box.left, item.box.top, item.box.right, item.box.bottom))
        for item in response.items
    )


def _select_per_class(paths: Iterable[Path], count: int) -> list[Path]:
    """Return the first `count` of each class's paths, in sorted order."""
    ranks, selected = Counter[Path](), []
    for path in sorted(paths):
        ranks[path.parent] += 1
        if ranks[path.parent] <= count:
            selected.append(path)
    return selected


def teach_row(client: Client, row_name: str, food10_test_count: int) -> list[Annotation]:
    """Teach and price the classes of a row, and return its test images."""
    if row_name == "food10":
        dataset = common.load_food10()
        taught_paths = _select_per_class(dataset.train, _FOOD10_TAUGHT_COUNT)
        client.learn(common.label_by_directory(taught_paths))
        annotations = [
            Annotation(path, Detections(labels=[path.parent.name]))
            for path in _select_per_class(dataset.test, food10_test_count)
        ]
    else:
        dataset_name = row_name.removesuffix("-close-ups")
        options = [] if dataset_name == row_name else ["--boxes-only"]
        directory = common.get_dataset_directory() / dataset_name / "teach"
        run_command(client, "teach", *options, directory)
        annotations = load_annotations(dataset_name, "test")
    labels = [c.label for c in client.classes() if c.label != BACKGROUND_LABEL]
    client.update_attributes(parse_attributes_update(label, {"price": "1"}) for label in labels)
    return annotations


def summarize_bills(
    annotations: Sequence[Annotation], responses: Sequence[ClassifyItemsResponse]
) -> list[object]:
    """Return F1, the count of each outcome, the mean confidence and the exact bills' share."""
    counts = Counter[str]()
    for annotation, response in zip(annotations, responses, strict=True):
        actual, expected = get_detections(response), annotation.detections
        is_exact = sorted(actual.labels) == sorted(expected.labels)
        counts["exact"] += is_exact
        counts[_BILL_OUTCOMES[1 if response.totals.needs_review else 0 if is_exact else 2]] += 1
        if expected.boxes:
            counts["true_positives"] += count_true_positives(actual, expected)
            counts["items"] += len(expected) + sum(map(bool, actual.labels))
    return [
        f"{2 * counts['true_positives'] / counts['items']:.3f}" if counts["items"] else "",
        len(responses),
        *(counts[outcome] for outcome in _BILL_OUTCOMES),
        f"{np.mean([response.totals.confidence for response in responses]):.2f}",
        f"{counts['exact'] / len(responses):.2f}",
    ]


def draw_bill(annotation: Annotation, response: ClassifyItemsResponse, path: Path) -> None:
    """Save the image with its annotated boxes in blue, and its bill in green and red."""
    image = Image.open(annotation.image_path).convert("RGB")
    draw, totals = ImageDraw.Draw(image), response.totals
    for box in annotation.detections.boxes:
        draw.rectangle(box, outline="blue", width=2)
    for item, box in zip(response.items, get_detections(response).boxes, strict=True):
        draw.rectangle(box, outline="lime" if item.label else "red", width=2)
        draw.text(box[:2], f"{item.label} {item.confidence:.2f}", "yellow")
    reasons = " ".join(map(ReviewReason.Name, totals.review_reasons))
    draw.text((4, 4), f"{totals.confidence:.2f} {reasons}", "red")
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def main() -> None:
    """Print a table with the rows that the arguments name, or with all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROW_NAMES))
    parser.add_argument("--model", choices=["accurate", "fast"], default="accurate")
    parser.add_argument("--draw", type=Path, metavar="DIRECTORY")
    parser.add_argument("--rerank", action="store_true")
    parser.add_argument("--food10-test-count", type=int, default=10, help="for each class")
    arguments = parser.parse_args()

    def measure_row(name: str) -> list[object]:
        bundle = common.get_default_bundle(arguments.model)
        with common.start_daemon(bundle=bundle, module="benchmarks.output_cache") as daemon:
            daemon.client.timeout = _TIMEOUT_SECONDS
            annotations = teach_row(daemon.client, name, arguments.food10_test_count)
            responses = [
                daemon.client.classify_items(annotation.image_path, rerank=arguments.rerank)
                for annotation in annotations
            ]
        for annotation, response in zip(annotations, responses, strict=True):
            if arguments.draw:
                draw_bill(annotation, response, arguments.draw / name / annotation.image_path.name)
        return [name, *summarize_bills(annotations, responses)]

    header = ["Set", "F1", "Bills", *_BILL_OUTCOMES, "Mean confidence", "Exact, flagged or not"]
    common.print_table(header, map(measure_row, arguments.rows or ROW_NAMES))


if __name__ == "__main__":
    main()
