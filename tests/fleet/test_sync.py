"""Syncs between two real daemons."""

import itertools
import json
import random
import struct
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from click.testing import CliRunner

from plateful import errors
from plateful.bundles import signing
from plateful.cli import main
from plateful.client import Client
from plateful.domain.attributes import Attributes
from plateful.domain.catalog_manifest import Manifest, ManifestClass
from plateful.fleet.sources import CatalogSource, open_source
from plateful.fleet.sync import sync_device
from plateful.v1.catalog_pb2 import SyncCatalogRequest
from plateful.v1.technician_pb2 import AttributesUpdate
from support.helpers import DISH_LABELS, create_jpeg, create_samples, get_sample_counts
from support.trays import create_trays

_VERSIONS = itertools.count(10, 10)
_BARCODE = "4006381333931"


def run_sync(location, target, **options):
    """Sync `target`, and assert that it then matches and that a repeat changes nothing."""
    with open_source(getattr(location, "target", location), timeout=120) as source:
        result = sync_device(target, source, **options)
        if not options.get("dry_run"):
            status = target.status()
            assert (status.catalog_digest, status.catalog_modified) == (source.digest, False)
            assert not sync_device(target, source).report.HasField("change")
            assert target.status().revision == status.revision
    return result


def describe_device(client):
    """Return each class's sample count and attributes by label, and the menus."""
    classes = {c.label: (c.samples, c.attributes) for c in client.classes(include_empty=True)}
    return classes, [(menu.name, list(menu.labels), menu.is_default) for menu in client.menus()]


def set_attributes(client, label, **fields):
    client.update_attributes([AttributesUpdate(label=label, attributes=fields)])


def get_class(client, label):
    return next(c for c in client.classes(include_empty=True) if c.label == label)


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def write_signed_catalog(source, path, key_path, version):
    with open_source(source.target) as catalog:
        catalog.write_file(path, key_path, version)
    return path


def test_sync_copies_catalog_across_models_as_one_reversible_change(source, target):
    set_attributes(source, "rice", price="3.50", currency="EUR", description="boiled", kcal=200)
    set_attributes(source, "pizza", allergens=["gluten"], barcodes=[_BARCODE])
    source.create_class("water")
    source.set_menu("Lunch", ["rice", "water", "pizza"])
    source.set_default_menu("lunch")
    revision = target.status().revision
    differences = run_sync(source, target, dry_run=True).report.differences
    assert ("change", "rice", "price", "3.50") in [
        (d.action, d.label, d.field, d.new_value) for d in differences
    ]
    assert (target.status().revision, describe_device(target)) == (revision, ({}, []))

    change = run_sync(source, target).report.change
    assert (change.id, change.kind, change.can_undo) == (revision + 1, "sync", True)
    assert describe_device(target) == describe_device(source)
    assert get_class(target, "rice").id == get_class(source, "rice").id
    assert target.classify(create_jpeg("rice", 0)).label == "rice"

    undo = target.undo()
    assert describe_device(target) == ({}, [])
    assert target.status().catalog_digest == ""
    target.undo(undo.id)
    assert describe_device(target) == describe_device(source)


def test_sync_transfers_only_difference(source, target):
    run_sync(source, target)
    set_attributes(source, "rice", price="3.80")
    result = run_sync(source, target)
    assert (result.sent_images, result.report.difference_count) == (0, 1)
    assert result.sent_bytes < 1000
    source.learn(create_samples("rice", seeds=[50]))
    source.move_samples([next(source.samples("salad")).id], "pizza")
    assert run_sync(source, target).sent_images == 1
    assert get_sample_counts(target) == {"pizza": 3, "rice": 3, "salad": 1}


def test_sync_keeps_what_site_taught(source, target):
    set_attributes(source, "rice", price="3.50", currency="EUR")
    source.set_menu("lunch", DISH_LABELS)
    source.learn(create_trays()[:1])
    source.set_default_menu("lunch")
    run_sync(source, target)
    (tray,) = target.samples("background")
    assert [box.label for box in tray.boxes] == list(DISH_LABELS)
    target.learn([*create_samples("rice", "tomato soup", seeds=[7]), create_trays()[1]])
    set_attributes(target, "rice", pinned_price="2.00")
    target.update_menu("lunch", add=["tomato soup"])
    target.set_menu("own", ["rice"])
    target.set_default_menu("own")
    assert not target.status().catalog_modified

    set_attributes(source, "rice", price="4.00")
    source.update_menu("lunch", remove=["salad"])
    source.forget("background")
    run_sync(source, target)
    classes, menus = describe_device(target)
    counts = {"background": 1, "pizza": 4, "rice": 5, "salad": 4, "tomato soup": 1}
    assert {label: count for label, (count, _) in classes.items()} == counts
    assert (classes["rice"][1].price, classes["rice"][1].pinned_price) == ("4.00", "2.00")
    assert menus == [("lunch", ["pizza", "rice", "tomato soup"], False), ("own", ["rice"], True)]

    set_attributes(source, "rice", price="5", currency="USD")
    with pytest.raises(errors.AttributeConflict, match="pinned"):
        run_sync(source, target)


