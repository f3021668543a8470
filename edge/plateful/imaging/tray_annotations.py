"""A tray as one self-contained file: its JPEG, with its boxes as JSON in a comment.

The database and packs keep the boxes apart from the image. This form is for exports that have only
files, such as class directories. Data format 2 and pack format 1 stored it too.
"""

import hashlib
from collections.abc import Sequence
from typing import Annotated

import msgspec

from plateful import limits
from plateful.domain.catalog import TrayBox
from plateful.errors import BadRequest, DamagedImage

_COMMENT_OFFSET = 20
"""The size in bytes of a stored image's SOI marker and JFIF segment, which precede the comment."""
_LENGTH_OFFSET, _PAYLOAD_OFFSET = _COMMENT_OFFSET + 2, _COMMENT_OFFSET + 4
"""A segment is a 2-byte marker, a 2-byte length that counts itself, and a payload (ITU-T T.81)."""
_COMMENT_MARKER, _PAYLOAD_PREFIX = b"\xff\xfe", b"plateful boxes "

_Coordinate = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Sha256Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class _BoxAnnotation(msgspec.Struct, frozen=True):
    """The stored encoding of one box. Its JSON keys, `box` and `crop`, are a file format."""

    box: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
    """Left, top, right and bottom, as fractions of the image's width and height."""
    crop_digest: _Sha256Digest = msgspec.field(name="crop")
    """The SHA-256 of the sample that was cropped from the box. That sample's class is the box's."""

    def __post_init__(self) -> None:
        if self.box[0] >= self.box[2] or self.box[1] >= self.box[3]:
            raise ValueError(f"expected left < right and top < bottom, got box={self.box}")


_ANNOTATIONS_DECODER = msgspec.json.Decoder(
    Annotated[list[_BoxAnnotation], msgspec.Meta(max_length=limits.MAX_DETECTIONS)]
)


def _encode_boxes(boxes: Sequence[TrayBox]) -> bytes:
    return msgspec.json.encode([{"box": box.box, "crop": box.crop_digest} for box in boxes])


def validate_boxes(boxes: Sequence[TrayBox]) -> None:
    """Raise `BadRequest` unless `boxes` are valid in count, coordinates and digests."""
    try:
        _ANNOTATIONS_DECODER.decode(_encode_boxes(boxes))
    except msgspec.DecodeError as error:
        raise BadRequest(f"the tray's boxes are invalid: {error}") from None


def compute_tray_digest(jpeg: bytes, boxes: Sequence[TrayBox]) -> bytes:
    """Return the SHA-256 that identifies an image with its boxes, whatever their classes."""
    return hashlib.sha256(embed_annotations(jpeg, boxes)).digest()


def embed_annotations(jpeg: bytes, boxes: Sequence[TrayBox]) -> bytes:
    """Return the stored image `jpeg` with a comment segment that encodes any `boxes`."""
    if not boxes:
        return jpeg
    payload = _PAYLOAD_PREFIX + _encode_boxes(boxes)
    segment = _COMMENT_MARKER + (len(payload) + 2).to_bytes(2, "big") + payload
    return jpeg[:_COMMENT_OFFSET] + segment + jpeg[_COMMENT_OFFSET:]


def extract_annotations(data: bytes) -> tuple[bytes, list[TrayBox]]:
    """Return `data` without its annotation segment, if it has one, and the annotations."""
    has_comment = data.startswith(_COMMENT_MARKER, _COMMENT_OFFSET)
    if not (has_comment and data.startswith(_PAYLOAD_PREFIX, _PAYLOAD_OFFSET)):
        return data, []
    end = _LENGTH_OFFSET + int.from_bytes(data[_LENGTH_OFFSET:_PAYLOAD_OFFSET], "big")
    try:
        annotations = _ANNOTATIONS_DECODER.decode(
            data[_PAYLOAD_OFFSET + len(_PAYLOAD_PREFIX) : end]
        )
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamagedImage(f"the stored tray's box annotations are corrupt ({error})") from None
    boxes = [TrayBox(annotation.box, annotation.crop_digest) for annotation in annotations]
    return data[:_COMMENT_OFFSET] + data[end:], boxes
