"""Reading barcodes, and deciding which item each is on."""

import numpy as np
import pytest

from plateful.imaging.barcodes import read_box_barcodes, read_item_barcodes
from plateful.imaging.decode import ImageRegion, RawFrame
from support.helpers import encode_image
from support.packages import draw_barcode, draw_scene

GTIN, OTHER_GTIN = "04006381333931", "07310865004703"
ITEM, NEIGHBOUR = ((360, 40, 640, 770), "red"), ((680, 200, 960, 600), "red")
SMALL_ITEM = (380, 280, 620, 520), "red"


@pytest.mark.parametrize(
    ("text", "barcode_format", "expected"),
    [
        ("4006381333931", "EAN13", GTIN),
        ("96385074", "EAN8", "00000096385074"),
        ("036000291452", "UPCA", "00036000291452"),
        ("04252614", "UPCE", "00042100005264"),
        (GTIN, "DataBar", GTIN),
        (GTIN, "Code128", None),
    ],
)
def test_read_item_barcodes_normalizes_retail_formats(text, barcode_format, expected):
    barcode = draw_barcode(text, barcode_format).rotate(90, expand=True)
    image = draw_scene([ITEM], [((500, 400), barcode)])
    assert read_item_barcodes(RawFrame(image.tobytes(), *image.size)) == {expected} - {None}


@pytest.mark.parametrize(
    ("packages", "center", "is_cluttered", "is_on_item"),
    [
        pytest.param([ITEM], (500, 710), False, True, id="bottom of the item"),
        pytest.param([], (500, 560), False, True, id="item fills the frame"),
        pytest.param([ITEM], (500, 600), True, True, id="item in clutter"),
        pytest.param([ITEM, NEIGHBOUR], (795, 400), False, False, id="neighbour"),
        pytest.param([ITEM, NEIGHBOUR], (830, 400), True, False, id="neighbour in clutter"),
        pytest.param([SMALL_ITEM], (500, 640), False, False, id="shelf label"),
        pytest.param([SMALL_ITEM], (500, 730), True, False, id="shelf label in clutter"),
        pytest.param(
            [ITEM, ((-9, 660, 1009, 809), "black")], (500, 730), False, False, id="on the shelf"
        ),
    ],
)
def test_read_item_barcodes_reads_only_central_item(packages, center, is_cluttered, is_on_item):
    image = draw_scene(packages, [(center, draw_barcode(GTIN[1:]))], is_cluttered=is_cluttered)
    assert read_item_barcodes(encode_image(image)) == ({GTIN} if is_on_item else set())


def test_barcodes_belong_to_the_only_box_that_contains_them():
    barcodes = [((500, 400), draw_barcode(GTIN[1:])), ((820, 400), draw_barcode(OTHER_GTIN[1:]))]
    jpeg = encode_image(draw_scene([ITEM, NEIGHBOUR], barcodes))
    assert read_item_barcodes(ImageRegion(jpeg, NEIGHBOUR[0])) == {OTHER_GTIN}
    boxes = np.array([ITEM[0], NEIGHBOUR[0], SMALL_ITEM[0]]) / ([1000, 800] * 2)
    assert read_box_barcodes(jpeg, boxes[:2]) == [{GTIN}, {OTHER_GTIN}]
    assert read_box_barcodes(jpeg, boxes) == [set(), {OTHER_GTIN}, set()]
