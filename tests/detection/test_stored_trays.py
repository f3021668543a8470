"""A tray's stored image, its boxes, and their links to the crops, on real daemons."""

import io

import pytest
from PIL import Image

from plateful.domain.detections import Detections
from plateful.imaging.preprocess import encode_stored_tray
from plateful.testing.daemon_process import launch_daemon
from stored.make_trays import BUNDLE_PATH, draw_flat_tray
from support.helpers import encode_image, get_sample_counts, run_cli

OPTIONS = ("--bundle", BUNDLE_PATH, "--trust", BUNDLE_PATH.with_suffix(".pub"))
ITEMS, IMAGE = draw_flat_tray(0, (1280, 960))
LABELS = [label for label, _ in ITEMS]


def get_size(jpeg):
    return Image.open(io.BytesIO(jpeg)).size


def list_box_labels(client):
    return [[box.label for box in tray.boxes] for tray in client.samples("background")]


@pytest.fixture(scope="module")
def shared_client(tmp_path_factory):
    with launch_daemon(tmp_path_factory.mktemp("data"), *OPTIONS) as daemon:
        yield daemon.client


@pytest.mark.parametrize(
    ("size", "expected"),
    [((2048, 1536), (1024, 768)), ((1536, 2048), (768, 1024)), ((640, 480), (640, 480))],
)
def test_encode_stored_tray_keeps_detector_resolution_with_large_box(size, expected):
    detections = Detections([(0, 0, *size)], ["rice"])
    jpeg, (crop,), _ = encode_stored_tray(encode_image(Image.new("RGB", size)), detections)
    assert (get_size(jpeg), get_size(crop)) == (expected, (384, 384))


def test_boxes_follow_move_rename_merge_delete_and_undo(empty_client):
    client = empty_client
    client.learn([(ITEMS, IMAGE)])
    *crops, tray = client.samples()
    assert get_size(client.sample_photo(tray.id)) == (1024, 768)
    for box, crop, (_, expected) in zip(tray.boxes, crops, ITEMS, strict=True):
        assert (box.sample_id, box.label, box.class_id) == (crop.id, crop.label, crop.class_id)
        actual = box.left * 1280, box.top * 960, box.right * 1280, box.bottom * 960
        assert actual == pytest.approx(expected)
    client.move_samples([crops[0].id], "pepper")
    client.rename("lettuce", "salad")
    client.merge("cheese", "salad")
    assert list_box_labels(client) == [["pepper", "salad", "salad"]]
    client.delete_samples([crops[1].id])
    assert list_box_labels(client) == [["pepper", "", "salad"]]
    client.undo()
    assert list_box_labels(client) == [["pepper", "salad", "salad"]]
    residuals = client.forget("pepper", purge=True).residuals
    assert [list(r.sample_ids) for r in residuals if r.kind == "trays"] == [[tray.id]]
    assert list_box_labels(client) == [["", "salad", "salad"]]


def test_annotations_of_one_image_keep_their_own_links(empty_client):
    relabelled = [("pepper", ITEMS[0][1]), *ITEMS[1:]]
    for items in (ITEMS, relabelled, ITEMS[:1]):
        empty_client.learn([(items, IMAGE)])
    assert list_box_labels(empty_client) == [LABELS, ["pepper", *LABELS[1:]], ["tomato"]]
    empty_client.undo()
    assert list_box_labels(empty_client) == [LABELS, ["pepper", *LABELS[1:]]]


def test_trays_survive_pack_and_class_directories(empty_client, tmp_path):
    source, pack_path, directory = empty_client, tmp_path / "pack", tmp_path / "classes"
    source.learn([(ITEMS, IMAGE), (ITEMS[:1], IMAGE), ("background", IMAGE)])
    source.export_pack(pack_path)
    assert run_cli("export", "folders", directory, "--server", source.target).returncode == 0
    assert not source.import_pack(pack_path).HasField("change")
    with launch_daemon(tmp_path / "data", *OPTIONS) as daemon:
        target = daemon.client
        target.import_pack(pack_path)
        assert list_box_labels(target) == [LABELS, ["tomato"], []]
        trays = list(target.samples("background"))
        assert {get_size(target.sample_photo(tray.id)) for tray in trays} == {(1024, 768)}
        target.delete_samples([trays[0].id])
        target.purge()
        assert target.import_pack(pack_path).deleted_count == 1
        target.undo(trays[0].lesson)
        assert get_sample_counts(target) == {}
        # The crops arrive in a later change than their trays.
        for label in ("background", *LABELS):
            target.learn((label, path) for path in (directory / label).iterdir())
        assert sorted(list_box_labels(target)) == [[], ["tomato"], LABELS]
