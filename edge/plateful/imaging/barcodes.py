"""Reads the retail barcodes in an image, and assigns each to the item that it is printed on."""

import re
from typing import Any

import cv2
import numpy as np
import zxingcpp
from numpy.typing import NDArray
from PIL import Image

from plateful.domain.arrays import BoolArray, FloatArray
from plateful.domain.attributes import normalize_gtin
from plateful.imaging.decode import ImageRegion, ImageSource, decode_full_image

_GTIN_TEXT = re.compile(r"\(01\)(\d{14}).*|(\d{8,14})", re.DOTALL)
"""GS1 DataBar has the application identifier 01 before its GTIN; EAN and UPC have only digits."""

# Heuristics. Lengths are fractions of the image's width and height, unless they are in pixels.
_ITEM_SIDE_PIXELS, _TRAY_SIDE_PIXELS = 1400, 2000
"""The shorter side to decode at: a barcode is legible from about 150 pixels wide."""
_THUMBNAIL_SIDE_PIXELS = 96
_CENTER_RADIUS = 0.2
"""A barcode this near the image's center is on the item, even if that has no visible outline."""
_ITEM_RADII = 0.3, 0.38
"""The half axes of the ellipse that the item is assumed to fill, where it cannot be segmented."""
_ITEM_SIGMA = 0.15
"""The standard deviation of the Gaussian weights that select the central foreground component."""
_MIN_ITEM_AREA = 0.04
_MAX_BACKGROUND_DISTANCE = 25
"""The largest difference from a plain background's colour, in levels of any RGB channel."""
_MIN_PLAIN_BORDER_FRACTION = 0.5


def read_item_barcodes(source: ImageSource) -> set[str]:
    """Return the 14-digit GTINs on the item in a region's box, or else on the central item."""
    region = source if isinstance(source, ImageRegion) else ImageRegion(source)
    decoded = decode_full_image(
        region.source, _ITEM_SIDE_PIXELS, [region.box] if region.box else []
    )
    gtins, centers = _read_barcodes(decoded.image)
    if not gtins:
        return set()
    if region.box:
        box = np.divide(decoded.project_box(region.box), decoded.image.size * 2)
        is_on_item = _test_containment(box[None], centers)[0]
    else:
        is_on_item = _test_central_item(decoded.image, centers)
    return {gtins[index] for index in np.flatnonzero(is_on_item)}


def read_box_barcodes(source: ImageSource, boxes: FloatArray) -> list[set[str]]:
    """Return the GTINs in each of `boxes`, which are in fractions of the whole image.

    A barcode in several boxes is omitted, because it could be on any of those items.
    """
    data = source.source if isinstance(source, ImageRegion) else source
    gtins, centers = _read_barcodes(decode_full_image(data, _TRAY_SIDE_PIXELS).image)
    is_inside = _test_containment(boxes, centers)
    is_inside &= is_inside.sum(axis=0) == 1
    return [{gtins[index] for index in np.flatnonzero(row)} for row in is_inside]


def _read_barcodes(image: Image.Image) -> tuple[list[str], FloatArray]:
    """Return the GTIN of each barcode, and its center in fractions of the image."""
    gtins, centers = [], []
    formats = zxingcpp.BarcodeFormats(zxingcpp.BarcodeFormat.AllRetail)
    for barcode in zxingcpp.read_barcodes(np.asarray(image.convert("L")), formats):
        if match := _GTIN_TEXT.fullmatch(barcode.text):
            start, end = barcode.position.top_left, barcode.position.bottom_right
            gtins.append(normalize_gtin(match[1] or match[2]))
            centers.append([(start.x + end.x) / 2, (start.y + end.y) / 2])
    return gtins, np.reshape(centers, (-1, 2)) / image.size


def _test_containment(boxes: FloatArray, points: FloatArray) -> BoolArray:
    """Return whether each box (row) contains each point (column)."""
    is_inside: BoolArray = ((boxes[:, None, :2] <= points) & (points <= boxes[:, None, 2:])).all(2)
    return is_inside


def _test_central_item(image: Image.Image, points: FloatArray) -> BoolArray:
    """Return whether each of `points` is on the item at the center of `image`."""
    is_on_item: BoolArray = np.hypot(*((points - 0.5) / _ITEM_RADII).T) <= 1
    if (mask := _segment_central_item(image)) is None:
        return is_on_item
    columns, rows = np.clip(points * len(mask), 0, len(mask) - 1).astype(int).T
    # A component that reaches the border may include the shelf, or a neighbour that it touches.
    is_on_item = mask[rows, columns] & (is_on_item | ~_get_border(mask).any())
    is_on_item |= np.hypot(*(points - 0.5).T) <= _CENTER_RADIUS
    return is_on_item


def _segment_central_item(image: Image.Image) -> BoolArray | None:
    """Return a square mask of the central item's convex hull; None without a plain background."""
    side = _THUMBNAIL_SIDE_PIXELS
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BOX), np.float32)
    distances = np.abs(pixels - np.median(_get_border(pixels), axis=0)).max(axis=2)
    is_foreground = distances > _MAX_BACKGROUND_DISTANCE
    if 1 - _get_border(is_foreground).mean() < _MIN_PLAIN_BORDER_FRACTION:
        return None
    count, components = cv2.connectedComponents(is_foreground.astype(np.uint8))
    if count == 1:
        return None
    profile = cv2.getGaussianKernel(side, _ITEM_SIGMA * side)
    areas = np.bincount(components.ravel(), np.outer(profile, profile).ravel())
    coordinates = np.argwhere(components == 1 + areas[1:].argmax())[:, ::-1].astype(np.int32)
    mask = np.zeros((side, side), np.uint8)
    cv2.fillConvexPoly(mask, cv2.convexHull(coordinates), [1])
    return mask.astype(bool) if mask.mean() >= _MIN_ITEM_AREA else None


def _get_border(array: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])
