"""DiffShelves on synthetic pairs from the `coolers` dataset, through a daemon.

    python -m benchmarks.shelves [--model accurate|fast] [--validate]

The daemon is taught coolers/teach, and the pairs are made from coolers/test. With `--validate`,
which is for choosing settings, every third image of coolers/teach is held out for the pairs.
"""

import argparse
import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import cycle

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.common import get_dataset_directory, get_default_bundle, print_table, start_daemon
from benchmarks.shelf_pairs import SCENARIOS, SyntheticPair, create_pair, draw_hand, encode_jpeg
from plateful.client import Client
from plateful.formats.annotations import Annotation, read_annotations
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import AttributesUpdate

PAIRS_PER_IMAGE = 5
OUTCOMES = "Exact", "Flagged, counts exact", "Flagged, counts wrong", "Wrong with no flag"


def load_annotations(split: str) -> list[Annotation]:
    """Return the annotated images of coolers/`split`."""
    return read_annotations(get_dataset_directory() / "coolers" / split).annotations


def create_pairs(annotations: list[Annotation]) -> Iterator[tuple[str, SyntheticPair]]:
    """Yield each pair with its scenario. The scenarios take turns."""
    for seed, (image, scenario) in enumerate(zip(annotations * PAIRS_PER_IMAGE, cycle(SCENARIOS))):
        yield scenario, create_pair(image.image_path.read_bytes(), image.detections, scenario, seed)


def create_unusable_pairs(annotations: list[Annotation]) -> Iterator[tuple[str, SyntheticPair]]:
    """Yield one pair for each image: an item is taken, and the second image has a defect."""
    defects = cycle(["hand", "dark", "blurred", "another shelf"])
    for index, (annotation, defect) in enumerate(zip(annotations, defects, strict=False)):
        pair = create_pair(
            annotation.image_path.read_bytes(), annotation.detections, "take one", index
        )
        image = Image.open(io.BytesIO(pair.after))
        left, top, right, bottom = annotation.detections.boxes[0]
        pixels = {
            "hand": draw_hand(np.asarray(image), (left + right) / 2, bottom, bottom - top),
            "dark": np.asarray(image) // 10,
            "blurred": np.asarray(image.filter(ImageFilter.GaussianBlur(4))),
            "another shelf": np.asarray(Image.open(annotations[index - 1].image_path)),
        }[defect]
        yield defect, SyntheticPair(pair.before, encode_jpeg(pixels), pair.count_changes)


def classify_outcome(client: Client, pair: SyntheticPair) -> str:
    """Return the one of `OUTCOMES` that DiffShelves achieves on `pair`."""
    diff = client.diff_shelves([(pair.before, pair.after)])
    changes = {entry.label: entry.count for entry in diff.added}
    changes |= {entry.label: -entry.count for entry in diff.removed}
    is_exact = changes == pair.count_changes
    if diff.needs_review:
        return OUTCOMES[1 if is_exact else 2]
    return OUTCOMES[0 if is_exact else 3]


def print_outcomes(client: Client, pairs: Iterator[tuple[str, SyntheticPair]]) -> None:
    """Print the counts of the outcomes for each scenario, and for all."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for scenario, pair in pairs:
        counts[scenario][classify_outcome(client, pair)] += 1
    counts["all"] = sum(counts.values(), Counter())
    print_table(
        ["Synthetic pairs", "Count", *OUTCOMES],
        ([name, row.total(), *(row[o] for o in OUTCOMES)] for name, row in counts.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--model", choices=["accurate", "fast"], default="accurate")
    arguments = parser.parse_args()
    taught, held_out = load_annotations("teach"), load_annotations("test")
    if arguments.validate:
        taught, held_out = [image for i, image in enumerate(taught) if i % 3], taught[::3]
    with start_daemon(
        bundle=get_default_bundle(arguments.model), module="benchmarks.output_cache"
    ) as daemon:
        client = daemon.client
        client.learn((image.detections, image.image_path) for image in taught)
        client.update_attributes(
            AttributesUpdate(label=info.label, attributes=Attributes(price="1.00"))
            for info in client.classes()
        )
        print_outcomes(client, create_pairs(held_out))
        print_outcomes(client, create_unusable_pairs(held_out))


if __name__ == "__main__":
    main()
