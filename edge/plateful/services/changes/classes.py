"""Changes to classes: create, rename, merge, forget and set attributes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from plateful.domain import names
from plateful.domain.attributes import Attributes, format_value
from plateful.domain.catalog import BACKGROUND_LABEL, AttributesUpdate
from plateful.errors import AttributeConflict, BadName, BadRequest, LabelTaken
from plateful.services.changes.base import ChangeRequest
from plateful.storage import catalog
from plateful.storage.transaction import Transaction


@dataclass(frozen=True)
class CreateClass(ChangeRequest[str]):
    """Declares a class with no samples."""

    kind = "create"
    label: str
    attributes: Attributes = field(default_factory=Attributes)

    def apply(self, transaction: Transaction) -> str:
        _check_not_background(self.label)
        _check_label_is_free(transaction, self.label)
        class_id = catalog.create_class(transaction, self.label)
        transaction.set_value("class", class_id, "state", "declared")
        transaction.set_attributes(class_id, self.attributes)
        return transaction.get_label(class_id)

    def describe(self, result: str) -> str:
        return f"created {result!r}"


@dataclass(frozen=True)
class RenameClass(ChangeRequest[tuple[str, str]]):
    """Changes a class's label. A class with that label that was never taught is merged in."""

    kind = "rename"
    reference: str
    new_label: str

    def apply(self, transaction: Transaction) -> tuple[str, str]:
        class_id = catalog.require_class(transaction, self.reference)
        label, new_label = transaction.get_label(class_id), names.normalize_name(self.new_label)
        if names.compute_name_key(label) != names.compute_name_key(new_label):
            _check_not_background(label)
            _check_not_background(new_label)
            other_id = catalog.find_by_label(transaction, new_label)
            if not (other_id and transaction.is_listed(other_id)):
                _check_label_is_free(transaction, new_label, class_id)
            elif not (
                transaction.list_samples(other_id) or transaction.get_attributes(other_id).by_name
            ):
                merge_classes(transaction, other_id, class_id, "Make them equal first")
        transaction.set_value("class", class_id, "label", new_label)
        return label, new_label

    def describe(self, result: tuple[str, str]) -> str:
        return "renamed {!r} to {!r}".format(*result)


@dataclass(frozen=True)
class MergeClass(ChangeRequest[tuple[str, str]]):
    """Gives a class's samples, menu entries, allergens and barcodes to another, and removes it."""

    kind = "merge"
    reference: str
    target_reference: str
    force: bool = False
    """Keep the target's value where an attribute differs, instead of failing."""

    def apply(self, transaction: Transaction) -> tuple[str, str]:
        source_id = catalog.require_class(transaction, self.reference)
        target_id = catalog.require_class(transaction, self.target_reference)
        label, target_label = map(transaction.get_label, (source_id, target_id))
        if source_id == target_id:
            raise BadRequest(f"{label!r} cannot be merged with itself")
        _check_not_background(label)
        remedy = f"Make them equal, or force the merge to keep those of {target_label!r}"
        allergens = [transaction.get_value("class", i, "allergens") for i in (source_id, target_id)]
        merge_classes(transaction, source_id, target_id, "" if self.force else remedy)
        if None in allergens and [] in allergens:  # "None" was stated for only some of the samples.
            transaction.set_value("class", target_id, "allergens", None)
        return label, target_label

    def describe(self, result: tuple[str, str]) -> str:
        return "merged {!r} into {!r}".format(*result)


@dataclass(frozen=True)
class ForgetClass(ChangeRequest[str]):
    """Removes a class with its samples. Its label is then free for another class."""

    kind = "forget"
    reference: str

    def apply(self, transaction: Transaction) -> str:
        class_id = catalog.require_class(transaction, self.reference)
        forget_class(transaction, class_id)
        return transaction.get_label(class_id)

    def describe(self, result: str) -> str:
        return f"forgot {result!r}"


