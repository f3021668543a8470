"""Synthetic top-down images of a shelf, with scripted detections."""

from dataclasses import dataclass
from functools import cache
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from benchmarks.shelf_pairs import change_lighting, nudge_camera
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import ClassRecord
from plateful.learning.classifier import UnknownReason
from plateful.recognition.bill import BillItem
from plateful.recognition.classification import ClassificationResult
from plateful.recognition.shelf_comparison import ClassifiedBox

COLOURS = {"cola": "#b02020", "juice": "#e09020", "tea": "#309040", "water": "#3060c0"}
SIZE, WALL_WIDTH = (480, 360), 70
_ATTRIBUTES = Attributes(price="1.50")


@dataclass(frozen=True)
class Product:
    """An item centred at (x, y), with the detector's `score` and the classifier's `confidence`.

    Products of one `label` differ in their pattern only if they show another `face`.
    """

    label: str
    x: int
    y: int
    degrees: float = 0
    scale: float = 1
    face: int = 0
    score: float = 0.95
    confidence: float = 0.97


@cache
def _draw_sprite(label, face):
    sprite, rng = Image.new("RGBA", (40, 64), COLOURS[label]), Random(f"{label} {face}")
    for _ in range(14):
        circle = rng.uniform(0, 40), rng.uniform(0, 64), rng.uniform(4, 9)
        fill = rng.choice(["#e8e8e0", "#202020", COLOURS[label]])
        ImageDraw.Draw(sprite).regular_polygon(circle, rng.randint(3, 6), rng.random() * 90, fill)
    return sprite


def draw_shelf(products, reflectance=0.0):
    """Return the image and each product's box. The left wall mirrors the shelf."""
    image, rng, boxes = Image.new("RGB", SIZE, "#a0a4a8"), Random(0), []
    draw = ImageDraw.Draw(image)
    for x in range(0, SIZE[0], 24):
        draw.line((x, 30, x, SIZE[1] - 30), "#888c90", 2)
        for y in 15, SIZE[1] - 15:
            draw.regular_polygon((x, y, rng.uniform(5, 11)), 3, rng.uniform(0, 120), "#303040")
    for product in products:
        sprite = ImageOps.scale(_draw_sprite(product.label, product.face), product.scale)
        sprite = sprite.rotate(product.degrees, Image.Resampling.BILINEAR, expand=True)
        left, top = product.x - sprite.width // 2, product.y - sprite.height // 2
        image.paste(sprite, (left, top), sprite)
        boxes.append((left, top, left + sprite.width, top + sprite.height))
    mirrored = ImageOps.mirror(image.crop((WALL_WIDTH, 0, 2 * WALL_WIDTH, SIZE[1])))
    image.paste(Image.blend(Image.new("RGB", mirrored.size, "#707478"), mirrored, reflectance))
    return image, boxes


def disturb_camera(image, seed=0):
    """Return `image` after a nudge of the camera and a change of the lighting."""
    rng = np.random.default_rng(seed)
    return Image.fromarray(change_lighting(nudge_camera(np.asarray(image), rng), rng))


@cache
def _get_source_points():
    """Return, for each pixel of the result of `disturb_camera`, its (x, y) in the argument."""
    y, x = np.indices(SIZE[::-1]) // 2
    return 2.0 * nudge_camera(np.dstack([x, y]).astype(np.uint8), np.random.default_rng(0))


def _nudge_box(box):
    points = _get_source_points()
    is_inside = ((points >= box[:2]) & (points < box[2:])).all(axis=2)
    rows, columns = np.nonzero(ndimage.binary_opening(is_inside))  # Without the blended border.
    return columns.min(), rows.min(), columns.max(), rows.max()


class ScriptedShelfImage:
    """A `ShelfImage` that detects and classifies `products` as their fields say.

    The `undrawn` products are detected too. With `is_disturbed`, `disturb_camera` is applied.
    """

    def __init__(self, products, reflectance=0.0, undrawn=(), is_disturbed=False):
        self.image = draw_shelf(products, reflectance)[0]
        self._products = [*products, *undrawn]
        boxes = draw_shelf(self._products)[1]
        if is_disturbed:
            self.image, boxes = disturb_camera(self.image), list(map(_nudge_box, boxes))
        self.boxes = np.reshape(boxes, (-1, 4)) / (SIZE * 2)
        self.scores = np.array([product.score for product in self._products])
        self.classified_count = 0

    def classify_boxes(self, indices):
        self.classified_count += len(indices)
        return [self._classify_box(index) for index in indices]

    def _classify_box(self, index):
        label, confidence = self._products[index].label, self._products[index].confidence
        record = ClassRecord(list(COLOURS).index(label), label, label, _ATTRIBUTES, 1, label, "")
        reason = UnknownReason.UNFAMILIAR if confidence < 0.5 else None
        result = ClassificationResult(1, reason, [(record, confidence)])
        return ClassifiedBox(BillItem(tuple(self.boxes[index] * (SIZE * 2)), result), confidence)
