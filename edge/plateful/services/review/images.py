"""The images of the review queue, and the items that describe them."""

import hashlib
import io
from dataclasses import dataclass

from PIL import Image

from plateful.domain.catalog import ClassRecord
from plateful.domain.detections import Box
from plateful.domain.review import ReviewItem
from plateful.imaging.decode import ImageRegion, ImageSource, RawFrame, decode_full_image
from plateful.imaging.preprocess import SAMPLE_SIDE_PIXELS, encode_jpeg, encode_stored_image
from plateful.imaging.tray_annotations import extract_annotations
from plateful.recognition.bill import Bill
from plateful.recognition.classification import ClassificationResult

_TRAY_SIDE_PIXELS = 1080
"""A queued tray's maximum shorter side. Its samples are cropped from it. A heuristic."""


@dataclass(frozen=True)
class QueuedImage:
    """The JPEG that an entry stores."""

    jpeg: bytes
    scale: float = 1.0
    """Its pixels for each pixel of the original image."""

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return Image.open(io.BytesIO(self.jpeg)).size

    def scale_box(self, box: Box) -> Box:
        """Return a box of the original image in pixels of this one."""
        left, top, right, bottom = (coordinate * self.scale for coordinate in box)
        return left, top, right, bottom

    def build_predicted_items(self, bill: Bill) -> list[ReviewItem]:
        """Return the items of the original image's `bill`."""
        return [build_predicted_item(item.result, self.scale_box(item.box)) for item in bill.items]


def compute_image_key(source: ImageSource) -> bytes:
    """Return the identity of an image or a region: the SHA-256 of the JPEG that a sample has."""
    return hashlib.sha256(extract_annotations(encode_stored_image(source))[0]).digest()


def get_whole_image(source: ImageSource) -> bytes | RawFrame:
    """Return `source` without its region."""
    return source.source if isinstance(source, ImageRegion) else source


def encode_tray(source: ImageSource) -> QueuedImage:
    """Return the whole image of a tray."""
    decoded = decode_full_image(get_whole_image(source), _TRAY_SIDE_PIXELS)
    jpeg = encode_jpeg(decoded.image, _TRAY_SIDE_PIXELS)
    return QueuedImage(jpeg, QueuedImage(jpeg).size[0] / decoded.full_size[0])


def encode_crop(source: ImageSource) -> QueuedImage:
    """Return the region of `source` or, if it has none, the central square that is classified."""
    if isinstance(source, ImageRegion):
        return QueuedImage(encode_stored_image(source))
    image = decode_full_image(source, SAMPLE_SIDE_PIXELS).image
    left, top = ((length - min(image.size)) // 2 for length in image.size)
    square = image.crop((left, top, image.width - left, image.height - top))
    return QueuedImage(encode_jpeg(square, SAMPLE_SIDE_PIXELS))


def get_price(record: ClassRecord) -> str:
    """Return the price to charge for a class, or "" if it has none."""
    return record.attributes.resolve_price().price


def build_predicted_item(result: ClassificationResult, box: Box | None = None) -> ReviewItem:
    """Return the item for the first candidate of `result`."""
    if not result.candidates:
        return ReviewItem(None, box=box, is_unknown=True)
    record, confidence = result.candidates[0]
    return ReviewItem(record.id, get_price(record), box, confidence, bool(result.unknown_reason))
