"""What an import does on a device that has diverged from the pack's source, on real daemons."""

import zipfile
from datetime import datetime, timezone

import pytest

from plateful import errors, limits
from plateful.formats import packs
from plateful.testing.daemon_process import launch_daemon
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes, Photo
from stored.make import create_small_image
from stored.make_trays import BUNDLE_PATH
from support.helpers import create_jpeg, get_sample_counts

OPTIONS = ("--bundle", BUNDLE_PATH, "--trust", BUNDLE_PATH.with_suffix(".pub"))
SAMPLE_COUNTS = {"pizza": 2, "rice": 2}


def learn_dish(client, label, dish=None):
    client.learn([(label, create_small_image(dish or label, seed)) for seed in range(2)])


def set_attributes(client, label, **values):
    client.update_attributes([pb.AttributesUpdate(label=label, attributes=Attributes(**values))])


def get_catalog(client):
    return {c.label: (c.id, c.samples, c.attributes) for c in client.classes(include_empty=True)}


def list_differences(response):
    return [(d.label, d.field, d.device_value, d.request_value) for d in response.differences]


@pytest.fixture(scope="module")
def source_client(tmp_path_factory):
    with launch_daemon(tmp_path_factory.mktemp("source"), *OPTIONS) as daemon:
        client = daemon.client
        learn_dish(client, "pizza")
        learn_dish(client, "rice")
        set_attributes(client, "pizza", price="3.50", currency="EUR", allergens=["milk"])
        set_attributes(client, "rice", no_allergens=True, description="boiled", kcal=0)
        client.create_class("pie", Attributes(sku="7", barcodes=["96385074"], custom={"a": "b"}))
        client.create_class("soup")
        client.set_menu("today", ["rice", "pie"])
        yield client


@pytest.fixture
def source(source_client):
    """The exporting device. Its changes are undone after the test."""
    revision = source_client.status().revision
    yield source_client
    for change in list(source_client.history()):
        if change.id > revision:
            source_client.undo(change.id)


@pytest.fixture
def target(tmp_path):
    """An empty device."""
    with launch_daemon(tmp_path / "target", *OPTIONS) as daemon:
        yield daemon.client


@pytest.fixture
def pack(source, tmp_path):
    path = tmp_path / "pack"
    assert source.export_pack(path) == SAMPLE_COUNTS | {"pie": 0, "soup": 0}
    return path


def test_import_copies_catalog_once_and_again_after_undo(source, target, pack):
    for _ in range(2):
        target.import_pack(pack)
        assert get_catalog(target) == get_catalog(source)
        revision = target.status().revision
        assert target.import_pack(pack) == pb.LearnResponse()
        assert target.status().revision == revision
        undo = target.undo()
        assert get_catalog(target) == {}
    target.undo(undo.id)
    assert get_catalog(target) == get_catalog(source)


def test_pack_has_menus_and_source_but_no_pinned_price(source, tmp_path):
    set_attributes(source, "pizza", pinned_price="9.87")
    set_attributes(source, "rice", pinned_price="9.87", currency="EUR")
    source.export_pack(path := tmp_path / "pack")
    with packs.PACK_FORMAT.open_reader(path) as reader:
        manifest = reader.manifest
    catalog = get_catalog(source)
    assert manifest.menus == [packs.PackedMenu("today", [catalog["rice"][0], catalog["pie"][0]])]
    assert manifest.source.revision == source.status().revision
    assert manifest.source.time >= next(source.history()).time.seconds
    assert [c.label for c in manifest.classes if c.attributes.currency] == ["pizza"]
    assert b"9.87" not in zipfile.ZipFile(path).read("manifest.json")
    messages = list(source.export_samples())
    assert [bool(message.photo.encoded) for message in messages] == 4 * [True]
    assert not any(message.attributes.pinned_price for message in messages)


def test_import_keeps_time_and_source_of_samples(source, target, tmp_path):
    source.correct(create_small_image("rice", 5), "rice", reviewed=True)
    messages = list(source.export_samples(["rice"]))
    messages[0].time.FromDatetime(datetime(2001, 2, 3, tzinfo=timezone.utc))
    packs.write_pack(tmp_path / "pack", messages)
    target.import_pack(tmp_path / "pack")
    actual = [(sample.time, sample.source) for sample in target.samples()]
    assert actual == [(message.time, message.source) for message in messages]
    assert actual[-1][1] == pb.SAMPLE_SOURCE_CORRECTED


