"""Synthetic before-and-after pairs, made by editing one annotated image of a shelf.

One image of a pair is the photograph. In the other, items are erased, moved, swapped, rotated or
copied, and then the camera and the lighting change. Every range here is a heuristic.
"""

import io
from collections import Counter
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from plateful.domain.arrays import FloatArray, IntArray, PixelArray
from plateful.domain.detections import Detections
from plateful.imaging.boxes import compute_areas, compute_intersection_areas

SCENARIOS = {
    "take one": ("remove",),
    "take several": ("remove", "remove", "remove"),
    "take and rearrange": ("remove", "move", "rotate"),
    "rearrange": ("swap", "rotate"),
    "return": ("remove",),
    "take two": ("remove", "remove"),
    "exchange": ("replace",),
    "no change": (),
}
"""The edits of each scenario. In `return`, the edited image comes first."""
_MAX_SHARED_AREA = 0.35
"""An item is not edited if its box covers more of another box, or the reverse."""


@dataclass(frozen=True)
class SyntheticPair:
    """Two encoded images, and the change in the count of each label whose count changed."""

    before: bytes
    after: bytes
    count_changes: dict[str, int]


class ShelfEditor:
    """Edits the annotated items of an image, each at most once, and tracks the label counts."""

    def __init__(self, pixels: PixelArray, items: Detections, rng: np.random.Generator) -> None:
        self._source, self.pixels, self._rng = pixels, pixels.copy(), rng
        self._labels = items.labels
        boxes = np.array(items.boxes, float).clip(0, pixels.shape[1::-1] * 2)
        self._boxes = boxes.round().astype(int)
        shared = compute_intersection_areas(boxes, boxes) / compute_areas(boxes)
        np.fill_diagonal(shared, 0)
        is_separate = np.maximum(shared, shared.T).max(axis=1) < _MAX_SHARED_AREA
        self._unedited = rng.permutation(np.flatnonzero(is_separate)).tolist()
        self.count_changes: Counter[str] = Counter()

    def apply_edit(self, edit: str) -> None:
        """Apply an edit of `SCENARIOS` to random items, if at least two are unedited."""
        if len(self._unedited) < 2:
            return
        index = self._unedited.pop()
        self._erase_item(index)
        if edit in ("remove", "move", "replace"):
            self.count_changes[self._labels[index]] -= 1
        if edit == "rotate":
            self._paste_item(index, index, max_degrees=20)
        elif edit != "remove":
            other = self._pop_item_of_similar_size(index)
            if edit == "replace":
                self.count_changes[self._labels[other]] += 1
            else:
                self._erase_item(other)
            self._paste_item(other, index)
            if edit == "swap":
                self._paste_item(index, other)

    def jitter_items(self) -> None:
        """Shift a quarter of the unedited items by up to a tenth of their width."""
        for index in self._unedited[::4]:
            left, top, right, bottom = self._boxes[index].tolist()
            dx, dy = self._rng.uniform(-0.1, 0.1, 2) * (right - left) * (1, 0.5)
            centre = (left + right - 1) / 2 + dx, (top + bottom - 1) / 2 + dy
            patch = cv2.getRectSubPix(self.pixels, (right - left, bottom - top), centre)
            self.pixels[top:bottom, left:right] = patch

    def _pop_item_of_similar_size(self, index: int) -> int:
        log_sizes = np.log(self._boxes[:, 2:] - self._boxes[:, :2])
        is_similar = np.abs(log_sizes - log_sizes[index]).max(axis=1) < 0.2
        other: int = max(self._unedited, key=lambda candidate: is_similar[candidate])
        self._unedited.remove(other)
        return other

    def _erase_item(self, index: int) -> None:
        margin = self._rng.integers(0, 3) * np.array([-1, -1, 1, 1])
        left, top, right, bottom = (self._boxes[index] + margin).clip(0).tolist()
        region = self.pixels[top:bottom, left:right]
        method = self._rng.choice(["inpaint", "inpaint", "flat", "background"])
        if method == "inpaint":
            mask = np.zeros(self.pixels.shape[:2], np.uint8)
            mask[top:bottom, left:right] = 1
            algorithm = int(self._rng.choice([cv2.INPAINT_TELEA, cv2.INPAINT_NS]))
            self.pixels[:] = cv2.inpaint(self.pixels, mask, 5, algorithm)
        elif method == "flat":
            colours = np.median(self._source, axis=(0, 1)), [self._rng.uniform(20, 200)] * 3
            region[:] = colours[self._rng.integers(2)]
        else:
            x, y = self._find_background(np.array(region.shape[1::-1]))
            region[:] = self._source[y : y + region.shape[0], x : x + region.shape[1]]

    def _find_background(self, size: IntArray) -> list[int]:
        """Return the top left corner of a random window that overlaps the items least."""
        corners = self._rng.integers(0, self.pixels.shape[1::-1] - size + 1, (50, 2))
        windows = np.hstack([corners, corners + size]).astype(float)
        overlaps = compute_intersection_areas(windows, self._boxes.astype(float)).sum(axis=1)
        return list(corners[overlaps.argmin()])

    def _paste_item(self, index: int, target_index: int, max_degrees: float = 6) -> None:
        """Draw item `index` in the box of another, tilted and turned about its vertical axis."""
        left, top, right, bottom = self._boxes[index].tolist()
        item = self._source[top:bottom, left:right] * self._rng.uniform(0.85, 1.1)
        height, width = item.shape[:2]
        longitudes = np.arcsin(np.linspace(-1, 1, width)) + self._rng.uniform(-0.6, 0.6)
        item = item[:, ((np.sin(longitudes) + 1) / 2 * (width - 1)).round().astype(int)]
        target = self._boxes[target_index]
        scale = np.sqrt((target[2:] - target[:2]).prod() / (width * height))
        degrees = self._rng.uniform(-max_degrees, max_degrees)
        transform = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, scale)
        transform[:, 2] += (target[:2] + target[2:] - (width, height)) / 2
        size = self.pixels.shape[1::-1]
        alpha = cv2.warpAffine(np.ones_like(item), transform, size)
        blended = cv2.warpAffine(item, transform, size) + (1 - alpha) * self.pixels
        self.pixels[:] = blended.clip(0, 255)


