"""Packs and export trees as datasets, and the conditions that select from them."""

import hashlib
from datetime import UTC, datetime
from functools import cache

import pytest

from plateful.errors import BadRequest
from plateful.formats.export_trees import update_tree
from plateful.formats.packs import write_pack
from plateful.v1.technician_pb2 import SAMPLE_SOURCE_CORRECTED, SAMPLE_SOURCE_TAUGHT, LearnRequest
from plateful_trainer.datasets.loading import load_dataset
from plateful_trainer.datasets.selection import Condition, Selection
from support.helpers import create_jpeg, write_files


@cache
def create_image(seed):
    return create_jpeg("pizza", seed)


def create_sample(label, seed, month=1, **fields):
    time = {"seconds": int(datetime(2027, month, 15, tzinfo=UTC).timestamp())}
    defaults = {"class_id": label, "source": SAMPLE_SOURCE_TAUGHT, "time": time}
    return LearnRequest(label=label, photo={"encoded": create_image(seed)}, **defaults | fields)


def create_header(device, time=0):
    source = {"device_name": device, "device_id": device, "time": {"seconds": time}}
    return LearnRequest(export_source=source)


def get_seeds(images):
    seed_by_content = {create_image(seed): seed for seed in range(20)}
    return sorted(seed_by_content[path.read_bytes()] for path in images.paths)


@pytest.fixture(params=["tree", "packs", "trees"])
def load_exports(request, tmp_path):
    """A function that loads the exports of devices "a" and "b" in one layout."""

    def write_and_load(samples_a, samples_b, **conditions):
        root = tmp_path / "fleet"
        for time, (device, samples) in enumerate({"a": samples_a, "b": samples_b}.items()):
            messages = [create_header(device, time), *samples]
            if request.param == "packs":
                write_pack(root / device, messages)
            else:
                update_tree(
                    root / device if request.param == "trees" else root, messages, False, ""
                )
        selection = Selection(**{k: [*map(Condition.parse, v)] for k, v in conditions.items()})
        return load_dataset([root], tmp_path / "work", selection=selection)

    return write_and_load


COMMON_SAMPLES = [create_sample(("rice", "soup")[seed % 2], seed) for seed in range(4)]


def test_exports_merge_by_image_and_class_id(load_exports):
    renamed = [create_sample("broth", seed, class_id="soup") for seed in (1, 5)]
    dataset = load_exports(
        [*COMMON_SAMPLES, create_sample("rice", 6), create_sample("rice", 7, unreviewed=True)],
        [*renamed, create_sample("broth", 6, class_id="soup"), create_sample("background", 8)],
    )
    assert dataset.classes == ["broth", "rice"]
    assert get_seeds(dataset.train + dataset.validation) == [0, 1, 2, 3, 5]
    (error,) = dataset.errors
    assert "several labels, ['broth', 'rice']" in error


@pytest.mark.parametrize(
    ("conditions", "expected_train", "expected_test"),
    [
        ({"hold_out": ["device=b"]}, [4], [5, 6]),
        ({"hold_out": ["since=2027-02-01"]}, [5], [4, 6]),
        ({"hold_out": ["device=b,since=2027-02-01"]}, [4, 5], [6]),
        ({"exclude": ["source=corrected"]}, [4, 6], []),
        ({"include": ["before=2027-02-01", "device=a"]}, [4, 5], []),
    ],
)
def test_conditions_filter_and_hold_out(load_exports, conditions, expected_train, expected_test):
    corrected = create_sample("soup", 5, source=SAMPLE_SOURCE_CORRECTED)
    dataset = load_exports(
        [*COMMON_SAMPLES, create_sample("rice", 4, month=2)],
        [*COMMON_SAMPLES, corrected, create_sample("soup", 6, month=3)],
        **conditions,
    )
    assert get_seeds(dataset.train + dataset.validation) == [0, 1, 2, 3, *expected_train]
    assert get_seeds(dataset.test) == expected_test


def test_conditions_that_match_nothing_are_rejected(load_exports):
    with pytest.raises(BadRequest, match=r"device='c'; the devices: \['a', 'b'\]"):
        load_exports(COMMON_SAMPLES, COMMON_SAMPLES, exclude=["device=c"])
    with pytest.raises(BadRequest, match="no image matches since=2030-01-01"):
        load_exports(COMMON_SAMPLES, COMMON_SAMPLES, hold_out=["since=2030-01-01"])


@pytest.mark.parametrize("text", ["", "site=a", "since=May", "source=x", "device=a,device=b"])
def test_invalid_condition_is_a_usage_error(run_trainer, tmp_path, text):
    arguments = "evaluate", tmp_path, "--out", tmp_path / "report", "--hold-out", text
    assert "Invalid value for '--hold-out'" in run_trainer(*arguments, exit_code=2)


def test_unrelated_files_do_not_make_a_directory_an_export(tmp_path):
    files = {f"{seed % 2}/{seed}.jpg": create_image(seed) for seed in range(4)}
    root = write_files(tmp_path / "dataset", files | {"images.manifest.json": b"[]"})
    write_pack(root / "old.pack", [create_sample("rice", 5)])
    assert load_dataset([root], tmp_path).classes == ["0", "1"]


def test_crops_of_one_tray_share_a_split_and_record_it(load_exports):
    samples = [create_sample(("rice", "soup")[seed % 2], seed) for seed in range(8)]
    digests = [hashlib.sha256(sample.photo.encoded).hexdigest() for sample in samples]
    trays = [
        create_sample("background", 10 + n, boxes=[{"crop_sha256": d} for d in digests[n : n + 2]])
        for n in range(0, 8, 2)
    ]
    dataset = load_exports(samples + trays, samples[:1])
    first, second = get_seeds(dataset.validation)
    assert (first % 2, second) == (0, first + 1)
    tray_digests = {hashlib.sha256(tray.photo.encoded).digest() for tray in trays}
    assert len(tray_digests & dataset.training_images.digests) == 3
