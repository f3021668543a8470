"""Exclusion of duplicates across splits, and the digests of a dataset's training images."""

import hashlib
import io

import pytest
from PIL import Image

from plateful.domain.detections import Detections
from plateful.errors import BadRequest
from plateful.imaging.preprocess import encode_stored_image, encode_stored_tray
from plateful_trainer.datasets.loading import load_dataset
from plateful_trainer.datasets.records import Exclusion
from support.helpers import create_jpeg, encode_image, write_files

TRAIN_FILES = {
    f"train/{dish}/{n}.jpg": create_jpeg(dish, n) for dish in ("pizza", "rice") for n in range(3)
}


def reencode(jpeg):
    return encode_image(Image.open(io.BytesIO(jpeg)).reduce(2), quality=60)


def test_copies_of_an_earlier_split_are_excluded(tmp_path):
    files = TRAIN_FILES | {
        "val/pizza/new.jpg": create_jpeg("pizza", 3),
        "val/pizza/copy.jpg": reencode(create_jpeg("pizza", 0)),
        "test/rice/new.jpg": create_jpeg("rice", 3),
        "test/rice/copy.jpg": create_jpeg("rice", 1),
        "test/rice/relabelled.jpg": reencode(create_jpeg("pizza", 3)),
    }
    dataset = load_dataset([write_files(tmp_path / "dataset", files)], tmp_path)
    assert [path.name for path in dataset.test.paths] == ["new.jpg"]
    assert dataset.exclusions == [
        Exclusion("validation", 1, "another split"),
        Exclusion("test", 2, "another split"),
    ]


def test_test_split_of_only_duplicates_cannot_be_evaluated(tmp_path):
    copies = {name.replace("train", "test"): jpeg for name, jpeg in TRAIN_FILES.items()}
    dataset = load_dataset([write_files(tmp_path / "dataset", TRAIN_FILES | copies)], tmp_path)
    with pytest.raises(BadRequest, match="Excluded 6 test images with a duplicate"):
        dataset.split_for_evaluation()


def test_digests_cover_what_a_device_stores_for_the_same_files(tmp_path):
    image, boxes = create_jpeg("salad"), [(0, 0, 40, 30), (50, 50, 200, 200)]
    rows = [f"{name},{name.split('/')[1]},,,," for name in TRAIN_FILES]
    rows += [f"tray.jpg,rice,{','.join(map(str, box))}" for box in boxes]
    table = "\n".join(["file,label,left,top,right,bottom", *rows]).encode()
    root = write_files(tmp_path / "dataset", TRAIN_FILES | {"tray.jpg": image, "list.csv": table})
    dataset = load_dataset([root / "list.csv"], tmp_path)
    tray, crops, _ = encode_stored_tray(image, Detections(boxes, ["rice", "rice"]))
    stored = [tray, *crops, *map(encode_stored_image, TRAIN_FILES.values())]
    actual = dataset.training_images.digests | dataset.validation_images.digests
    assert {hashlib.sha256(jpeg).digest() for jpeg in stored} <= actual
