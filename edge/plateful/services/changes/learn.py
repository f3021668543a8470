"""Changes that add samples: a Learn call, a pack's import and a correction."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from plateful.domain import names
from plateful.domain.attributes import Attributes, format_value
from plateful.domain.catalog import BACKGROUND_LABEL, TrayBox
from plateful.domain.changes import ChangeKind
from plateful.errors import BadRequest, LabelTaken
from plateful.services.changes.base import ChangeRequest, revert_field
from plateful.services.learn_report import Difference, LearnReport
from plateful.storage import boxes, catalog, samples
from plateful.storage.samples import NewSample
from plateful.storage.transaction import LIVE_STATES, Transaction, read_edits

_PACK_ORIGIN = "pack"


@dataclass
class LearnResult:
    """What `LearnSamples.apply` did."""

    changed_labels: dict[int, str] = field(default_factory=dict)
    added_count: int = 0
    repaired_count: int = 0
    deleted_count: int = 0
    """Samples that were skipped because they were deleted on this device."""
    differences: list[Difference] = field(default_factory=list)


@dataclass(frozen=True)
class LearnSamples(ChangeRequest[LearnResult]):
    """Adds samples, fills in attributes that are unset, and repairs corrupt stored images."""

    kind: ClassVar[ChangeKind] = "lesson"
    new_samples: Iterable[NewSample]
    """Iterated twice."""
    only_new: bool = False
    """Skip each image that is in its class already, or was deleted from it or moved out of it."""
    restore_deleted: bool = False
    """With `only_new`, add deleted and moved images again."""

    def apply(self, transaction: Transaction) -> LearnResult:
        result, class_ids = LearnResult(), dict[str, int | None]()
        boxes_by_tray: dict[int, tuple[TrayBox, ...]] = {}
        pending_attributes: dict[int, Attributes] = {}
        for sample in self.new_samples:
            if (reference := sample.class_uuid or sample.label) not in class_ids:
                class_ids[reference] = self._resolve_class(transaction, sample, result)
            if (class_id := class_ids[reference]) is None:
                result.deleted_count += bool(sample.jpeg)
                continue
            if not sample.jpeg and not transaction.is_listed(class_id):
                transaction.set_value("class", class_id, "state", "declared")
                result.changed_labels[class_id] = transaction.get_label(class_id)
            if sample.jpeg and (
                sample_id := self._add_sample(transaction, class_id, sample, result)
            ):
                boxes_by_tray[sample_id] = sample.boxes
            if sample.attributes:
                pending_attributes[class_id] = sample.attributes
            # Attributes alone must not bring back a class whose samples are all skipped.
            if class_id in pending_attributes and transaction.is_listed(class_id):
                _fill_attributes(transaction, class_id, pending_attributes.pop(class_id), result)
        _check_distinct_classes(transaction, class_ids)
        for tray_id, tray_boxes in boxes_by_tray.items():  # A crop can come after its tray.
            boxes.insert_boxes(transaction.db, tray_id, tray_boxes, class_ids)
        return result

    @property
    def _skips_deleted(self) -> bool:
        return self.only_new and not self.restore_deleted

    def _add_sample(
        self, transaction: Transaction, class_id: int, sample: NewSample, result: LearnResult
    ) -> int | None:
        """Store `sample` and return its id, or None if it is skipped."""
        result.repaired_count += samples.repair_image(transaction, sample)
        if self.only_new and samples.is_in_class(transaction.db, class_id, sample):
            return None
        if self._skips_deleted and samples.was_removed_from_class(transaction.db, class_id, sample):
            result.deleted_count += 1
            return None
        result.changed_labels[class_id] = transaction.get_label(class_id)
        result.added_count += 1
        return samples.insert_sample(transaction, class_id, sample, self.kind == "correction")

    def _resolve_class(
        self, transaction: Transaction, sample: NewSample, result: LearnResult
    ) -> int | None:
        """Return the class of `sample`, or None if an import skips it as it was removed here."""
        if not sample.class_uuid:
            return catalog.ensure_class(transaction, sample.label)
        if not catalog.is_uuid(sample.class_uuid):
            raise BadRequest(f"class_id={sample.class_uuid[:50]!r} is not a lower-case UUID")
        class_id = catalog.find_by_uuid(transaction.db, sample.class_uuid)
        if class_id and not transaction.is_live(class_id) and self._skips_deleted:
            return None
        if not (class_id and transaction.is_listed(class_id)):
            owner_id = catalog.find_by_label(transaction, sample.label)
            if owner_id and transaction.is_listed(owner_id):
                return owner_id
        if class_id:
            if not transaction.is_live(class_id):
                transaction.set_value("class", class_id, "state", "implicit")
            label = transaction.get_label(class_id)
            if names.compute_name_key(label) != names.compute_name_key(sample.label):
                difference = Difference(sample.class_uuid, label, "label", label, sample.label)
                result.differences.append(difference)
            return class_id
        return catalog.create_class(transaction, sample.label, sample.class_uuid, _PACK_ORIGIN)

    def describe(self, result: LearnResult) -> str:
        clauses = []
        if result.changed_labels:
            labels = names.format_labels(list(result.changed_labels.values()))
            clauses.append(f"taught {names.format_count(result.added_count, 'photo')} of {labels}")
        if result.repaired_count:
            clauses.append(f"repaired {names.format_count(result.repaired_count, 'corrupt image')}")
        return "; ".join(clauses)

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        """Restore the fields that no later change has set. This never conflicts."""
        for field_key, old, new in read_edits(transaction.db, change_id):
            if field_key.field != "state" or old in LIVE_STATES:  # `undo` removes classes again.
                revert_field(transaction, field_key, old, new)

    def get_outcome(self, result: LearnResult) -> LearnReport:
        return LearnReport(differences=result.differences, deleted_count=result.deleted_count)

    def is_empty(self, result: LearnResult) -> bool:
        return not (result.changed_labels or result.repaired_count)

    def get_fingerprint_fields(self) -> Iterable[object]:
        for sample in self.new_samples:
            yield (
                sample.label,
                sample.jpeg,
                sample.attributes and sample.attributes.to_fingerprint(),
            )
            if sample.boxes:
                yield sample.tray_digest
            if any(provenance := (sample.class_uuid, sample.time, sample.source)):
                yield provenance


@dataclass(frozen=True)
class CorrectSamples(LearnSamples):
    """Adds the samples of a correction, whose classes must exist unless `creates_classes`."""

    kind = "correction"
    creates_classes: bool = False

    def _resolve_class(
        self, transaction: Transaction, sample: NewSample, result: LearnResult
    ) -> int | None:
        return resolve_corrected_class(transaction, sample.label, self.creates_classes)


def resolve_corrected_class(transaction: Transaction, reference: str, may_create: bool) -> int:
    """Return the class that a correction names. The background class need never exist."""
    if may_create or names.compute_name_key(reference) == BACKGROUND_LABEL:
        return catalog.ensure_class(transaction, reference)
    return catalog.require_class(transaction, reference)


def _check_distinct_classes(transaction: Transaction, class_ids: dict[str, int | None]) -> None:
    """Raise `LabelTaken` if one imported class matched by id what another matched by label."""
    matches: dict[bool, set[int]] = {True: set(), False: set()}
    for reference, class_id in class_ids.items():
        if class_id and catalog.is_uuid(reference):
            matches[catalog.find_by_uuid(transaction.db, reference) == class_id].add(class_id)
    if conflicting_ids := matches[True] & matches[False]:
        label = transaction.get_label(min(conflicting_ids))
        raise LabelTaken(
            f"the imported class {label!r} is not this device's {label!r}, which is imported under "
            "another label; rename this device's class first"
        )


def _check_currency(transaction: Transaction, label: str, currency: str) -> None:
    """Raise `BadRequest` if the device has another currency, even if no price would be stored."""
    query = (
        "SELECT value FROM attributes JOIN classes ON class = classes.id "
        "WHERE field = 'currency' AND state IN ('implicit', 'declared') LIMIT 1"
    )
    for (value,) in transaction.db.execute(query).fetchall():
        if currency != (device_currency := json.loads(value)):
            raise BadRequest(
                f"a device has one currency: {label!r} is priced in {currency}, but this device's "
                f"prices are in {device_currency}"
            )


def _fill_attributes(
    transaction: Transaction, class_id: int, attributes: Attributes, result: LearnResult
) -> None:
    """Set the class's unset attributes, and report those that differ."""
    current, label = transaction.get_attributes(class_id), transaction.get_label(class_id)
    if attributes.currency:
        _check_currency(transaction, label, attributes.currency)
    for name, pair in current.find_differences(attributes).items():
        class_uuid = catalog.get_uuid(transaction.db, class_id)
        difference = Difference(class_uuid, label, name, *map(format_value, pair))
        if difference not in result.differences[-len(current.to_values()) :]:
            result.differences.append(difference)
    values = attributes.to_values()
    if current.price and current.price != attributes.price:
        values.pop("currency", None)  # It describes the price that is not taken.
    if (filled := Attributes.from_values(values | current.to_values())) != current:
        transaction.set_attributes(class_id, filled)
        result.changed_labels[class_id] = label
