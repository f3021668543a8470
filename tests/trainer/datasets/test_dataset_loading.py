"""Dataset layouts, cropping, deduplication and splitting."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from plateful.domain.detections import Detections
from plateful.errors import BadInput, BadRequest, BadTable
from plateful.imaging.preprocess import encode_stored_tray
from plateful_trainer.datasets.loading import load_dataset
from plateful_trainer.datasets.splitting import group_duplicates, select_holdout
from support.helpers import encode_image, write_files


def create_image(seed, size=(90, 60), **options):
    pixels = np.random.default_rng(seed).integers(0, 255, (6, 9, 3), np.uint8)
    return encode_image(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST), **options)


def create_images(path_pattern, seeds):
    return {path_pattern.format(seed): create_image(seed) for seed in seeds}


def create_voc_xml(boxes_by_label):
    coordinates = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = (
        f"<object><name>{label}</name><bndbox>{coordinates.format(*box)}</bndbox></object>"
        for label, box in boxes_by_label.items()
    )
    return f"<annotation>{''.join(objects)}</annotation>".encode()


def crop_on_device(seed, box):
    """Return the sample that a device stores for `box` of the image of `seed`."""
    return encode_stored_tray(create_image(seed), Detections([box], ["food"]))[1][0]


def read_images(images):
    return {path.read_bytes() for path in images.paths}


def count_splits(dataset):
    return len(dataset.train), len(dataset.validation), len(dataset.test)


@pytest.fixture
def load_files(tmp_path):
    """A function that writes files and loads them as a dataset."""

    def write_and_load(files, *sources):
        root = write_files(tmp_path / "dataset", files)
        return load_dataset([root / source for source in sources or ["."]], tmp_path / "work")

    return write_and_load


def test_nested_class_directories_load_and_skip_an_invalid_image(load_files):
    files = create_images("fruit/apple/{}.JPG", range(20))
    files |= create_images("soup/{}.jpg", range(20, 30))
    files |= {"soup/bad.jpg": b"no", "soup/.DS_Store": b"", "soup/notes.txt": b""}
    dataset = load_files(files)
    assert dataset.classes == ["apple", "soup"]
    assert np.bincount(dataset.validation.labels).tolist() == [2, 1]
    assert count_splits(dataset) == (27, 3, 0)
    (error,) = dataset.errors
    assert "bad.jpg: not a JPEG" in error


def test_official_splits_are_preserved(load_files):
    files = create_images("test/new/{}.jpg", [99])
    for index, split in enumerate(("Train", "val", "test")):
        for label, offset in (("a", 0), ("b", 50)):
            start = offset + 10 * index
            files |= create_images(f"{split}/{label}/{{}}.jpg", range(start, start + 4 - index))
    dataset = load_files(files)
    assert count_splits(dataset) == (8, 6, 4)
    assert {path.parent.parent.name for path in dataset.validation.paths} == {"val"}
    assert "no training image" in dataset.errors[0]


def test_food101_merges_with_another_spelling_of_a_class(load_files):
    files = create_images("x/food-101/images/apple_pie/{}.jpg", range(5))
    files["x/food-101/meta/train.txt"] = (
        b"apple_pie/0\r\napple_pie/1\r\napple_pie/2\r\napple_pie/7\r\n"
    )
    files["x/food-101/meta/test.txt"] = b"apple_pie/3\napple_pie/4\n\n"
    files |= create_images("custom/Apple Pie/{}.jpg", [10])
    files |= create_images("custom/tea/{}.jpg", [11, 12])
    dataset = load_files(files, "x", "custom")
    assert dataset.classes == ["apple_pie", "tea"]
    assert count_splits(dataset) == (4, 2, 2)
    assert "7.jpg" in dataset.errors[0]


def test_uecfood_boxes_are_cropped_as_on_a_device(load_files):
    files = create_images("1/{}.jpg", [1, 2]) | create_images("2/{}.jpg", [3, 4])
    files["category.txt"] = b"id\tname\n1\trice\n2\teels on rice\n"
    files["1/bb_info.txt"] = b"img x1 y1 x2 y2\n1 0 0 40 30\n2 10 10 50 40\n"
    files["2/bb_info.txt"] = b"img x1 y1 x2 y2\n3 50 30 120 99\n4 0 0 40 30\n4 9 9 9 9\n"
    dataset = load_files(files)
    assert dataset.classes == ["eels on rice", "rice"]
    boxes = {1: (0, 0, 40, 30), 2: (10, 10, 50, 40), 3: (50, 30, 120, 99), 4: (0, 0, 40, 30)}
    expected = {crop_on_device(seed, box) for seed, box in boxes.items()}
    assert read_images(dataset.train + dataset.validation) == expected
    (error,) = dataset.errors
    assert "4.jpg" in error
    assert "9, 9, 9, 9" in error


@pytest.mark.parametrize(
    ("image_prefix", "xml_prefix"), [("", ""), ("JPEGImages/", "Annotations/")]
)
def test_voc_boxes_of_one_image_share_a_split(load_files, image_prefix, xml_prefix):
    boxes = {"rice": (0, 0, 30, 20), "fish": (40, 20, 90.0, 60)}
    files = create_images(image_prefix + "{}.JPG", range(6))
    files |= {f"{xml_prefix}{seed}.xml": create_voc_xml(boxes) for seed in (*range(6), 9)}
    dataset = load_files(files | {f"{xml_prefix}0.xml": b"<annotation>"})
    assert count_splits(dataset) == (8, 2, 0)
    crops_by_image = [{crop_on_device(seed, box) for box in boxes.values()} for seed in range(6)]
    assert read_images(dataset.validation) in crops_by_image
    assert len(dataset.errors) == 2


def test_csv_assigns_splits_and_rejects_an_unknown_one(load_files):
    rows = "".join(f"p\\{n}.jpg;{'ab'[n % 2]};{'TEST' if n > 5 else ''}\n" for n in range(8))
    files = create_images("p/{}.jpg", range(8))
    files["list.csv"] = f"Photos\n\nFile;Class;Split\n{rows}".encode()
    assert count_splits(load_files(files, "list.csv")) == (4, 2, 2)
    with pytest.raises(BadTable, match=r"row 2: expected split .*, got 'later'"):
        load_files({"list.csv": b"file,label,split\np/0.jpg,a,later"}, "list.csv")


def test_rescaled_duplicates_share_a_split(load_files):
    files = {}
    for seed in range(40):
        files[f"{seed % 2}/{seed} a.jpg"] = create_image(seed)
        files[f"{seed % 2}/{seed} b.jpg"] = create_image(seed, (180, 120), quality=60)
    dataset = load_files(files)
    train_seeds, validation_seeds = (
        {path.stem[:-2] for path in images.paths} for images in (dataset.train, dataset.validation)
    )
    assert len(validation_seeds) == 4
    assert not train_seeds & validation_seeds


def test_hashes_within_hamming_distance_3_are_duplicates():
    original, duplicate, distinct = group_duplicates([0, 1 | 1 << 20 | 1 << 40, 0xFF00])
    assert original == duplicate != distinct


def test_the_only_image_of_a_class_is_not_held_out():
    assert select_holdout([0, 1], [0, 2**64 - 1]) == set()


def test_fewer_than_two_classes_are_rejected(load_files):
    with pytest.raises(BadRequest, match="one subdirectory per class"):
        load_files(create_images("{}.jpg", range(3)))
    with pytest.raises(BadRequest, match="at least 2 classes, got 1"):
        load_files(create_images("a/{}.jpg", range(3)))


def test_real_datasets_load(dataset_directory, tmp_path):
    assert count_splits(load_dataset([dataset_directory / "food10"], tmp_path)) == (900, 100, 1000)
    plates = load_dataset([dataset_directory / "plates"], tmp_path)
    assert (len(plates.classes), len(plates.test), plates.errors) == (19, 110, [])


CELLS = st.sampled_from(
    [
        *("0", "1", "2", "0.jpg", "1/0.jpg", "a/0", "a", "b", "=1+1", "<b>", "test", "..", "/"),
        *("40", "-3", "1e999", "nan", "9,5", "", '"', "\0", "\ufeff", "é", "x" * 300, "\\", "PK"),
    ]
)
INDEX_FILES = {
    "list.csv": ("file,label,split,left,top,right,bottom\n", ",", {}),
    "meta/train.txt": ("", "/", {}),
    "category.txt": ("id\tname\n", "\t", {"1/bb_info.txt": b"img x1 y1 x2 y2\n0 0 0 40 30\n"}),
    "1/bb_info.txt": ("img x1 y1 x2 y2\n", " ", {"category.txt": b"id\tname\n1\trice\n"}),
}


@pytest.mark.parametrize("name", INDEX_FILES)
@given(rows=st.lists(st.lists(CELLS, max_size=7), max_size=4), suffix=st.binary(max_size=6))
def test_malformed_index_file_raises_only_bad_input(name, tmp_path_factory, rows, suffix):
    header, separator, other_files = INDEX_FILES[name]
    text = header + "".join(separator.join(row) + "\n" for row in rows)
    files = dict.fromkeys(("0.jpg", "1/0.jpg", "images/a/0.jpg"), create_image(0)) | other_files
    root = write_files(tmp_path_factory.mktemp("dataset"), files | {name: text.encode() + suffix})
    with pytest.raises(BadInput, match=r"\w"):  # One distinct image is never a valid dataset.
        load_dataset([root / name if name == "list.csv" else root], root / "work")
