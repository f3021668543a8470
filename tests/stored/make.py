"""Writes a small file of each stored format: `python tests/stored/make.py OUTPUT_DIRECTORY`.

Run it when a format's version increases, and commit the new file next to the existing ones. The
network computes the mean colour of each quadrant of the image, and the images are synthetic.
make_bundle.py writes the bundle.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

from plateful.bundles import signing
from plateful.bundles.bundle import (
    BundleManifest,
    write_bundle,
)
from plateful.bundles.networks import Blob, EncoderSettings, ImageEncoder, create_reference_pixels
from plateful.client import pixels
from plateful.device.backups import BACKUP
from plateful.formats.attribute_tables import parse_attributes_update
from plateful.formats.packs import PACK_FORMAT, write_pack
from plateful.imaging.preprocess import Preprocessing
from plateful.imaging.synthetic_dishes import draw_dish
from plateful.inference.detector_loader import DETECTOR_FILE_NAME
from plateful.storage.database import MIGRATIONS
from plateful.storage.name_embeddings import encode_embedding
from plateful.testing.daemon_process import launch_daemon
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import LearnRequest

GRAPH_TEXT = """
<ir_version: 8, opset_import: ["": 17]>
quarters (uint8[batch, 32, 32, 3] pixels) => (float[batch, 12] features) {
    numbers = Cast<to = 1>(pixels)
    planes = Transpose<perm = [0, 3, 1, 2]>(numbers)
    means = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(planes)
    features = Flatten(means)
}"""


def create_small_image(dish, seed):
    """Return a synthetic 40 x 32 image of `dish`, as raw RGB pixels."""
    return pixels(np.asarray(draw_dish(dish, seed).resize((40, 32))), "RGB")


def add_format_4_state(client, pack_path):
    """Add a class that is recognised by name, a queued correction and a default menu."""
    embedding = encode_embedding(np.eye(768)[0])
    attributes = Attributes(by_name=True)
    write_pack(
        pack_path, [LearnRequest(label="soup", attributes=attributes, name_embedding=embedding)]
    )
    client.import_pack(pack_path)
    assert not client.correct(create_small_image("pizza", 1), "salad").correction.applied
    client.set_menu("today", ["salad"])
    client.set_default_menu("today")


def write_stored_files(output_directory, working_directory):
    """Write a pack, a backup and a zipped data directory."""
    preprocessing = Preprocessing(32)
    bundle_path = working_directory / "signed.plateful"
    public_key_path = bundle_path.with_suffix(".pub")
    unsigned_path, private_key_path = working_directory / "unsigned", working_directory / "key"
    reference_pixels = create_reference_pixels(preprocessing)
    quadrant_means = (
        reference_pixels.transpose(0, 3, 1, 2).reshape(-1, 3, 2, 16, 2, 16).mean(axis=(3, 5))
    )
    manifest = BundleManifest("quarters", "CC0-1.0")
    graph = onnx.parser.parse_model(GRAPH_TEXT).SerializeToString()
    encoder = ImageEncoder(
        "quarters",
        EncoderSettings((12,), preprocessing=preprocessing),
        Blob.from_bytes(graph),
        np.ones(12, bool),
        reference_pixels,
        quadrant_means.reshape(-1, 12).astype(np.float32),
    )
    write_bundle(unsigned_path, manifest, [encoder])
    signing.generate_key_pair(private_key_path, public_key_path)
    signing.sign_bundle(shutil.copyfile(unsigned_path, bundle_path), private_key_path, 3)

    daemon_arguments = ("--bundle", unsigned_path, "--trust", public_key_path)
    with launch_daemon(working_directory / "data", *daemon_arguments) as daemon:
        client = daemon.client
        for dish in "pizza", "salad", "blueberries":
            client.learn(
                [(dish, create_small_image(dish, seed)) for seed in range(3)], request_id=dish
            )
        add_format_4_state(client, working_directory / "names.lessons")
        client.install(bundle_path)
        values = {"sku": "007", "price": "3.50", "allergens": "milk", "custom.shelf": "4"}
        client.update_attributes([parse_attributes_update("pizza", values)])
        client.set_menu("today", ["pizza"])
        client.forget("blueberries")
        client.export_pack(output_directory / f"pack-{PACK_FORMAT.version}.lessons")
        client.back_up(output_directory / f"backup-{BACKUP.version}.backup")
    (working_directory / "data" / DETECTOR_FILE_NAME).unlink(missing_ok=True)  # A large cache.
    shutil.make_archive(
        output_directory / f"data-{len(MIGRATIONS)}", "zip", working_directory / "data"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_stored_files(Path(sys.argv[1]), Path(temporary_directory))