def _create_grid(pixels: PixelArray) -> FloatArray:
    """Return each pixel's (x, y), from -1 to 1."""
    return np.dstack(np.meshgrid(*(np.linspace(-1, 1, side) for side in pixels.shape[1::-1])))


def nudge_camera(pixels: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return the view after the camera, with an equidistant fisheye lens, turns and shifts."""
    half_angle = rng.uniform(0.4, 0.95)
    angles = _create_grid(pixels) * half_angle
    radii = np.linalg.norm(angles, axis=2, keepdims=True) + 1e-9
    rays = np.dstack([angles / radii * np.sin(radii), np.cos(radii)])
    rotation = cv2.Rodrigues(rng.uniform(-0.035, 0.035, 3) * (half_angle, half_angle, 1))[0]
    rays = rays @ rotation + rays[..., 2:] * rng.uniform(-0.02, 0.02, 3)
    radii = np.linalg.norm(rays[..., :2], axis=2, keepdims=True) + 1e-9
    points = rays[..., :2] / radii * np.arctan2(radii, rays[..., 2:]) / half_angle
    points = ((points + 1) / 2 * np.subtract(pixels.shape[1::-1], 1)).astype(np.float32)
    border = int(rng.choice([cv2.BORDER_REPLICATE, cv2.BORDER_REFLECT, cv2.BORDER_CONSTANT]))
    x, y = cv2.split(points)
    return np.asarray(cv2.remap(pixels, x, y, cv2.INTER_LINEAR, borderMode=border), np.uint8)


def change_lighting(pixels: PixelArray, rng: np.random.Generator) -> PixelArray:
    """Return `pixels` with another white balance and exposure, a shadow, vignetting and noise."""
    grid = _create_grid(pixels)
    shadow = np.exp(-(((grid - rng.uniform(-1, 1, 2)) / rng.uniform(0.15, 0.7, 2)) ** 2).sum(2))
    shading = (1 - rng.uniform(0, 0.35) * shadow) * (1 - rng.uniform(0, 0.12) * (grid**2).sum(2))
    gains = rng.uniform(0.85, 1.15, 3) * rng.uniform(0.8, 1.2)
    levels = 255 * (pixels / 255) ** rng.uniform(0.85, 1.15) * gains * shading[..., None]
    blurred = cv2.GaussianBlur(levels, (0, 0), rng.uniform(0.1, 0.7))
    return np.clip(blurred + rng.normal(0, rng.uniform(1, 6), pixels.shape), 0, 255).astype("u1")


def draw_hand(pixels: PixelArray, x: float, y: float, width: float) -> PixelArray:
    """Return `pixels` with an arm of `width` pixels from the bottom edge to a hand at (x, y)."""
    output, colour, palm = pixels.copy(), (205, 150, 125), (round(x), round(y))
    cv2.line(output, palm, (round(x + 2 * width), len(pixels)), colour, round(width))
    for angle in np.linspace(-1, 1, 5):
        tip = round(x + 1.3 * width * np.sin(angle)), round(y - 1.3 * width * np.cos(angle))
        cv2.line(output, palm, tip, colour, round(width / 4))
    return output


def encode_jpeg(pixels: PixelArray, quality: int = 90) -> bytes:
    """Return `pixels` as a JPEG file."""
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def create_pair(photo: bytes, items: Detections, scenario: str, seed: int) -> SyntheticPair:
    """Return the pair of `scenario` for the encoded image `photo`, which shows `items`."""
    rng = np.random.default_rng(seed)
    editor = ShelfEditor(np.asarray(Image.open(io.BytesIO(photo)).convert("RGB")), items, rng)
    for edit in SCENARIOS[scenario]:
        editor.apply_edit(edit)
    editor.jitter_items()
    pixels = change_lighting(nudge_camera(editor.pixels, rng), rng)
    edited = encode_jpeg(pixels, int(rng.integers(60, 96)))
    changes = {label: count for label, count in editor.count_changes.items() if count}
    if scenario == "return":
        return SyntheticPair(edited, photo, {label: -count for label, count in changes.items()})
    return SyntheticPair(photo, edited, changes)
