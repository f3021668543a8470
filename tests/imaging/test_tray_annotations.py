"""A tray's boxes in a JPEG comment."""

from plateful import limits
from plateful.domain.catalog import TrayBox
from plateful.imaging.tray_annotations import embed_annotations, extract_annotations
from support.helpers import create_jpeg


def test_maximum_box_count_round_trips_through_one_comment():
    long_coordinate = 1.2345678901234567e-5
    box = TrayBox((long_coordinate,) * 2 + (2 * long_coordinate,) * 2, bytes(32))
    jpeg, boxes = create_jpeg("rice"), [box] * limits.MAX_DETECTIONS
    assert extract_annotations(embed_annotations(jpeg, boxes)) == (jpeg, boxes)
