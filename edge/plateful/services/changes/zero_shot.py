"""The change that teaches classes by name, and the embeddings that any change's names need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from plateful import limits
from plateful.domain import names
from plateful.domain.catalog import BACKGROUND_LABEL, AttributesUpdate
from plateful.domain.changes import ChangeKind
from plateful.domain.zero_shot import build_name_text
from plateful.errors import BadName, BadRequest, WrongModel
from plateful.learning import vocabulary
from plateful.learning.settings import LearnerSettings
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.classes import UpdateAttributes
from plateful.services.changes.menus import SetMenu
from plateful.storage import catalog, name_embeddings
from plateful.storage.transaction import Transaction


class MissingNameEmbeddings(Exception):
    """A change was rolled back, and can be repeated with the embeddings of `texts`."""

    def __init__(self, texts: list[str]) -> None:
        super().__init__(f"{len(texts)} names need the text encoder")
        self.texts = texts


@dataclass(frozen=True)
class TeachNames(ChangeRequest[dict[int, str]]):
    """Applies `updates` and sets `by_name`. With a `menu`, it sets that menu to these classes."""

    kind = "names"
    updates: Sequence[AttributesUpdate]
    menu: str = ""

    def apply(self, transaction: Transaction) -> dict[int, str]:
        """Return the labels by class id."""
        if not self.updates:
            raise BadRequest("expected at least one name, got 0")
        labels = list(UpdateAttributes(list(map(_set_by_name, self.updates))).apply(transaction))
        for label in labels:
            # With `by_name` false and no other attribute, a new class would not be listed.
            if not transaction.is_listed(class_id := catalog.ensure_class(transaction, label)):
                transaction.set_value("class", class_id, "state", "declared")
        if self.menu:
            SetMenu(self.menu, labels).apply(transaction)
        return {catalog.require_class(transaction, label): label for label in labels}

    def describe(self, result: dict[int, str]) -> str:
        labels = names.format_labels(list(result.values()))
        named_count = sum(_set_by_name(update).attributes.by_name for update in self.updates)
        if not self.menu:
            return f"taught {labels} by name"
        menu = f"the menu {names.normalize_name(self.menu)!r}"
        if named_count == len(self.updates):
            return f"taught {labels} by name, as {menu}"
        return f"set {menu} to {labels}" + (f", {named_count} by name" if named_count else "")

    def get_fingerprint_fields(self) -> Iterable[object]:
        return [self.menu, *UpdateAttributes(self.updates).get_fingerprint_fields()]


def _set_by_name(update: AttributesUpdate) -> AttributesUpdate:
    if "by_name" in update.fields:
        return update
    fields = update.fields and (*update.fields, "by_name")
    return AttributesUpdate(update.label, replace(update.attributes, by_name=True), fields)


def _check_model_supports_names(settings: LearnerSettings) -> None:
    """Raise `WrongModel` if the bundle has no image encoder that matches the text encoder."""
    if not settings.text_aligned_columns:
        raise WrongModel(
            "this device's model cannot recognise a class by name. Teach photos instead, or move "
            "it to the accurate model: `plateful bundle FILE`, and then "
            "`plateful serve --bundle FILE`; its samples are kept"
        )


def store_name_embeddings(
    transaction: Transaction,
    kind: ChangeKind,
    taught_ids: Sequence[int],
    settings: LearnerSettings,
    embeddings: Mapping[str, bytes],
) -> None:
    """Store the missing embeddings of the names that a change edited, and of `taught_ids`.

    They come from `embeddings`, by text, or from the vocabulary. Raise `MissingNameEmbeddings` for
    the others. The transaction's values must be written.
    """
    db, texts = transaction.db, []
    edited_ids = transaction.list_edited_keys("class", "label", "description", "by_name", "state")
    # An import, a merge or an undo keeps names on any model, for when the device supports them.
    checked_ids = list(taught_ids)
    if kind in ("create", "attributes"):
        checked_ids += transaction.list_edited_keys("class", "by_name")
    if any(transaction.get_value("class", i, "by_name") for i in checked_ids):
        _check_model_supports_names(settings)
    for class_id in [*taught_ids, *edited_ids]:
        if transaction.is_live(class_id) and transaction.get_value("class", class_id, "by_name"):
            if names.compute_name_key(label := transaction.get_label(class_id)) == BACKGROUND_LABEL:
                raise BadName(f"the class {label!r} cannot be recognised by name; teach it photos")
            texts.append(build_name_text(label, transaction.get_attributes(class_id).description))
    if not texts:
        return
    if (count := name_embeddings.count_named_classes(db)) > limits.MAX_NAMED_CLASSES:
        raise BadRequest(
            f"at most {limits.MAX_NAMED_CLASSES} classes can be recognised by name, got {count}; "
            "forget some, or set by_name=no for those that have photos"
        )
    missing_texts = []
    for text in dict.fromkeys(filter(None, texts)):
        if name_embeddings.get_embedding(db, text):
            continue
        if (embedding := vocabulary.find_embedding(text)) is not None:
            name_embeddings.put_embedding(db, text, name_embeddings.encode_embedding(embedding))
        elif text in embeddings:
            name_embeddings.put_embedding(db, text, embeddings[text])
        else:
            missing_texts.append(text)
    if missing_texts:
        raise MissingNameEmbeddings(missing_texts)