def test_import_reports_changed_price_and_matches_renamed_class_by_id(source, target, pack):
    target.import_pack(pack)
    target.rename("rice", "pilaf")
    set_attributes(source, "pizza", price="4.00")
    source.export_pack(pack)
    expected = get_catalog(target)
    response = target.import_pack(pack)
    assert list_differences(response) == [
        ("pizza", "price", "3.50", "4.00"),
        ("pilaf", "label", "pilaf", "rice"),
    ]
    assert (response.HasField("change"), get_catalog(target)) == (False, expected)
    source.correct(create_small_image("rice", 5), "rice", reviewed=True)
    source.export_pack(pack)
    target.import_pack(pack)
    assert get_sample_counts(target) == {"pilaf": 3, "pizza": 2}


def test_import_rejects_new_class_with_label_of_renamed_class(source, target, pack):
    target.import_pack(pack)
    source.rename("rice", "pilaf")
    learn_dish(source, "rice", "salad")
    source.export_pack(pack)
    with pytest.raises(errors.LabelTaken, match="rename this device's class"):
        target.import_pack(pack)
    target.rename("rice", "pilaf")
    target.import_pack(pack)
    assert get_catalog(target) == get_catalog(source)


def test_undo_of_import_restores_earlier_attributes(target, pack):
    learn_dish(target, "pizza", "salad")
    set_attributes(target, "pizza", sku="1", no_allergens=True)
    expected = get_catalog(target)
    assert list_differences(target.import_pack(pack)) == [("pizza", "allergens", "none", "milk")]
    assert get_catalog(target)["pizza"][2].price == "3.50"
    target.undo()
    assert get_catalog(target) == expected


@pytest.mark.parametrize("is_purged", [False, True])
@pytest.mark.parametrize("is_same_class", [False, True])
def test_import_skips_removed_samples_unless_restored(target, pack, is_purged, is_same_class):
    if not is_same_class:
        learn_dish(target, "pizza")
    target.import_pack(pack)
    deleted, moved = target.samples("rice")
    target.delete_samples([deleted.id])
    target.move_samples([moved.id], "pilaf")
    target.forget("pizza")
    target.forget("soup")
    if is_purged:
        target.purge()
    expected = get_catalog(target)
    assert target.import_pack(pack) == pb.LearnResponse(deleted_count=4)
    assert get_catalog(target) == expected
    assert target.import_pack(pack, restore_deleted=True).deleted_count == 0
    assert get_sample_counts(target) == SAMPLE_COUNTS | {"pilaf": 1}
    assert get_catalog(target)["pizza"][2].allergens == ["milk"]
    assert "soup" in get_catalog(target)
    target.undo()
    assert get_catalog(target) == expected
    assert target.import_pack(pack) == pb.LearnResponse(deleted_count=4)


def test_import_works_after_undone_import_of_other_class_with_same_label(source, target, pack):
    other_pack = pack.with_name("other")
    messages = list(source.export_samples(["rice"]))
    for message in messages:
        message.class_id = "00000000-0000-4000-8000-000000000000"
    packs.write_pack(other_pack, messages)
    for path in (pack, other_pack):
        target.import_pack(path)
        target.undo()
    target.import_pack(pack)
    assert get_catalog(target) == get_catalog(source)


@pytest.mark.parametrize("label", ["pizza", "salad"])
def test_import_rejects_pack_in_other_currency(target, pack, label):
    target.create_class(label, Attributes(price="300", currency="JPY"))
    expected = get_catalog(target)
    with pytest.raises(errors.BadRequest, match=r"in EUR.*in JPY"):
        target.import_pack(pack)
    assert get_catalog(target) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"boxes": [pb.SampleBox(right=2, bottom=1, crop_sha256="00" * 32)]},
        {"boxes": [pb.SampleBox(right=float("nan"), bottom=1, crop_sha256="00" * 32)]},
        {"boxes": [pb.SampleBox(right=1, bottom=1, crop_sha256="00")]},
        {"boxes": [pb.SampleBox(right=1, bottom=1, crop_sha256="zz")]},
        {
            "boxes": (limits.MAX_DETECTIONS + 1)
            * [pb.SampleBox(right=1, bottom=1, crop_sha256="00" * 32)]
        },
        {"class_id": "rice"},
        {"time": {"seconds": 2**40}},
    ],
)
def test_learn_rejects_invalid_exported_fields(source, fields):
    message = pb.LearnRequest(
        label="background", photo=Photo(encoded=create_jpeg("rice")), **fields
    )
    with pytest.raises(errors.BadRequest):
        source._call_learn_rpc(pb.LearnRequest(), lambda: iter([message]), can_retry=False)
    assert get_sample_counts(source) == SAMPLE_COUNTS
