"""The change that makes a device's catalog match a manifest."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from plateful.domain import names
from plateful.domain.catalog import BACKGROUND_LABEL, TrayBox
from plateful.domain.catalog_manifest import Manifest, ManifestDelta
from plateful.errors import MassWithdrawal
from plateful.imaging.tray_annotations import validate_boxes
from plateful.services.changes.base import ChangeRequest
from plateful.services.sync.planner import Difference, SyncPlanner
from plateful.storage import boxes, manifests, samples
from plateful.storage.manifests import CatalogReader, CatalogVersion
from plateful.storage.samples import NewSample
from plateful.storage.transaction import CATALOG_CHANGE, CATALOG_DIGEST, Transaction

_SUMMARY_DIGEST_LENGTH = 12


class MissingImages(Exception):
    """A sync was rolled back, and can be repeated with the images that have these `digests`."""

    def __init__(self, digests: list[str]) -> None:
        super().__init__(f"{len(digests)} images are missing")
        self.digests = digests


@dataclass(frozen=True)
class SyncChange(ChangeRequest[bool]):
    """Applies `delta` to the synced part of the catalog. The result is whether that changed it."""

    kind = "sync"
    delta: ManifestDelta
    images: Iterable[NewSample] | None
    """The prepared images, with no class. None in a dry run, which inserts no sample."""
    force: bool = False
    version: int = 0
    """That of the catalog file, or 0 if the source has none."""
    differences: list[Difference] = field(default_factory=list)
    """An output of `apply`. It is not stored with the change, so a purge need not redact it."""

    def apply(self, transaction: Transaction) -> bool:
        db, version = transaction.db, CatalogVersion(self.version, self.delta.digest)
        if self.version:
            manifests.check_catalog_version(db, version)
            manifests.raise_catalog_version(db, version)
        reader = CatalogReader(db)
        manifest = self.delta.apply_to(base := reader.build_synced_manifest())
        manifest.validate()
        planner = SyncPlanner(transaction, reader, base, manifest)
        planner.plan_edits()
        if not self.force:
            _check_withdrawals(reader, manifest, planner.lost_labels)
        self.differences[:] = planner.differences
        transaction.set_value(*CATALOG_DIGEST, self.delta.digest)
        if not (transaction.edits or planner.new_samples):
            return False
        transaction.set_value(*CATALOG_CHANGE, transaction.change_id)
        if self.images is not None and planner.new_samples:
            _insert_samples(transaction, planner, self.images)
        return True

    def describe(self, result: bool) -> str:
        labels = {d.label for d in self.differences if not d.menu} - {""}
        counts: Counter[str] = Counter()
        for difference in self.differences:
            if difference.field == "samples":
                counts[difference.action] += int(difference.new_value or difference.old_value)
        menu_count = len({difference.menu for difference in self.differences} - {""})
        clauses = [
            labels and names.format_labels(sorted(labels)),
            counts["add"] and f"{names.format_count(counts['add'], 'sample')} added",
            counts["withdraw"] and f"{names.format_count(counts['withdraw'], 'sample')} withdrawn",
            menu_count and names.format_count(menu_count, "menu"),
        ]
        version = f" (version {self.version})" if self.version else ""
        title = f"synced to catalog {self.delta.digest[:_SUMMARY_DIGEST_LENGTH]}{version}"
        return ": ".join(filter(None, [title, "; ".join(str(c) for c in clauses if c)]))

    def is_empty(self, result: bool) -> bool:
        return not result

    def get_fingerprint_fields(self) -> Iterable[object]:
        return [self.delta.digest]


def _check_withdrawals(reader: CatalogReader, manifest: Manifest, lost_labels: list[str]) -> None:
    """Raise `MassWithdrawal` if the source is empty, or takes most of the device's classes."""
    remedy = "Check the source, or use --force"
    class_count = sum(record.key != BACKGROUND_LABEL for record in reader.records.values())
    lost_count = sum(names.compute_name_key(label) != BACKGROUND_LABEL for label in lost_labels)
    if 2 * lost_count > class_count:
        raise MassWithdrawal(
            f"the catalog would withdraw {lost_count} of the device's {class_count} classes, or "
            f"all their samples. {remedy}"
        )
    if class_count and not manifest.classes:
        raise MassWithdrawal(f"the catalog has no classes. {remedy}")


def _insert_samples(
    transaction: Transaction, planner: SyncPlanner, images: Iterable[NewSample]
) -> None:
    """Insert the planned samples, or raise `MissingImages`."""
    pending, boxes_by_tray = dict(planner.new_samples), {}
    for image in images:
        for class_id, entry in pending.pop(hashlib.sha256(image.jpeg).hexdigest(), ()):
            tray_boxes = tuple(TrayBox(box, bytes.fromhex(crop)) for box, crop in entry.boxes)
            validate_boxes(tray_boxes)
            sample = replace(
                image, name=entry.name, time=entry.time, source=entry.source, boxes=tray_boxes
            )
            samples.repair_image(transaction, sample)
            sample_id = samples.insert_sample(transaction, class_id, sample, is_correction=False)
            boxes_by_tray[sample_id] = tray_boxes
    if pending:
        raise MissingImages(list(pending))
    for tray_id, tray_boxes in boxes_by_tray.items():  # A crop can come after its tray.
        boxes.insert_boxes(transaction.db, tray_id, tray_boxes)