def test_sync_repairs_site_edits_of_catalog(source, target):
    source.set_menu("lunch", DISH_LABELS)
    run_sync(source, target)
    set_attributes(target, "rice", price="9")
    target.merge("pizza", "rice", force=True)
    target.forget("salad")
    target.delete_menu("lunch")
    assert target.status().catalog_modified
    assert run_sync(source, target).sent_images == 0
    assert describe_device(target) == describe_device(source)


def test_sync_matches_by_label_or_sku_and_follows_source(source, target):
    set_attributes(source, "salad", sku="S1")
    target.learn([("RICE", create_jpeg("rice", 8)), ("greens", create_jpeg("salad", 8))])
    set_attributes(target, "greens", sku="S1")
    rice_id = get_class(target, "RICE").id
    run_sync(source, target)
    assert get_sample_counts(target) == {"pizza": 2, "rice": 3, "salad": 3}

    source.rename("rice", "basmati")
    withdrawal = source.forget("salad")
    run_sync(source, target)
    assert get_sample_counts(target) == {"pizza": 2, "basmati": 3}
    assert get_class(target, "basmati").id == rice_id
    source.undo(withdrawal.id)
    run_sync(source, target)
    assert get_sample_counts(target)["salad"] == 3

    source.merge("salad", "pizza")
    run_sync(source, target)
    assert get_sample_counts(target) == {"pizza": 5, "basmati": 3}


def test_sync_does_not_match_new_class_to_withdrawn_namesake(source, target):
    run_sync(source, target)
    target.learn(create_samples("rice", seeds=[8]))
    source.forget("rice")
    source.learn([("rice", create_jpeg("tomato soup"))])
    run_sync(source, target)
    assert describe_device(target) == describe_device(source)


def test_sync_swaps_labels_and_resolves_collisions(source, target):
    run_sync(source, target)
    target.learn([("soup", create_jpeg("tomato soup")), ("bar", create_jpeg("pizza", 8))])
    set_attributes(target, "bar", barcodes=[_BARCODE])
    set_attributes(target, "soup", sku="own")
    for label, new_label in [("rice", "x"), ("pizza", "rice"), ("x", "pizza"), ("salad", "soup")]:
        source.rename(label, new_label)
    set_attributes(source, "soup", sku="fleet", barcodes=[_BARCODE])
    before = describe_device(target)
    with pytest.raises(errors.LabelTaken, match="site's own class"):
        run_sync(source, target)
    assert describe_device(target) == before

    set_attributes(target, "soup", sku="fleet")
    before = describe_device(target)
    run_sync(source, target)
    assert get_sample_counts(target) == {"bar": 1, "pizza": 2, "rice": 2, "soup": 3}
    assert get_class(target, "rice").id == get_class(source, "rice").id
    assert not get_class(target, "bar").attributes.barcodes
    target.undo()
    assert describe_device(target) == before


def test_sync_rejects_mass_withdrawal_unless_forced(source, target):
    run_sync(source, target)
    source.forget("rice")
    source.forget("pizza")
    with pytest.raises(errors.MassWithdrawal, match="2 of the device's 3"):
        run_sync(source, target)
    empty_source = CatalogSource(Manifest(), bytes)
    with pytest.raises(errors.MassWithdrawal):
        sync_device(target, empty_source)
    assert len(get_sample_counts(target)) == 3
    run_sync(source, target, force=True)
    assert get_sample_counts(target) == {"salad": 2}


def test_sync_carries_name_to_model_that_cannot_use_it(target):
    embedding = struct.pack("<768e", 1, *[0] * 767)
    attributes = Attributes(by_name=True, description="with chips")
    entry = ManifestClass(str(uuid.uuid4()), "Menu 2", attributes, name_embedding=embedding)
    report = sync_device(target, CatalogSource(Manifest((entry,)), bytes)).report
    assert "name" in report.warnings[0]
    with open_source(target.target) as copy:
        assert copy.manifest.classes == (entry,)
    unnamed = ManifestClass(entry.id, entry.label, Attributes(price="5"))
    sync_device(target, CatalogSource(Manifest((unnamed,)), bytes))
    assert Attributes.from_message(get_class(target, "Menu 2").attributes) == unnamed.attributes


