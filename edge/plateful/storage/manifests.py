"""Reads a device's catalog as a `Manifest`, and stores the version of its newest catalog file.

A sync links each class, menu and sample that it manages to the source. Everything else belongs to
the site. A sample that a sync inserted needs no link, as its change's kind identifies it.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from sqlite3 import Connection
from typing import Any

import msgspec

from plateful.domain.attributes import Attributes
from plateful.domain.catalog import ClassRecord
from plateful.domain.catalog_manifest import (
    Manifest,
    ManifestClass,
    ManifestMenu,
    ManifestSample,
    remove_site_attributes,
)
from plateful.errors import NotNewer
from plateful.storage import catalog, name_embeddings, state
from plateful.storage.transaction import (
    CATALOG_DEFAULT_MENU,
    CLASS_LINK,
    MENU_LINK,
    NAME_LINK,
    SAMPLE_LINK,
    Transaction,
)

_VERSION_KEY = "catalog version"


@dataclass(frozen=True)
class SampleRow:
    """A stored sample that is not a customer's unreviewed correction."""

    class_id: int
    sample: ManifestSample
    is_in_use: bool
    is_synced: bool


@dataclass(frozen=True, order=True)
class CatalogVersion:
    """The version and the digest of a catalog file. The fields are stored JSON keys."""

    number: int = 0
    digest: str = ""


class CatalogReader:
    """The stored classes, samples and links, as of the constructor's call."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self.records = {record.id: record for record in catalog.list_classes(db)}
        self.source_ids: dict[int, str] = _read_links(db, CLASS_LINK)
        """By class, its id on the source. A withdrawn class keeps it, as it may return."""
        self._name_links: dict[int, list[str]] = _read_links(db, NAME_LINK)
        self.synced_menu_keys = set(_read_links(db, MENU_LINK))
        self.sample_rows = _read_sample_rows(db)

    def build_full_manifest(self) -> Manifest:
        """Return what the device offers as a source: all classes and menus."""
        class_ids = {record.id: record.uuid for record in self.records.values()}
        manifest = self._build_manifest(class_ids, is_synced_only=False)
        embeddings = (
            name_embeddings.get_class_embedding(self._db, record) or b""
            for record in self.records.values()
        )
        classes = zip(manifest.classes, embeddings, strict=True)
        return replace(
            manifest,
            classes=tuple(replace(entry, name_embedding=e) if e else entry for entry, e in classes),
            default_menu=catalog.get_default_menu(self._db),
            removed_classes=catalog.list_removed_classes(self._db, class_ids),
        )

    def build_synced_manifest(self) -> Manifest:
        """Return the current state of what syncs manage. It equals the source's after a sync."""
        class_ids = {i: source_id for i, source_id in self.source_ids.items() if i in self.records}
        default_menu = Transaction(self._db).get_value(*CATALOG_DEFAULT_MENU) or ""
        manifest = self._build_manifest(class_ids, is_synced_only=True)
        return replace(manifest, default_menu=default_menu)

    def list_site_classes(self) -> list[ClassRecord]:
        """Return the listed classes that no sync manages."""
        return [record for i, record in self.records.items() if i not in self.source_ids]

    def get_site_name(self, class_id: int) -> Attributes | None:
        """Return the `by_name` and `description` that the site has taught a class, if it has."""
        record, synced_fields = self.records.get(class_id), self._name_links.get(class_id, [])
        if not (record and record.attributes.by_name) or "by_name" in synced_fields:
            return None
        description = "" if "description" in synced_fields else record.attributes.description
        return Attributes(by_name=True, description=description)

    def _get_attributes(self, class_id: int, is_synced_only: bool) -> Attributes:
        attributes = remove_site_attributes(self.records[class_id].attributes)
        if is_synced_only and (site_name := self.get_site_name(class_id)):
            return attributes.update_fields(Attributes(), list(site_name.to_values()))
        return attributes

    def _build_manifest(self, class_ids: dict[int, str], is_synced_only: bool) -> Manifest:
        samples = defaultdict(list)
        for row in self.sample_rows.values():
            if row.is_in_use and (row.is_synced or not is_synced_only):
                samples[row.class_id].append(row.sample)
        classes = (
            ManifestClass(
                manifest_id,
                self.records[i].label,
                self._get_attributes(i, is_synced_only),
                tuple(samples[i]),
            )
            for i, manifest_id in class_ids.items()
        )
        menus = (
            ManifestMenu(menu.name, tuple(class_ids[i] for i in menu.class_ids if i in class_ids))
            for menu in catalog.list_menus(self._db)
            if menu.key in self.synced_menu_keys or not is_synced_only
        )
        return Manifest(tuple(classes), tuple(menus))


def _read_links(db: Connection, field: str) -> dict[Any, Any]:
    rows = db.execute(
        "SELECT key, value FROM properties WHERE entity = 'link' AND field = ?", (field,)
    )
    return {key: msgspec.json.decode(value) for key, value in rows}


def _read_sample_rows(db: Connection) -> dict[int, SampleRow]:
    boxes, linked_ids = defaultdict(list), _read_links(db, SAMPLE_LINK)
    for tray_id, *box, crop_digest in db.execute(
        "SELECT tray, x0, y0, x1, y1, crop_sha256 FROM boxes ORDER BY tray, position"
    ):
        boxes[tray_id].append((tuple(box), crop_digest.hex()))
    rows = db.execute(
        "SELECT samples.id, class, removed_by IS NULL, kind = 'sync', sha256, "
        "  name, samples.time, source "
        "FROM samples JOIN photos ON photo = photos.id JOIN changes ON lesson = changes.id "
        "WHERE NOT is_unreviewed ORDER BY samples.id"
    )
    return {
        i: SampleRow(
            class_id,
            ManifestSample(digest.hex(), tuple(boxes.get(i, ())), *provenance),
            bool(is_in_use),
            bool(is_inserted) or i in linked_ids,
        )
        for i, class_id, is_in_use, is_inserted, digest, *provenance in rows
    }


def get_catalog_version(db: Connection) -> CatalogVersion:
    """Return the newest catalog file that the device has accepted. An undo does not lower it."""
    return msgspec.json.decode(state.get_value(db, _VERSION_KEY) or b"{}", type=CatalogVersion)


def check_catalog_version(db: Connection, version: CatalogVersion) -> None:
    """Raise `NotNewer` unless `version` is the newest accepted file, or has a higher number."""
    if (newest := get_catalog_version(db)) != version and version.number <= newest.number:
        raise NotNewer(
            f"the catalog file has version {version.number}, but the device has accepted another "
            f"with version {newest.number}; sign it with a higher --version"
        )


def raise_catalog_version(db: Connection, version: CatalogVersion) -> None:
    """Store `version` if it is above the stored one."""
    if version.number > get_catalog_version(db).number:
        state.put_value(db, _VERSION_KEY, msgspec.json.encode(version))
