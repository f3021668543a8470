"""The splits of datasets in each annotation format."""

import pytest

from plateful_trainer.datasets.formats import list_records
from support.annotation_files import ITEMS, create_tray_jpeg, format_coco, format_voc, format_yolo
from support.helpers import write_files

CLASSES, YOLO = "names: [crème, rice]".encode(), format_yolo()
COCO_A, COCO_B = format_coco(), format_coco(name="b.jpg")
LAYOUTS = {
    "Ultralytics": (
        ["images/train/a.jpg", "images/val/b.jpg"],
        {"labels/train/a.txt": YOLO, "labels/val/b.txt": YOLO, "data.yaml": CLASSES},
    ),
    "Roboflow": (
        ["train/images/a.jpg", "valid/images/b.jpg"],
        {"train/labels/a.txt": YOLO, "valid/labels/b.txt": YOLO, "data.yaml": CLASSES},
    ),
    "Darknet": (
        ["obj/a.jpg", "obj/b.jpg"],
        {"obj/a.txt": YOLO, "obj/b.txt": YOLO, "x.yaml": CLASSES, "valid.txt": b"data/obj/b.jpg"},
    ),
    "COCO with split directories": (
        ["train/a.jpg", "val/b.jpg"],
        {"annotations/1.json": COCO_A, "annotations/2.json": COCO_B},
    ),
    "COCO with one directory": (
        ["images/a.jpg", "images/b.jpg"],
        {"annotations/instances_train.json": COCO_A, "annotations/instances_val.json": COCO_B},
    ),
    "VOC devkit": (
        ["x/JPEGImages/a.jpg", "x/JPEGImages/b.jpg"],
        {f"x/Annotations/{stem}.xml": format_voc() for stem in "ab"}
        | {"x/ImageSets/Main/val.txt": b"b\n"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_list_records_assigns_annotated_images_to_splits(tmp_path, layout):
    (image_names, files), errors = LAYOUTS[layout], []
    write_files(tmp_path, files | dict.fromkeys(image_names, create_tray_jpeg()))
    actual = [(r.path.stem, r.split, r.label, r.box) for r in list_records(tmp_path, errors)]
    splits = [("a", "train"), ("b", "validation")]
    assert (actual, errors) == ([(*split, *item) for split in splits for item in ITEMS], [])


def test_list_records_combines_annotated_split_with_class_directories(tmp_path):
    files = dict.fromkeys(
        ("train/a.jpg", "test/rice/b.jpg", "val/images/c.jpg"), create_tray_jpeg()
    )
    records = list_records(
        write_files(tmp_path, files | {"train/a.xml": format_voc()}), errors := []
    )
    assert [(record.split, record.label) for record in records] == [
        ("train", "crème"),
        ("train", "rice"),
        ("test", "rice"),
    ]
    assert errors == [f"{tmp_path}/val/images/c.jpg: it has no annotation"]
