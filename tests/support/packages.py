"""Synthetic packages with real barcodes."""

import numpy as np
import zxingcpp
from PIL import Image, ImageDraw

TRAY_COLOR = 120, 110, 100


def draw_barcode(text, barcode_format="EAN13"):
    """Return the barcode with its quiet zones, about 230 x 110 pixels."""
    barcode = zxingcpp.create_barcode(text, getattr(zxingcpp.BarcodeFormat, barcode_format))
    return Image.fromarray(np.array(barcode.to_image(scale=2))).convert("RGB")


def draw_scene(packages=(), barcodes=(), seed=0, is_cluttered=False):
    """Return a 1000 x 800 image of (box, colour) `packages` and (center, image) `barcodes`."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", (1000, 800), TRAY_COLOR)
    if is_cluttered:
        image = Image.fromarray(rng.integers(0, 256, (8, 10, 3), np.uint8)).resize(image.size)
    for box, color in packages:
        ImageDraw.Draw(image).rectangle((box + rng.integers(-8, 9, 4)).tolist(), color)
    for (x, y), barcode in barcodes:
        image.paste(barcode, (x - barcode.width // 2, y - barcode.height // 2))
    return image
