"""A data directory with classes, a review queue and a decision log, and trivial networks."""

import hashlib
import io
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import common
from plateful.bundles.bundle import Bundle, BundleManifest, write_bundle
from plateful.bundles.networks import Blob, EncoderSettings, ImageEncoder, create_reference_pixels
from plateful.device.options import DeviceOptions
from plateful.device.startup import open_device
from plateful.domain.catalog import ClassRecord
from plateful.domain.decisions import CountKey, generate_decision_id
from plateful.domain.review import QueueReason, ReviewContent, ReviewItem
from plateful.engines.cpu import CpuEngine
from plateful.engines.protocol import Graph
from plateful.imaging.preprocess import Preprocessing, encode_jpeg
from plateful.inference.graph_writer import GraphWriter
from plateful.learning.settings import LearnerSettings
from plateful.services.changes.learn import LearnSamples
from plateful.services.decision_counts import add_decision_counts
from plateful.storage import decisions, review_queue
from plateful.storage.decision_file import SECONDS_PER_DAY, DecisionFile
from plateful.storage.samples import NewSample
from plateful.v1.decisions_pb2 import Decision, DecisionItem

# At a scale of 1.
CLASS_COUNT, REVIEW_ENTRY_COUNT, DECISION_COUNT = 50, 90, 3000
SAMPLES_PER_CLASS, CLUSTER_COUNT, LOGGED_DAYS = 5, 9, 90
_EMBEDDING_SIZES, _TEXT_ALIGNED_COLUMNS, _SPREAD = (3494, 1536), (3494, 4262), 0.09
"""Those of the accurate model."""
_IMAGE_SIDE_PIXELS, _CELL_SIDE_PIXELS = 256, 32


def write_linear_bundle(path: Path) -> Bundle:
    """Write a bundle with the accurate model's dimensions, and with linear networks."""
    encoders = list(map(_create_linear_encoder, _EMBEDDING_SIZES))
    learner = LearnerSettings(spread=_SPREAD, text_aligned_columns=_TEXT_ALIGNED_COLUMNS)
    return write_bundle(path, BundleManifest("linear", "", learner), encoders)


def _create_linear_encoder(width: int) -> ImageEncoder:
    """Return an encoder that randomly projects an image's 7x7 mean colours to `width` features."""
    preprocessing, writer = Preprocessing(), GraphWriter({}, "float32")
    side, cell = preprocessing.size, [_CELL_SIDE_PIXELS] * 2
    weights = np.random.default_rng(0).normal(size=(3 * (side // _CELL_SIDE_PIXELS) ** 2, width))
    x = writer.add_centered_input(side, [0.5] * 3)
    x = writer.add_node("AveragePool", x, kernel_shape=cell, strides=cell)
    x = writer.add_node("MatMul", writer.add_reshape(x, 0, -1), writer.add_constant(weights))
    writer.add_output("features", writer.add_node("Relu", x), width)
    model, pixels = writer.serialize("linear"), create_reference_pixels(preprocessing)
    engine = CpuEngine(Graph(lambda: model, "", side, width), force_float32=True)
    settings, mask = EncoderSettings((width,), spread=_SPREAD), np.ones(width, bool)
    features = engine.compute_features(pixels)
    return ImageEncoder(f"linear{width}", settings, Blob.from_bytes(model), mask, pixels, features)


def generate_crops(path: Path, count: int) -> Iterator[bytes]:
    """Yield `count` different crops of one photo, as the JPEGs that a device stores."""
    image = Image.open(io.BytesIO(path.read_bytes())).convert("RGB")
    image = image.resize((_IMAGE_SIDE_PIXELS + _CELL_SIDE_PIXELS,) * 2)
    for offset in random.Random(0).sample(range(_CELL_SIDE_PIXELS**2), count):
        x, y = divmod(offset, _CELL_SIDE_PIXELS)
        crop = image.crop((x, y, x + _IMAGE_SIDE_PIXELS, y + _IMAGE_SIDE_PIXELS))
        yield encode_jpeg(crop, _IMAGE_SIDE_PIXELS)


def populate_data_directory(directory: Path, bundle: Bundle, scale: int) -> None:
    """Store `scale` times the usual number of classes, review entries and decisions."""
    grocery = common.load_grocery()
    with open_device(DeviceOptions(directory, bundle.path)) as device:
        services, extractor = device.services, device.services.recognizer.snapshot.extractor
        embed_image, key = extractor.compute_quantized_embedding, extractor.cache_key
        samples = [
            NewSample(f"dish {index}", "", jpeg, embed_image(jpeg), key)
            for index, path in enumerate(grocery.train[::5][: CLASS_COUNT * scale])
            for jpeg in generate_crops(path, SAMPLES_PER_CLASS)
        ]
        services.change_runner.apply_change(LearnSamples(samples))
        classes = services.recognizer.snapshot.classes
        cluster_size = REVIEW_ENTRY_COUNT * scale // CLUSTER_COUNT
        with services.database.write_transaction() as db:
            for record, path in zip(classes, grocery.test[::250][:CLUSTER_COUNT], strict=False):
                item, cluster_id = ReviewItem(record.id, confidence=0.3, is_unknown=True), 0
                content = ReviewContent(_IMAGE_SIDE_PIXELS, _IMAGE_SIDE_PIXELS, [item])
                for jpeg in generate_crops(path, cluster_size):
                    fields = QueueReason.UNKNOWN_ITEM, hashlib.sha256(jpeg).digest(), content, jpeg
                    entry_id = review_queue.insert_entry(db, review_queue.NewEntry(*fields))
                    review_queue.put_embedding(db, entry_id, key, embed_image(jpeg))
                    review_queue.set_cluster(db, entry_id, cluster_id := cluster_id or entry_id)
    _write_decision_log(directory, classes, DECISION_COUNT * scale)


def _write_decision_log(directory: Path, classes: Sequence[ClassRecord], count: int) -> None:
    """Log `count` bills of three items, evenly spaced over the last `LOGGED_DAYS`."""
    rng, counts, end = random.Random(0), Counter[CountKey](), time.time_ns() // 1000
    items = []
    for record in classes:
        fields: Any = {"label": record.label, "class_id": record.uuid, "confidence": rng.random()}
        price = f"{rng.randrange(100, 900) / 100:.2f}"
        items.append(DecisionItem(**fields, price=price, quantity=1, candidates=[fields] * 3))
    with closing(DecisionFile(directory)) as file, file.write_transaction() as db:
        now = file.read_age_clock()
        for index in range(count):
            microseconds = end - (count - index) * LOGGED_DAYS * SECONDS_PER_DAY * 10**6 // count
            decision = Decision(
                id=generate_decision_id(microseconds),
                time=decisions.build_timestamp(microseconds),
                method="ClassifyItems",
                transaction_id=f"sale-{index}",
                items=rng.sample(items, 3),
                price=f"{rng.randrange(300, 2700) / 100:.2f}",
                currency="EUR",
                confidence=rng.random(),
                needs_review=rng.random() < 0.2,
            )
            decisions.insert_decision(db, decision, microseconds, now)
            add_decision_counts(counts, decision)
        decisions.add_counts(db, counts, {record.uuid: record.label for record in classes}, now)
