"""Stores annotated trays in every format: `python tests/stored/make_trays.py OUTPUT.zip`.

The archive has a data directory, a backup, a pack, class directories, and the bills that the device
gave. `PYTHONPATH` can select an earlier release, as this imports only the client.
"""

import io
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw

from plateful.client import Client

BUNDLE_PATH = Path(__file__).parent / "bundle-1.plateful"
_COLOURS = {"tomato": (200, 40, 30), "lettuce": (50, 170, 60), "cheese": (240, 210, 70)}


def draw_flat_tray(seed, size=(512, 384)):
    """Return the labelled boxes and the PNG of a tray with a plain disc for each class."""
    image, items = Image.new("RGB", size, (110 + seed, 110, 120)), []
    side = size[0] // 5
    for index, (label, colour) in enumerate(_COLOURS.items()):
        left = (index + seed) % 3 * size[0] // 3 + 16 + seed
        top = size[1] // 8 + index * size[1] // 5
        items.append((label, box := (left, top, left + side, top + side)))
        ImageDraw.Draw(image).ellipse(box, tuple(value + seed for value in colour))
    image.save(buffer := io.BytesIO(), "PNG")
    return items, buffer.getvalue()


def get_bills(client):
    """Return the label, box and confidence of each item on two trays that are not samples."""
    return [
        [item.label, item.box.left, item.box.top, item.box.right, item.box.bottom, item.confidence]
        for seed in (7, 8)
        for item in client.classify_items(draw_flat_tray(seed)[1]).items
    ]


def write_trays(root, socket_path):
    """Teach three trays, one of them with two annotations, and store them under `root`."""
    command, target = [sys.executable, "-m", "plateful"], f"unix:{socket_path}"
    serve = ["serve", "--listen", target, "--data", root / "data", "--bundle", BUNDLE_PATH]
    trust = ["--trust", BUNDLE_PATH.with_suffix(".pub")]
    with subprocess.Popen([*command, *serve, *trust]) as process, Client(target) as client:
        try:
            client.wait_until_ready(60)
            trays = [draw_flat_tray(seed) for seed in range(3)]
            client.learn(trays)
            client.learn([(trays[0][0][::-1], trays[0][1])])
            (root / "bills.json").write_text(json.dumps(get_bills(client)))
            client.export_pack(root / "pack")
            with closing(sqlite3.connect(root / "data/lessons.sqlite")) as db, db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("DELETE FROM studies")  # A cache that would be 97% of the archive.
            client.back_up(root / "backup")
            export = ["export", "folders", root / "classes", "--server", target]
            subprocess.run([*command, *export], check=True)
        finally:
            process.terminate()
    shutil.rmtree(root / "data/engines", ignore_errors=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        (content_directory := Path(directory, "content")).mkdir()
        write_trays(content_directory, Path(directory, "socket"))
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", content_directory)
