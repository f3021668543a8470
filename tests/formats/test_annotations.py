"""The annotation reader: formats, layouts, encodings, orientations and malformed files."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plateful.errors import BadTable
from plateful.formats.annotations import read_annotations
from support.annotation_files import (
    ITEMS,
    SIZE,
    create_tray_jpeg,
    format_coco,
    format_cvat,
    format_labelme,
    format_voc,
    format_yolo,
    locate_stored_items,
)
from support.helpers import write_files

JPEG, YOLO, CLASSES = create_tray_jpeg(), format_yolo(), "crème\nrice\n".encode()
OTHER_ITEMS = [("soup", (0, 0, 30, 30))]
FORMATS = {
    "a.xml": format_voc,
    "a.txt": format_yolo,
    "coco.json": format_coco,
    "cvat.xml": format_cvat,
    "a.json": format_labelme,
}


def read_files(root, files):
    return read_annotations(write_files(root, files))


def get_items(root, files):
    """Return the items of each image by its relative path, and assert that there is no error."""
    directory = read_files(root, files)
    assert directory.errors == []
    return {
        item.image_path.relative_to(root).as_posix(): list(item.detections)
        for item in directory.annotations
    }


def get_error(root, files):
    """Return the error messages, and assert that no image is labelled."""
    directory = read_files(root, files)
    assert directory.annotations == []
    assert directory.label_class_directories(root)[0] == {}
    return "\n".join(message for _, message in directory.errors)


LAYOUTS = {
    "VOC devkit": (
        "JPEGImages/a.jpg",
        {
            "Annotations/a.xml": format_voc(name="a.jpg"),
            "SegmentationClass/a.png": JPEG,
            "AnnotationsVisualization/a.jpg": JPEG,
            "ImageSets/Main/rice_train.txt": b"a  1\n",
        },
    ),
    "Ultralytics": (
        "images/train/a.jpg",
        {
            "labels/train/a.txt": YOLO,
            "labels/train.cache": b"\x93",
            "train.txt": b"./images/train/a.jpg\n",
            "food.yaml": "path: ../x\nnames:\n  1: rice # Boiled\n  0: crème\n".encode(),
        },
    ),
    "Roboflow YOLO": (
        "valid/images/a_jpg.rf.1f.jpg",
        {
            "valid/labels/a_jpg.rf.1f.txt": YOLO.strip(),
            "data.yaml": "val: ../valid/images\nnc: 2\nnames: ['crème', 'rice']".encode(),
            "README.roboflow.txt": b"The dataset includes 1 images.\nResize to 640 x 640\n",
        },
    ),
    "Roboflow Darknet": ("train/a.jpg", {"train/a.txt": YOLO, "train/_darknet.labels": CLASSES}),
    "CVAT Darknet": (
        "obj_train_data/a.jpg",
        {"obj_train_data/a.txt": YOLO, "obj.names": CLASSES, "obj.data": b"classes = 2\n"},
    ),
    "Darknet with cfg": ("obj/a.jpg", {"obj/a.txt": YOLO, "cfg/food.names": CLASSES}),
    "Label Studio YOLO": (
        "images/a.jpg",
        {"labels/a.txt": YOLO, "classes.txt": CLASSES, "notes.json": b'{"categories": []}'},
    ),
    "YOLO from Notepad": (
        "a.JPG",
        {
            "A.TXT": YOLO.decode().replace("\n", "\r\n\r\n").encode("utf-16"),
            "Classes.txt": "0: crème\r\n1: rice\r\n\r\n".encode("utf-8-sig"),
        },
    ),
    "YOLO polygon and confidence": (
        "a.jpg",
        {"a.txt": b"0 .05 .2 .25 .3 .1 .6\n1.0\t0,75 0,5 0,3 0,8 0,93", "classes.txt": CLASSES},
    ),
    "YOLO pose": (
        "a.jpg",
        {
            "a.txt": YOLO.replace(b"\n", b" 0.9 0.9 0.1 0.1\n"),
            "data.yaml": "kpt_shape: [2, 2]\nnames: [crème, rice]".encode(),
        },
    ),
    "Roboflow COCO": ("train/a.jpg", {"train/_annotations.coco.json": format_coco()}),
    "COCO 2017": (
        "val2017/a.jpg",
        {
            "annotations/instances_val2017.json": format_coco(),
            "annotations/captions_val2017.json": format_coco(annotations=[{"image_id": 7}]),
            "train2017/a.jpg": JPEG,
        },
    ),
    "COCO with a URL": (
        "images/a b.jpg",
        {"result.json": b"\xef\xbb\xbf" + format_coco(name="/data/upload/3/a%20b.jpg")},
    ),
    "COCO with subdirectories": (
        "images/day 2/a.jpg",
        {"annotations/x.json": format_coco(name="day 2\\a.jpg"), "images/day 1/a.jpg": JPEG},
    ),
    "CVAT project": (
        "images/Lunch/a.jpg",
        {"annotations.xml": format_cvat(subset="Lunch"), "images/Dinner/a.jpg": JPEG},
    ),
    "LabelMe apart": ("img/b.png", {"json/a.json": format_labelme(name="..\\img\\b.png")}),
    "two equal formats": (
        "a.jpg",
        {"a.xml": format_voc(), "a.txt": YOLO, "classes.txt": CLASSES, "_annotations.csv": b""},
    ),
    "filename": ("b.jpg", {"a.xml": format_voc(name="C:\\Photos\\B.JPG"), "a.jpg": JPEG}),
    "filename among equal stems": ("a.png", {"a.xml": format_voc(name="a.png"), "a.jpg": JPEG}),
    "filename without extension": ("b.1.jpg", {"a.xml": format_voc(name="b.1")}),
    "decomposed filename": ("cre\u0300me.jpg", {"a.xml": format_voc(name="cr\xe8me.jpg")}),
    "outdated filename": ("a.jpg", {"a.xml": format_voc(name="IMG_1.jpg")}),
    "outdated filename of a distant image": (
        "x/a.jpg",
        {"x/a.xml": format_voc(name="b.jpg"), "y/b.jpg": JPEG},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_annotations_reads_each_layout(tmp_path, layout):
    image_name, files = LAYOUTS[layout]
    assert get_items(tmp_path, files | {image_name: JPEG}) == {image_name: ITEMS}


def test_read_annotations_finds_class_list_above_a_split(tmp_path):
    write_files(tmp_path, {"data.yaml": b"names: [no, 007]"})
    items = get_items(tmp_path / "train", {"labels/a.txt": YOLO, "images/a.jpg": JPEG})
    assert [label for label, _ in items["images/a.jpg"]] == ["no", "007"]


def test_read_annotations_keeps_splits_with_equal_names_apart(tmp_path):
    files = dict.fromkeys(("images/train/a.jpg", "images/val/a.jpg", "images/val/b.jpg"), JPEG)
    files |= {"labels/train/a.txt": YOLO, "labels/val/a.txt": b"", "labels/train/b.txt": YOLO}
    directory = read_files(tmp_path, files | {"classes.txt": CLASSES})
    assert [
        (item.image_path.parent.name, len(item.detections)) for item in directory.annotations
    ] == [
        ("train", 2),
        ("val", 0),
    ]
    assert directory.errors == [
        (tmp_path / "labels/train/b.txt", "expected 1 image named 'b', found 0")
    ]


def test_read_annotations_ignores_filename_of_a_copied_file(tmp_path):
    files = {"a.xml": format_voc(name="a.jpg"), "b.xml": format_voc(OTHER_ITEMS, name="a.jpg")}
    files |= {"a.jpg": JPEG, "b.jpg": JPEG}
    assert get_items(tmp_path, files) == {"a.jpg": ITEMS, "b.jpg": OTHER_ITEMS}


@pytest.mark.parametrize(
    ("label", "declared", "actual"),
    [
        ("米饭", "GB2312", "gbk"),
        ("œuf", "ISO-8859-1", "cp1252"),
        ("寿司", "Shift_JIS", "shift_jis"),
        ("김치", "EUC-KR", "euc_kr"),
        ("щи", "windows-1251", "cp1251"),
        ("żurek", "ISO-8859-2", "iso8859_2"),
        ("crème", "utf-16", "utf-8"),
        ("crème", "utf-8", "utf-16"),
        ("crème", "ISO-8859-1", "utf-8-sig"),
    ],
)
def test_read_annotations_decodes_xml(tmp_path, label, declared, actual):
    items, prolog = [(label, (1, 2, 30, 40))], f'\n<?xml version="1.0" encoding="{declared}"?>'
    xml = format_voc(items, prolog=prolog + "<!-- <b> -->", encoding=actual)
    assert get_items(tmp_path, {"a.xml": xml, "a.jpg": JPEG}) == {"a.jpg": items}


def create_labelme_shape(shape_type, *points, **fields):
    return {"label": "x", "shape_type": shape_type, "points": points, **fields}


SHAPES = {
    "CVAT polygons": format_cvat(
        [],
        shapes='<polygon label="x" points="30,10;40,20;35,30" group_id="2"/><tag label="lunch"/>'
        '<polygon label="x" points="60,40;70,90;65,50" group_id="2"/>',
    ),
    "CVAT rotated box": format_cvat(
        [], shapes='<box label="x" xtl="10" ytl="30" xbr="90" ybr="70" rotation="90.00"/>'
    ),
    "CVAT ellipse": format_cvat([], shapes='<ellipse label="x" cx="50" cy="50" rx="20" ry="40"/>'),
    "CVAT mask": format_cvat(
        [], shapes='<mask label="x" left="30" top="10" width="40" height="80"/>'
    ),
    "CVAT track": b'<annotations><track label="x"><box frame="3" xtl="30" ytl="10" xbr="70" '
    b'ybr="90"/><box frame="4" outside="1"/></track></annotations>',
    "LabelMe XML": b"<annotation><object><name>x</name><polygon><pt><x>30</x><y>90</y></pt><pt><x>"
    b"70</x><y>10</y></pt></polygon></object><object><deleted>1</deleted></object></annotation>",
    "LabelMe polygons": format_labelme(
        [],
        shapes=[
            create_labelme_shape("polygon", (30, 10), (40, 20), (35, 30), group_id=0),
            create_labelme_shape(None, (60, 40), (70, 90), (65, 50), group_id=0),
            create_labelme_shape("point", (5, 5)),
            create_labelme_shape("rectangle", (0, 0), (99, 99), label="__ignore__"),
        ],
    ),
    "COCO polygon": format_coco(
        [("x", (0, 0, 0, 0))],
        name="frame_000003.PNG",
        annotations=[
            {"image_id": "7", "category_id": 0, "segmentation": [[30, 10, 70, 20, 40, 90]]}
        ],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_read_annotations_converts_shape_to_its_bounding_box(tmp_path, shape):
    content = SHAPES[shape].replace(b"a.jpg", b"frame_000003.PNG")
    name = "frame_000003" + (".xml" if content.startswith(b"<") else ".json")
    items = get_items(tmp_path, {name: content, "frame_000003.PNG": JPEG})
    assert items == {"frame_000003.PNG": [("x", (30, 10, 70, 90))]}


def test_read_annotations_converts_labelme_circle(tmp_path):
    content = format_labelme([], shapes=[create_labelme_shape("circle", (50, 50), (56, 58))])
    assert get_items(tmp_path, {"a.json": content, "a.jpg": JPEG}) == {
        "a.jpg": [("x", (40, 40, 60, 60))]
    }


@pytest.mark.parametrize("name", FORMATS)
def test_read_annotations_sorts_corners_and_skips_tiny_box(tmp_path, name):
    items = [("crème", (50, 60, 10, 20)), ("rice", (120, 90, 180, 10)), ("", (70, 9, 71, 9))]
    files = {name: FORMATS[name](items), "a.jpg": JPEG, "classes.txt": CLASSES + b"soup"}
    assert get_items(tmp_path, files) == {"a.jpg": ITEMS}
    ((path, warning),) = read_annotations(tmp_path).warnings
    assert (path.name, warning.endswith("covers only 1x0 pixels")) == ("a.jpg", True)


def test_read_annotations_scales_boxes_to_resized_image(tmp_path):
    items = [(label, [2 * value for value in box]) for label, box in ITEMS]
    files = {"a.xml": format_voc(items, (400, 200)), "a.jpg": JPEG}
    assert get_items(tmp_path, files) == {"a.jpg": ITEMS}


@pytest.mark.parametrize(
    "content", [format_coco([]), format_cvat([], shapes='<points label="x"/>')]
)
def test_read_annotations_does_not_treat_unannotated_image_as_empty_tray(tmp_path, content):
    name = "all.xml" if content.startswith(b"<") else "all.json"
    directory = read_files(tmp_path, {name: content, "soup/a.jpg": JPEG})
    assert (directory.annotations, directory.label_class_directories(tmp_path)) == ([], ({}, []))
    assert "has no box for it" in directory.warnings[-1][1]


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("name", ["a.xml", "a.txt"])
@pytest.mark.parametrize("tool", ["upright", "stored", "upright with stored size"])
@pytest.mark.parametrize("items", [ITEMS, ITEMS[:1]], ids=["two items", "one item"])
def test_read_annotations_orients_boxes_or_reports_ambiguity(
    tmp_path, orientation, name, tool, items
):
    stored_items, stored_size = locate_stored_items(items, orientation)
    size = SIZE if tool == "upright" or (name == "a.txt" and tool != "stored") else stored_size
    content = FORMATS[name](stored_items if tool == "stored" else items, size)
    files = {f"x/{name}": content, "x/a.jpg": create_tray_jpeg(orientation), "classes.txt": CLASSES}
    fits_one_way = max(max(box) for _, box in (stored_items if tool == "stored" else items)) > 100
    is_decidable = name == "a.xml" and orientation >= 5 and (tool == "upright" or fits_one_way)
    if not is_decidable:
        assert "orientation of its boxes is ambiguous" in get_error(tmp_path, files)
        files["box-orientation.txt"] = f"{tool.split()[0]}\n".encode()
    assert get_items(tmp_path, files) == {"x/a.jpg": items}


MALFORMED_FILES = {
    "orientation of its boxes is ambiguous": {
        "x/a.jpg": create_tray_jpeg(6, (200, 200)),
        "x/a.xml": format_voc(size=(200, 200)),
    },
    "expected 'upright' or 'stored'": {"box-orientation.txt": b"yes"},
    "its boxes are for 100x100 pixels": {"x/a.xml": format_voc(size=(100, 100))},
    "is outside the image": {"x/a.xml": format_voc([("rice", (300, 0, 400, 50))])},
    "only fractions": {"x/a.xml": format_voc([("rice", (0.1, 0.1, 0.5, 0.5))])},
    "the label is empty": {"x/a.xml": format_voc([("", (0, 0, 50, 50))])},
    "is not four numbers": {"x/a.xml": format_voc([("rice", (0, 0, "nan", 50))])},
    "line 1, column": {"x/a.xml": format_voc()[:-20]},
    "empty, or not XML": {"x/a.xml": b""},
    "it is not valid utf-8": {"x/a.xml": format_voc(encoding="cp1252")},
    "Save it as UTF-8": {"x/a.txt": YOLO, "classes.txt": "米饭\n番茄".encode("gbk")},
    "'ansi' is not a text encoding": {"x/a.xml": format_voc(prolog='<?xml encoding="ansi"?>')},
    "has no <bndbox>": {"x/a.xml": b"<annotation><object/></annotation>"},
    "not a JPEG": {"x/a.xml": format_voc(), "x/a.jpg": b"no"},
    "has other boxes": {"x/a.xml": format_voc(), "x/a.json": format_labelme(OTHER_ITEMS)},
    "its image is ambiguous": {
        "x/a.xml": format_voc(name="b.jpg"),
        "x/b.xml": format_voc(name="a.jpg"),
        "x/b.jpg": JPEG,
    },
    "named 'a.jpg', found 2": {"all.json": format_coco(), "y/a.jpg": JPEG},
    "named 'b.jpg', found 0": {"all.json": format_coco(name="b.jpg")},
    "truncated": {"all.json": format_coco()[:-9]},
    "no category has category_id=0": {"all.json": format_coco(categories=[])},
    "missing required field `points`": {"x/a.json": b'{"shapes": [{"label": "x"}]}'},
    "no data.yaml, classes.txt": {"labels/a.txt": YOLO},
    "line 2: the class index 1 is not in": {"x/a.txt": YOLO, "classes.txt": b"rice"},
    "line 2 is empty": {"x/a.txt": YOLO, "classes.txt": b"a\n\nb"},
    "list different classes": {"x/a.txt": YOLO, "classes.txt": CLASSES, "x.names": b"a\nb"},
    "while parsing": {"x/a.txt": YOLO, "data.yaml": b"names: [a, b"},
    "from 0 to 1, got 60": {"x/a.txt": b"0 10 20 50 60", "classes.txt": CLASSES},
    "got 3 coordinates": {"x/a.txt": b"0 0.5 0.5 0.1", "classes.txt": CLASSES},
}


@pytest.mark.parametrize("expected", MALFORMED_FILES)
def test_read_annotations_names_the_cause_and_labels_no_directory(tmp_path, expected):
    files = {"x/a.jpg": JPEG, "soup/1.jpg": JPEG} | MALFORMED_FILES[expected]
    assert expected in get_error(tmp_path, files)


UNSUPPORTED_FILES = {
    "x/_annotations.createml.json": b'[{"image": "a.jpg", "annotations": []}]',
    "x/_annotations.txt": b"a.jpg 10,20,50,60,0\n",
    "x/food.tfrecord": b"\0",
    "boxes.csv": b"filename;class;xmin;ymin;xmax;ymax\n",
    "kitti/a.txt": b"rice 0.0 0 0.0 10 20 50 60 0 0 0 0 0 0 0\n",
    "via.json": b'{"a.jpg1": {"regions": [{"shape_attributes": {}}]}}',
    "project.json": b'[{"value": {"rectanglelabels": ["rice"]}}]',
    "ann/a.jpg.json": b'{"objects": []}',
    "x/a.xml": b"<doc><item><bndbox/></item></doc>",
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_read_annotations_rejects_unsupported_format(tmp_path, name):
    files = {"x/a.jpg": JPEG, name: UNSUPPORTED_FILES[name]}
    assert "its format is not Pascal VOC" in get_error(tmp_path, files)


def test_label_class_directories_ignores_metadata_files(tmp_path):
    files = {
        "soup/a.jpg": JPEG,
        "soup/a.txt": b"Tomato soup, 250 ml",
        "soup/a.jpg.json": json.dumps({"title": "a.jpg", "geoData": {"latitude": 1}}).encode(),
        "soup/a.xml": b"<NonRealTimeMeta/>",
        "notes.txt": b"Prices\nby weekday\n1 2 3 4 5",
        "prices.csv": b"label,price\nsoup,3",
        "classes.txt": b"soup",
        "settings.json": b"{,",
        "prices.json": '{"crème": 3}'.encode("cp1252"),
        "1.manifest.json": b'{"images": [], "categories": [], "boxes": [{"bbox": []}]}',
    }
    directory = read_files(tmp_path, files)
    assert not directory.has_annotation_files
    assert directory.label_class_directories(tmp_path) == ({tmp_path / "soup/a.jpg": "soup"}, [])


def test_label_class_directories_excludes_unannotated_parts_of_a_dataset(tmp_path):
    names = ["train/a.jpg", "train/b.jpg", "test/c.jpg", "images/day 2/d.jpg", "background/e.jpg"]
    directory = read_files(tmp_path, dict.fromkeys(names, JPEG) | {"train/a.xml": format_voc()})
    labels, skipped = directory.label_class_directories(tmp_path)
    assert list(labels.values()) == ["background"]
    assert sorted(path.stem for path, _ in skipped) == ["b", "c", "d"]


def test_label_class_directories_rejects_dataset_without_its_annotations(tmp_path):
    directory = read_files(tmp_path, {"train/a.jpg": JPEG, "val/b.jpg": JPEG})
    with pytest.raises(BadTable, match=r"\(train, val\) are parts of a dataset"):
        directory.label_class_directories(tmp_path)


def test_read_annotations_accepts_relative_root(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.jpg": JPEG, "a.txt": YOLO, "classes.txt": CLASSES})
    monkeypatch.chdir(tmp_path)
    directory = read_annotations(Path())
    assert [list(item.detections) for item in directory.annotations] == [ITEMS]


@pytest.mark.parametrize("name", [*FORMATS, "data.yaml"])
@given(
    position=st.floats(0, 1),
    deleted_count=st.integers(0, 6),
    inserted=st.sampled_from(
        [
            b"",
            b"\0",
            b"\xff",
            b"-",
            b"e999",
            b"9" * 400,
            b"[",
            b'"',
            b"null",
            b"\\ud800",
            b"\n",
            b"*a",
        ]
    ),
)
def test_read_annotations_reports_corrupt_file_without_raising(
    tmp_path_factory, name, position, deleted_count, inserted
):
    files = {"a.jpg": JPEG, "data.yaml": b"names: {0: soup, 1: rice}"}
    files |= {name: FORMATS[name]()} if name in FORMATS else {"a.txt": YOLO}
    offset = int(position * len(content := files[name]))
    files[name] = content[:offset] + inserted + content[offset + deleted_count :]
    directory = read_files(tmp_path_factory.mktemp("corrupt"), files)
    for annotation in directory.annotations:
        assert all(box[0] < box[2] and box[1] < box[3] for box in annotation.detections.boxes)
    assert all(message for _, message in directory.errors)