def test_sync_keeps_name_that_site_taught(source, target, tmp_path):
    attributes = Attributes(by_name=True, description="with chips")
    embedding = struct.pack("<768e", 1, *[0] * 767)
    entry = ManifestClass(str(uuid.uuid4()), "Menu 2", attributes, name_embedding=embedding)
    CatalogSource(Manifest((entry,)), bytes).write_file(tmp_path / "names.pack")
    target.import_pack(tmp_path / "names.pack")
    for price in "5", "6":
        set_attributes(source, "Menu 2", price=price)
        run_sync(source, target)
        actual = get_class(target, "Menu 2").attributes
        assert (actual.price, actual.by_name, actual.description) == (price, True, "with chips")


def apply_random_edit(client, rng):
    """Make one random change, which the device may reject."""
    label, other = rng.sample("abcde", 2)
    sample_ids = [sample.id for sample in client.samples()] or [1]
    edits = [
        lambda: client.learn([(label, create_jpeg("rice", rng.randrange(8)))]),
        lambda: client.create_class(label),
        lambda: client.rename(rng.choice([label, *DISH_LABELS]), other),
        lambda: client.merge(label, other, force=True),
        lambda: client.forget(label),
        lambda: client.move_samples([rng.choice(sample_ids)], label),
        lambda: client.delete_samples([rng.choice(sample_ids)]),
        lambda: set_attributes(client, label, sku=rng.choice("12"), price=rng.choice("34")),
        lambda: set_attributes(client, label, barcodes=[_BARCODE], pinned_price="1"),
        lambda: client.set_menu(rng.choice("mn"), [label, other]),
        lambda: client.set_default_menu(rng.choice("mn")),
        lambda: client.delete_menu(rng.choice("mn")),
        client.undo,
    ]
    with suppress(errors.BadInput, errors.NotFound, errors.Conflict, errors.WrongState):
        rng.choice(edits)()


def test_sync_converges_and_undoes_after_random_edits(source, target):
    rng = random.Random(0)
    for _ in range(12):
        for client in rng.choices([source, target], [3, 2], k=6):
            apply_random_edit(client, rng)
        before = describe_device(target)
        try:
            change_id = run_sync(source, target, force=True).report.change.id
        except errors.LabelTaken:  # A rename collides with a site's class that has another SKU.
            continue
        if change_id:
            after, undo = describe_device(target), target.undo(change_id)
            assert describe_device(target) == before
            target.undo(undo.id)
            assert describe_device(target) == after
            assert describe_device(source)[0].keys() <= after[0].keys()


def test_sync_applies_once_when_run_concurrently(source, target):
    revision = target.status().revision
    with open_source(source.target) as catalog, ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: sync_device(target, catalog), range(3)))
    assert sorted(result.report.change.id for result in results) == [0, 0, revision + 1]
    assert describe_device(target) == describe_device(source)


def test_sync_changes_nothing_if_stream_or_delta_is_invalid(source, target):
    source.learn(create_samples("rice", seeds=[60]))
    revision = target.status().revision
    with pytest.raises(errors.BadRequest, match="manifest is invalid"):
        target.send_catalog_delta(SyncCatalogRequest(delta=b"{}"))
    with open_source(source.target) as catalog:
        catalog.read_image = lambda _: b"\xff\xd8 truncated"
        with pytest.raises(errors.BadPhoto):
            sync_device(target, catalog)

        def fail_to_read(digest):
            raise errors.UnreadableFile(digest)

        catalog.read_image = fail_to_read
        with pytest.raises(errors.UnreadableFile):
            sync_device(target, catalog)
    assert target.status().revision == revision


def test_sync_reads_pack_with_same_digest_as_its_device(source, target, tmp_path):
    source.learn(create_trays()[:1])
    source.set_menu("lunch", ["rice"])
    source.set_default_menu("lunch")
    set_attributes(source, "rice", pinned_price="1", currency="EUR", kcal=5)
    source.export_pack(path := tmp_path / "all.pack")
    target.import_pack(path)
    source.forget("salad")
    source.export_pack(path)
    assert run_sync(path, target).sent_images == 0
    assert "salad" not in get_sample_counts(target)
    assert not run_sync(source, target).report.HasField("change")