@dataclass(frozen=True)
class UpdateAttributes(ChangeRequest[dict[str, bool]]):
    """Sets attributes. An unknown label becomes a class with no samples, unless it was renamed."""

    kind = "attributes"
    updates: Sequence[AttributesUpdate]

    def apply(self, transaction: Transaction) -> dict[str, bool]:
        """Return, by label, whether the class is taught, with samples or by name."""
        if not self.updates:
            raise BadRequest("expected at least one attribute update, got 0")
        is_taught = {}
        for update in self.updates:
            if not (class_id := catalog.find_class(transaction, update.label)):
                catalog.check_former_label(transaction, update.label)
                class_id = catalog.create_class(transaction, update.label)
            attributes = transaction.get_attributes(class_id)
            attributes = attributes.update_fields(update.attributes, update.fields)
            transaction.set_attributes(class_id, attributes)
            is_taught[transaction.get_label(class_id)] = (
                attributes.by_name or transaction.has_samples(class_id)
            )
        return is_taught

    def describe(self, result: dict[str, bool]) -> str:
        return f"set the attributes of {names.format_labels(list(result))}"

    def get_outcome(self, result: dict[str, bool]) -> list[str]:
        """Return the labels of the classes that are not taught."""
        return [label for label, is_taught in result.items() if not is_taught]

    def get_fingerprint_fields(self) -> Iterable[object]:
        yield [
            _UpdateFingerprint(update.label, update.attributes.to_fingerprint(), update.fields)
            for update in self.updates
        ]


@dataclass(frozen=True)
class _UpdateFingerprint:
    """An `AttributesUpdate` as stored fingerprints hash it. The field names must not change."""

    label: str
    attributes: object
    fields: Sequence[str]


def _check_not_background(label: str) -> None:
    if names.compute_name_key(label) == BACKGROUND_LABEL:
        raise BadName(
            f"the label {BACKGROUND_LABEL!r} is reserved for images of what is never an item; "
            "teach or move samples to it instead"
        )


def _check_label_is_free(transaction: Transaction, label: str, class_id: int = 0) -> None:
    """Raise `LabelTaken` if `label` would hide the label, id, SKU or barcode of another class."""
    owner_id = catalog.find_class(transaction, label)
    if owner_id and owner_id != class_id:
        raise LabelTaken(f"{label!r} already identifies {transaction.get_label(owner_id)!r}")


def forget_class(transaction: Transaction, class_id: int) -> None:
    """Remove a class, and delete its samples."""
    transaction.set_value("class", class_id, "state", "forgotten")
    for sample_id in list(transaction.find_samples_in_use(class_id)):
        transaction.set_value("sample", sample_id, "is_deleted", True)


def merge_classes(transaction: Transaction, source_id: int, target_id: int, remedy: str) -> None:
    """Merge two classes. With a `remedy`, raise `AttributeConflict` if a value would be lost."""
    source, target = map(transaction.get_attributes, (source_id, target_id))
    conflicts = [
        f"{name} ({format_value(values[0])!r} and {format_value(values[1])!r})"
        for name, values in source.find_differences(target).items()
        if name not in ("allergens", "barcodes")
    ]
    if conflicts and remedy:
        raise AttributeConflict(
            f"{transaction.get_label(source_id)!r} and {transaction.get_label(target_id)!r} "
            f"differ in {', '.join(conflicts)}. {remedy}"
        )
    transaction.set_attributes(target_id, target.combine(source))
    transaction.set_attributes(source_id, Attributes())
    transaction.set_value("class", source_id, "state", "merged")
    transaction.set_value("class", source_id, "merged_into", target_id)
    for key in transaction.find_menu_keys(source_id):
        positions = transaction.get_menu_positions(key)
        transaction.set_menu_position(
            key, target_id, positions.get(target_id, positions[source_id])
        )
        transaction.set_menu_position(key, source_id, None)
    # Removed samples move too, so that restoring one later puts it in the merged class.
    for sample_id in transaction.list_samples(source_id):
        transaction.set_value("sample", sample_id, "class", target_id)
