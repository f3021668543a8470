"""Decides which class of a device each class of a source's catalog is."""

from collections import Counter
from collections.abc import Callable, Mapping

from plateful.domain import names
from plateful.domain.catalog_manifest import Manifest, ManifestClass
from plateful.storage.manifests import CatalogReader
from plateful.storage.transaction import Transaction


def match_classes(
    transaction: Transaction, reader: CatalogReader, manifest: Manifest
) -> dict[str, int]:
    """Return the device's class by source id. A class that is new to the device is absent.

    In order of precedence: the class that an earlier sync linked; a listed class with the same id,
    label or SKU; a removed class that was linked, or has the same id. A SKU counts only if it is
    unique on both sides.
    """
    matches: dict[str, int] = {}
    matched_ids: set[int] = set()

    def match_by(class_ids: Mapping[str, int], get_key: Callable[[ManifestClass], str]) -> None:
        for entry in manifest.classes:
            if entry.id not in matches:
                class_id = class_ids.get(get_key(entry))
                if class_id and class_id not in matched_ids:
                    matches[entry.id] = class_id
                    matched_ids.add(class_id)

    linked_ids = {source_id: class_id for class_id, source_id in reader.source_ids.items()}
    match_by({key: i for key, i in linked_ids.items() if i in reader.records}, _get_id)
    # A class that the source has removed is not a new one that reuses its label or SKU.
    candidates = [
        record
        for record in reader.records.values()
        if reader.source_ids.get(record.id, record.uuid) not in manifest.removed_classes
    ]
    match_by({record.uuid: record.id for record in candidates}, _get_id)
    match_by({r.key: r.id for r in candidates}, lambda entry: names.compute_name_key(entry.label))
    device_counts = Counter(record.attributes.sku for record in candidates)
    source_counts = Counter(entry.attributes.sku for entry in manifest.classes)
    ids_by_sku = {
        sku: record.id
        for record in candidates
        if (sku := record.attributes.sku) and device_counts[sku] == source_counts[sku] == 1
    }
    match_by(ids_by_sku, lambda entry: entry.attributes.sku)
    match_by(linked_ids, _get_id)
    match_by(dict(transaction.db.execute("SELECT uuid, id FROM classes")), _get_id)
    return matches


def _get_id(entry: ManifestClass) -> str:
    return entry.id
