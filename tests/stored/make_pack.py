"""Writes a pack with every kind of entry: `python tests/stored/make_pack.py OUTPUT.lessons`.

It has the classes of data-2.zip, a class with no samples, and an annotated tray.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from make_trays import draw_flat_tray

from plateful.formats import packs
from plateful.testing.daemon_process import launch_daemon
from plateful.v1.common_pb2 import Attributes
from plateful.v1.technician_pb2 import ExportSamplesRequest


def write_example_pack(path, data_directory):
    """Export a device to `path`, with a fixed device name."""
    shutil.unpack_archive(Path(__file__).with_name("data-2.zip"), data_directory)
    with launch_daemon(data_directory) as daemon:
        client = daemon.client
        client.create_class("pie", Attributes(no_allergens=True, barcodes=["96385074"]))
        items, image = draw_flat_tray(0, (128, 96))
        client.learn([(items[:2], image)])
        messages = list(
            client._technician.ExportSamples(ExportSamplesRequest(include_catalog=True))
        )
    messages[0].export_source.device_name = "kiosk-1"
    packs.write_pack(path, messages)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_example_pack(sys.argv[1], Path(directory))