def test_apply_catalog_file_never_accepts_older_file(source, target, release_factory, tmp_path):
    key_path, version = release_factory.private_key_path, next(_VERSIONS)
    old_path = write_signed_catalog(source, tmp_path / "old", key_path, version)
    set_attributes(source, "rice", price="4")
    same_number_path = write_signed_catalog(source, tmp_path / "same", key_path, version)
    new_path = write_signed_catalog(source, tmp_path / "new", key_path, version + 1)
    target.apply_catalog_file(new_path, dry_run=True)
    target.apply_catalog_file(old_path)
    with pytest.raises(errors.NotNewer):
        target.apply_catalog_file(same_number_path)
    change = target.apply_catalog_file(new_path).change
    assert describe_device(target) == describe_device(source)
    assert not target.apply_catalog_file(new_path).HasField("change")

    with Client(target.target, role="operator") as operator:
        assert operator.status().catalog_change_id == change.id
        assert operator.roll_back_catalog(change.id)
        assert operator.roll_back_catalog(change.id) is None
        with pytest.raises(errors.CannotUndo, match="not a sync"):
            operator.roll_back_catalog(target.create_class("own").id)
    assert not get_class(target, "rice").attributes.price
    with pytest.raises(errors.NotNewer):
        target.apply_catalog_file(old_path, force=True)
    with pytest.raises(errors.NotNewer):
        run_sync(old_path, target)
    run_sync(new_path, target)

    write_signed_catalog(source, same_number_path, key_path, version + 2)
    assert not target.apply_catalog_file(same_number_path).HasField("change")
    assert target.status().catalog_version == version + 2


def test_apply_catalog_file_verifies_signature(source, target, release_factory, tmp_path):
    path, revision, version = tmp_path / "catalog", target.status().revision, next(_VERSIONS)
    source.export_pack(path)
    with pytest.raises(errors.Unsigned):
        target.apply_catalog_file(path)
    signing.generate_key_pair(tmp_path / "other.key", tmp_path / "other.pub")
    write_signed_catalog(source, path, tmp_path / "other.key", version)
    for apply_file in (target.apply_catalog_file, lambda file: run_sync(file, target)):
        with pytest.raises(errors.UntrustedKey):
            apply_file(path)
    write_signed_catalog(source, path, release_factory.private_key_path, version)
    with Client(target.target, role="technician") as technician, pytest.raises(errors.WrongRole):
        run_sync(path, technician)
    with zipfile.ZipFile(path, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("manifest.json", archive.read("manifest.json").replace(b"rice", b"mice"))
    for apply_file in (target.apply_catalog_file, lambda file: run_sync(file, target)):
        with pytest.raises(errors.BadSignature):
            apply_file(path)
    with pytest.raises(errors.BadPack):
        target.apply_catalog_file(release_factory.create_release(1))
    assert target.status().revision == revision


def test_fleet_sync_reports_each_device(source, target, tmp_path):
    (list_path := tmp_path / "devices").write_text(f"# Sites\n{target.target}\n{source.target}\n")
    command = "fleet", "sync", "--timeout", 120, "--from", source.target, "--devices", list_path
    result = run_command(*command, "--dry-run")
    assert (result.exit_code, "  add 2 samples of 'rice'" in result.stdout) == (0, True)
    result = run_command(*command, "--json", absent := f"unix:{tmp_path}/absent")
    states = {row["address"]: row["state"] for row in map(json.loads, result.stdout.splitlines())}
    assert states == {absent: "unreachable", target.target: "changed", source.target: "source"}
    assert result.exit_code == 3
    source.forget("rice")
    source.forget("pizza")
    assert run_command(*command).exit_code == 1
    assert run_command(*command, "--force").exit_code == 0


def test_catalog_commands_sign_and_apply_file(source, target, release_factory, tmp_path):
    path, version = tmp_path / "catalog", next(_VERSIONS)
    run_command("catalog", "export", path, "--server", source.target)
    key_options = "--key", release_factory.private_key_path, "--version", version
    info = json.loads(run_command("catalog", "sign", path, *key_options, "--json").stdout)
    assert (info["version"], info["classes"], info["samples"]) == (version, 3, 6)
    result = run_command("catalog", "apply", path, "--server", target.target, "--json")
    record = json.loads(result.stdout)
    assert (record["changed"], record["digest"]) == (True, info["digest"])
    run_command("catalog", "rollback", record["change_id"], "--server", target.target)
    assert get_sample_counts(target) == {}
    assert run_command("catalog", "info", release_factory.create_release(1)).exit_code == 1


def test_default_menu_applies_to_requests_without_menu(source):
    image = create_jpeg("rice", 0)
    creation = source.set_menu("lunch", ["pizza", "salad"])
    assert run_command("menu", "default", "Lunch", "--server", source.target).exit_code == 0
    assert source.status().default_menu == "lunch"
    assert [item.label for item in source.menu_items()] == ["pizza", "salad"]
    assert (source.classify(image).label, source.classify(image, menu="*").label) == ("", "rice")
    with pytest.raises(errors.CannotUndo, match="default"):
        source.undo(creation.id)
    with pytest.raises(errors.MenuNotFound):
        source.set_default_menu("dinner")
    source.delete_menu("lunch")
    assert source.classify(image).label == "rice"
    source.undo()
    assert source.status().default_menu == "lunch"
