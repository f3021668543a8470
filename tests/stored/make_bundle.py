"""Writes a small signed bundle and its key: `python tests/stored/make_bundle.py OUTPUT_DIRECTORY`.

The bundle has two image encoders with random weights, and each optional part of the format.
"""

import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

from plateful.bundles import signing
from plateful.bundles.bundle import BUNDLE_FORMAT, BundleManifest, Provenance, write_bundle
from plateful.bundles.networks import (
    Blob,
    EncoderSettings,
    ImageEncoder,
    Network,
    create_reference_pixels,
)
from plateful.imaging.preprocess import Preprocessing
from plateful.learning.settings import FusionMember, LearnerSettings

FEATURE_COUNT = 8
ENCODER_GRAPH_TEXT = """
<ir_version: 8, opset_import: ["": 17]>
quarters (uint8[batch, {size}, {size}, 3] pixels) => (float[batch, 8] features) {{
    numbers = Cast<to = 1>(pixels)
    planes = Transpose<perm = [0, 3, 1, 2]>(numbers)
    means = AveragePool<kernel_shape = [{half}, {half}], strides = [{half}, {half}]>(planes)
    flattened = Flatten(means)
    features = MatMul(flattened, projection)
}}"""
TEXT_GRAPH_TEXT = """
<ir_version: 8, opset_import: ["": 17]>
text (int64[batch, 4] tokens) => (float[batch, 4] embeddings) {
    embeddings = Cast<to = 1>(tokens)
}"""
PROVENANCE = Provenance(
    "ab" * 32, {"epochs": 3}, 7, {"top1": 0.5}, "2027-01-07T12:00:00Z", "cd" * 32
)
TRAINING_IMAGE_DIGESTS = {hashlib.sha256(bytes([index])).digest() for index in range(3)}


def create_encoder(seed, preprocessing, embedding_size=FEATURE_COUNT, weight=1.0):
    """Return an encoder that randomly projects the mean colour of each quadrant of the image."""
    size, half = preprocessing.size, preprocessing.size // 2
    projection = np.random.default_rng(seed).normal(size=(12, FEATURE_COUNT)).astype(np.float32)
    model = onnx.parser.parse_model(ENCODER_GRAPH_TEXT.format(size=size, half=half))
    model.graph.initializer.append(numpy_helper.from_array(projection, "projection"))
    pixels = create_reference_pixels(preprocessing)
    means = pixels.transpose(0, 3, 1, 2).reshape(-1, 3, 2, half, 2, half).mean(axis=(3, 5))
    return ImageEncoder(
        f"encoder {seed}",
        EncoderSettings((FEATURE_COUNT,), preprocessing=preprocessing, weight=weight),
        Blob.from_bytes(model.SerializeToString()),
        np.arange(FEATURE_COUNT) < embedding_size,
        pixels,
        (means.reshape(-1, 12) @ projection).astype(np.float32),
    )


def write_stored_bundle(output_directory, working_directory):
    """Write the bundle, signed as release 3, and its public key."""
    encoders = [
        create_encoder(0, Preprocessing(32), weight=0.6),
        create_encoder(1, Preprocessing(48, 1.0), embedding_size=4, weight=0.8),
    ]
    members = tuple(FusionMember(e.embedding_size, e.settings.spread) for e in encoders)
    tokens = np.array([[1, 2, 3, 4]], np.int64)
    text_encoder = Network(
        "text",
        "text_encoder",
        {"preprocessing": {"tokenizer": "vocabulary.txt", "length": 4}},
        Blob.from_bytes(onnx.parser.parse_model(TEXT_GRAPH_TEXT).SerializeToString()),
        {"tokens": tokens},
        {"embeddings": tokens.astype(np.float32)},
    )
    path, private_key_path = (
        output_directory / f"bundle-{BUNDLE_FORMAT.version}.plateful",
        working_directory / "key",
    )
    write_bundle(
        path,
        BundleManifest(
            "quarters", "CC0-1.0", LearnerSettings(members=members), provenance=PROVENANCE
        ),
        encoders,
        other_networks=[text_encoder],
        assets={"vocabulary.txt": Blob.from_bytes(b"pizza\nsalad\n")},
        training_image_digests=TRAINING_IMAGE_DIGESTS,
    )
    signing.generate_key_pair(private_key_path, path.with_suffix(".pub"))
    signing.sign_bundle(path, private_key_path, 3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_stored_bundle(Path(sys.argv[1]), Path(temporary_directory))
