"""Turns the difference between a device and a manifest into the edits of one transaction."""

import uuid
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

from plateful.domain import names
from plateful.domain.attributes import format_value, normalize_gtin
from plateful.domain.catalog import BACKGROUND_LABEL
from plateful.domain.catalog_manifest import Manifest, ManifestClass, ManifestMenu, ManifestSample
from plateful.errors import AttributeConflict, LabelTaken
from plateful.services.changes.classes import forget_class, merge_classes
from plateful.services.changes.menus import delete_menu
from plateful.services.sync.matching import match_classes
from plateful.storage import catalog, history
from plateful.storage.manifests import CatalogReader
from plateful.storage.transaction import (
    CATALOG_DEFAULT_MENU,
    CLASS_LINK,
    MENU_LINK,
    NAME_LINK,
    SAMPLE_LINK,
    SITE_DEFAULT_MENU,
    FieldKey,
    Transaction,
)

_SYNC_ORIGIN = "sync"


@dataclass(frozen=True)
class Difference:
    """One thing that a sync changes. The fields are those of the API's `CatalogDifference`."""

    action: Literal["add", "match", "change", "merge", "withdraw"]
    label: str = ""
    menu: str = ""
    field: str = ""
    old_value: str = ""
    new_value: str = ""


class SyncPlanner:
    """Makes every edit of a sync but the insertion of `new_samples`, which needs their images."""

    def __init__(
        self, transaction: Transaction, reader: CatalogReader, base: Manifest, manifest: Manifest
    ) -> None:
        """`base` is the synced manifest of `reader`, and `manifest` is the source's."""
        self._transaction, self._reader = transaction, reader
        self._base, self._manifest = base, manifest
        self.class_ids = match_classes(transaction, reader, manifest)
        """The device's class by source id."""
        self.differences: list[Difference] = []
        self.new_samples: defaultdict[str, list[tuple[int, ManifestSample]]] = defaultdict(list)
        """By image digest, the samples to insert with their classes."""
        self.lost_labels: list[str] = []
        """The classes that are withdrawn, or are left with no sample and no name."""
        self._merge_target_ids: set[int] = set()

    def plan_edits(self) -> None:
        """Make the edits, or raise a `PlatefulError` if the site's own data conflicts."""
        base_classes = {entry.id: entry for entry in self._base.classes}
        for entry in self._manifest.classes:
            if entry.id not in base_classes:
                self._link_class(entry)
        self._remove_absent_classes()
        self._merge_site_namesakes()
        for entry in self._manifest.classes:
            class_id = self.class_ids[entry.id]
            if entry != base_classes.get(entry.id) or class_id in self._merge_target_ids:
                self._update_definition(class_id, entry)
                self._update_samples(class_id, entry)
        self._release_site_barcodes()
        self._update_menus()

    def _link_class(self, entry: ManifestClass) -> None:
        """Create, restore or adopt the class of `entry`."""
        transaction, class_id = self._transaction, self.class_ids.get(entry.id)
        if not class_id:
            is_id_taken = catalog.find_by_uuid(transaction.db, entry.id)
            class_uuid = str(uuid.uuid4()) if is_id_taken else entry.id
            class_id = catalog.create_class(transaction, entry.label, class_uuid, _SYNC_ORIGIN)
            self.class_ids[entry.id] = class_id
        if record := self._reader.records.get(class_id):
            if record.uuid != entry.id:
                self.differences.append(Difference("match", entry.label, old_value=record.label))
        else:
            self.differences.append(Difference("add", entry.label))
            self._restore_class(class_id)
        transaction.set_value("link", class_id, CLASS_LINK, entry.id)

    def _restore_class(self, class_id: int) -> None:
        """Make a class live, with the samples that a sync withdrew together with it."""
        transaction = self._transaction
        if transaction.is_live(class_id):
            return
        editor_id = history.find_last_editor(transaction.db, FieldKey("class", class_id, "state"))
        for (sample_id,) in transaction.db.execute(
            "SELECT samples.id FROM samples JOIN changes AS editor ON removed_by = editor.id "
            "JOIN changes ON changes.id = coalesce(editor.target, editor.id) "
            "WHERE class = ? AND editor.id = ? AND is_deleted AND changes.kind = 'sync'",
            (class_id, editor_id),
        ).fetchall():
            transaction.set_value("sample", sample_id, "is_deleted", False)
        transaction.set_value("class", class_id, "state", "implicit")
        transaction.set_value("class", class_id, "merged_into", None)

    def _remove_absent_classes(self) -> None:
        transaction, reader = self._transaction, self._reader
        matched_ids, removed_classes = set(self.class_ids.values()), self._manifest.removed_classes
        for class_id, source_id in reader.source_ids.items():
            if class_id not in matched_ids and source_id in self.class_ids:
                transaction.set_value("link", class_id, CLASS_LINK, None)  # It has a successor.
        for record in reader.records.values():
            source_id = reader.source_ids.get(record.id, record.uuid)
            is_removed = record.id in reader.source_ids or source_id in removed_classes
            if record.id in matched_ids or not is_removed:
                continue
            if record.key == BACKGROUND_LABEL:  # The site's own images and trays stay.
                self._update_samples(record.id, None)
                transaction.set_value("link", record.id, CLASS_LINK, None)
            elif target_id := self.class_ids.get(removed_classes.get(source_id, "")):
                self._merge_class(record.id, target_id)
            else:
                forget_class(transaction, record.id)
                self.differences.append(Difference("withdraw", record.label))
                self.lost_labels.append(record.label)

    def _merge_site_namesakes(self) -> None:
        """Merge each class of the site into the class that the source has renamed to its label."""
        site_records = {record.key: record for record in self._reader.list_site_classes()}
        matched_ids = set(self.class_ids.values())
        for entry in self._manifest.classes if site_records else ():
            record = site_records.get(names.compute_name_key(entry.label))
            if not record or record.id in matched_ids or not self._transaction.is_live(record.id):
                continue
            class_id, skus = self.class_ids[entry.id], (entry.attributes.sku, record.attributes.sku)
            if all(skus) and skus[0] != skus[1]:
                raise LabelTaken(
                    f"the catalog renames {self._transaction.get_label(class_id)!r} (SKU "
                    f"{skus[0]!r}) to {entry.label!r}, which is this site's own class with SKU "
                    f"{skus[1]!r}; rename or merge that class on the device first"
                )
            self._merge_class(record.id, class_id)

    def _merge_class(self, class_id: int, target_id: int) -> None:
        transaction = self._transaction
        label, target_label = map(transaction.get_label, (class_id, target_id))
        self.differences.append(Difference("merge", label, new_value=target_label))
        merge_classes(transaction, class_id, target_id, "")
        self._merge_target_ids.add(target_id)

    def _update_definition(self, class_id: int, entry: ManifestClass) -> None:
        transaction, attributes = self._transaction, entry.attributes
        current = transaction.get_attributes(class_id)
        if current.pinned_price:
            currency = attributes.currency if attributes.price else current.currency
            if current.currency and currency not in ("", current.currency):
                raise AttributeConflict(
                    f"this site has pinned the price of {entry.label!r} in {current.currency}, but "
                    f"the catalog is in {currency}; clear pinned_price on the device first"
                )
            attributes = replace(attributes, pinned_price=current.pinned_price, currency=currency)
        name_fields = [name for name in ("by_name", "description") if getattr(attributes, name)]
        transaction.set_value("link", class_id, NAME_LINK, name_fields or None)
        if not attributes.by_name and (site_name := self._reader.get_site_name(class_id)):
            attributes = attributes.combine(site_name)
        transaction.set_value("class", class_id, "label", entry.label)
        transaction.set_attributes(class_id, attributes)
        if not (entry.samples or entry.attributes.to_values()):
            transaction.set_value("class", class_id, "state", "declared")
        self._report_class_edits(class_id)

    def _report_class_edits(self, class_id: int) -> None:
        transaction, record = self._transaction, self._reader.records.get(class_id)
        label = transaction.get_label(class_id)
        old = {"label": record.label, **record.attributes.to_values()} if record else {}
        new = {"label": label} if record else {}
        new |= transaction.get_attributes(class_id).to_values()
        for name in old | new:
            if (values := (old.get(name), new.get(name)))[0] != values[1]:
                texts = map(format_value, values)
                self.differences.append(Difference("change", label, "", name, *texts))

    def _update_samples(self, class_id: int, entry: ManifestClass | None) -> None:
        """Add the missing samples of `entry`, and delete the synced ones that it lacks."""
        transaction, rows = self._transaction, self._reader.sample_rows
        expected = {sample.key: sample for sample in entry.samples} if entry else {}
        sample_ids, present_keys = list(transaction.find_samples_in_use(class_id)), set()
        deleted_count = 0
        for sample_id in filter(rows.__contains__, sample_ids):
            if (row := rows[sample_id]).sample.key in expected:
                present_keys.add(row.sample.key)
                if not row.is_synced:
                    transaction.set_value("link", sample_id, SAMPLE_LINK, True)
            elif row.is_synced:
                transaction.set_value("sample", sample_id, "is_deleted", True)
                deleted_count += 1
        missing = [sample for key, sample in expected.items() if key not in present_keys]
        for sample in missing:
            self.new_samples[sample.sha256].append((class_id, sample))
        label = transaction.get_label(class_id)
        if deleted_count:
            self.differences.append(
                Difference("withdraw", label, "", "samples", str(deleted_count))
            )
        if missing:
            self.differences.append(Difference("add", label, "", "samples", "", str(len(missing))))
        is_emptied = sample_ids and deleted_count == len(sample_ids) and not missing
        if is_emptied and entry and not transaction.get_value("class", class_id, "by_name"):
            self.lost_labels.append(label)

    def _release_site_barcodes(self) -> None:
        """Take the catalog's barcodes from the site's classes, as a barcode has one class."""
        transaction, matched_ids = self._transaction, set(self.class_ids.values())
        gtins = {normalize_gtin(b) for c in self._manifest.classes for b in c.attributes.barcodes}
        for record in self._reader.list_site_classes():
            barcodes = record.attributes.barcodes
            kept = [barcode for barcode in barcodes if normalize_gtin(barcode) not in gtins]
            is_own = record.id not in matched_ids and transaction.is_live(record.id)
            if is_own and len(kept) < len(barcodes):
                transaction.set_value("class", record.id, "barcodes", kept or None)
                self._report_class_edits(record.id)

    def _update_menus(self) -> None:
        transaction, manifest = self._transaction, self._manifest
        menus = {names.compute_name_key(menu.name): menu for menu in manifest.menus}
        old_default = catalog.get_default_menu(transaction.db)
        for key in sorted(self._reader.synced_menu_keys - menus.keys()):
            if name := transaction.get_value("menu", key, "name"):
                self.differences.append(Difference("withdraw", menu=name))
            delete_menu(transaction, key)
        for key, menu in menus.items():
            self._update_menu(key, menu)
        transaction.set_value(*CATALOG_DEFAULT_MENU, manifest.default_menu or None)
        new_default = transaction.get_value(*SITE_DEFAULT_MENU) or manifest.default_menu
        if new_default != old_default:
            difference = Difference("change", "", "", "default_menu", old_default, new_default)
            self.differences.append(difference)

    def _update_menu(self, key: str, menu: ManifestMenu) -> None:
        """Give a menu the source's classes, followed by the site's own classes on it."""
        transaction, synced_ids = self._transaction, set(self.class_ids.values())
        if not (old_name := transaction.get_value("menu", key, "name")):
            self.differences.append(Difference("add", menu=menu.name))
        elif old_name != menu.name:
            self.differences.append(
                Difference("change", "", menu.name, "name", old_name, menu.name)
            )
        transaction.set_value("menu", key, "name", menu.name)
        transaction.set_value("link", key, MENU_LINK, True)
        positions = transaction.get_menu_positions(key)
        ordered_ids = sorted(positions, key=lambda class_id: (positions[class_id], class_id))
        current_ids = [class_id for class_id in ordered_ids if class_id in synced_ids]
        if (expected_ids := [self.class_ids[i] for i in menu.class_ids]) == current_ids:
            return
        removed_ids = set(current_ids).difference(expected_ids)
        added_ids = [class_id for class_id in expected_ids if class_id not in positions]
        for class_id in sorted(removed_ids):
            transaction.set_menu_position(key, class_id, None)
            label = transaction.get_label(class_id)
            self.differences.append(Difference("withdraw", label, menu.name))
        self.differences += (
            Difference("add", transaction.get_label(i), menu.name) for i in added_ids
        )
        if not (removed_ids or added_ids):
            self.differences.append(Difference("change", "", menu.name, "order"))
        site_ids = [class_id for class_id in ordered_ids if class_id not in synced_ids]
        for position, class_id in enumerate([*expected_ids, *site_ids]):
            transaction.set_menu_position(key, class_id, position)
