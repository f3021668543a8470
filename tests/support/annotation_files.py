"""Writers of each annotation format, for one synthetic tray."""

import json
from functools import cache

from PIL import ExifTags, Image

from support.helpers import encode_image

SIZE = (200, 100)
ITEMS = [("crème", (10, 20, 50, 60)), ("rice", (120, 10, 180, 90))]
_INVERSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def _convert_to_stored(image, orientation):
    return image.transpose(_INVERSE_BY_ORIENTATION[orientation]) if orientation > 1 else image


@cache
def create_tray_jpeg(orientation=1, size=SIZE):
    """Return a JPEG with EXIF `orientation`, which has `size` and `ITEMS` when it is upright."""
    image, exif = Image.new("RGB", size, "white"), Image.Exif()
    for (_, box), colour in zip(ITEMS, ("red", "green"), strict=True):
        image.paste(colour, box)
    exif[ExifTags.Base.Orientation] = orientation
    return encode_image(_convert_to_stored(image, orientation), exif=exif)


def locate_stored_items(items, orientation, size=SIZE):
    """Return `items` and `size` in pixels of the stored image, by transposing a drawing of each."""
    stored_items = []
    for label, box in items:
        (mask := Image.new("1", size)).paste(1, box)
        stored_items.append((label, (mask := _convert_to_stored(mask, orientation)).getbbox()))
    return stored_items, mask.size


def format_voc(items=ITEMS, size=SIZE, name="", prolog="", encoding="utf-8"):
    objects = "".join(
        f"<object><name>{label}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for label, (left, top, right, bottom) in items
    )
    return (
        f"{prolog}<annotation><filename>{name}</filename><size><width>{size[0]}</width>"
        f"<height>{size[1]}</height></size>{objects}</annotation>"
    ).encode(encoding)


def format_yolo(items=ITEMS, size=SIZE):
    """Return a label file whose class indices are the indices in `items`."""
    width, height = size
    return "".join(
        f"{index} {(left + right) / 2 / width} {(top + bottom) / 2 / height} "
        f"{(right - left) / width} {(bottom - top) / height}\n"
        for index, (_, (left, top, right, bottom)) in enumerate(items)
    ).encode()


def format_coco(items=ITEMS, size=SIZE, name="a.jpg", **overrides):
    document = {
        "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
        "categories": [{"id": 3 * index, "name": item[0]} for index, item in enumerate(items)],
        "annotations": [
            {"image_id": 7, "category_id": 3 * index, "bbox": [x, y, right - x, bottom - y]}
            for index, (_, (x, y, right, bottom)) in enumerate(items)
        ],
    }
    return json.dumps(document | overrides).encode()


def format_cvat(items=ITEMS, size=SIZE, name="a.jpg", shapes="", subset=""):
    boxes = "".join(
        f'<box label="{label}" xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>'
        for label, (left, top, right, bottom) in items
    )
    return (
        f'<annotations><version>1.1</version><image id="0" name="{name}" subset="{subset}" '
        f'width="{size[0]}" height="{size[1]}">{boxes}{shapes}</image></annotations>'
    ).encode()


def format_labelme(items=ITEMS, size=SIZE, name="a.jpg", shapes=()):
    rectangles = [
        {"label": label, "points": [box[:2], box[2:]], "shape_type": "rectangle", "group_id": None}
        for label, box in items
    ]
    document = {"shapes": [*rectangles, *shapes], "imagePath": name, "imageData": None}
    return json.dumps(document | {"imageWidth": size[0], "imageHeight": size[1]}).encode()
