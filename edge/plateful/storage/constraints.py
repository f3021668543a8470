"""The catalog's invariants, which every change and every undo must leave intact.

1. No two listed classes have the same label.
2. A sample in use belongs to a live class.
3. A menu entry belongs to a menu, and a default menu exists.
4. No two live classes have the same barcode.
5. The live classes' prices are in at most one currency.
6. A merge leaves no attribute or menu entry behind, and gives its allergens to a live class.

Only what the pending edits affect is checked.
"""

from collections import defaultdict

import msgspec

from plateful.domain import names
from plateful.domain.attributes import normalize_gtin
from plateful.errors import AttributeConflict, BadRequest, ClassNotFound, LabelTaken, MenuNotFound
from plateful.storage.transaction import (
    CATALOG_DEFAULT_MENU,
    IS_LIVE_SQL,
    SITE_DEFAULT_MENU,
    FieldKey,
    Transaction,
)


def enforce_constraints(transaction: Transaction) -> None:
    """Raise a `PlatefulError` if the pending edits break an invariant."""
    class_ids = sorted(transaction.list_affected_classes())
    _check_unique_labels(transaction, class_ids)
    for class_id in class_ids:
        if not transaction.is_live(class_id):
            _check_removed_class(transaction, class_id)
    for key in transaction.list_edited_keys("menu"):
        if transaction.get_menu_positions(key) and not transaction.get_value("menu", key, "name"):
            raise MenuNotFound(f"the menu {key!r} would have classes, but would not exist")
    for field_key in (SITE_DEFAULT_MENU, CATALOG_DEFAULT_MENU):
        name = transaction.get_value(*field_key)
        if name and not transaction.get_value("menu", names.compute_name_key(name), "name"):
            raise MenuNotFound(f"the menu {name!r} would be the default, but would not exist")
    _check_unique_barcodes(transaction)
    _check_single_currency(transaction)
    for class_id in transaction.list_edited_keys("class", "merged_into"):
        if target_id := transaction.get_value("class", class_id, "merged_into"):
            _check_merge_target(transaction, class_id, target_id)


def _check_unique_labels(transaction: Transaction, class_ids: list[int]) -> None:
    def get_key(class_id: int) -> str:
        return names.compute_name_key(transaction.get_label(class_id))

    ids_by_key = defaultdict(list)
    for class_id in filter(transaction.is_live, class_ids):
        ids_by_key[get_key(class_id)].append(class_id)
    for key, affected_ids in ids_by_key.items():
        rows = transaction.db.execute("SELECT id FROM classes WHERE key = ?", (key,))
        other_ids = [i for (i,) in rows if i not in affected_ids and get_key(i) == key]
        if len(candidate_ids := other_ids + affected_ids) > 1:
            owner_ids = list(filter(transaction.is_listed, candidate_ids))
            if len(owner_ids) > 1:
                raise LabelTaken(
                    f"there is already a class {transaction.get_label(owner_ids[0])!r}; rename "
                    "or forget it first"
                )


def _check_removed_class(transaction: Transaction, class_id: int) -> None:
    label, target_id = map(transaction.get_values("class", class_id).get, ("label", "merged_into"))
    if transaction.has_samples(class_id):
        raise ClassNotFound(f"the class {label!r} would have samples, but would not exist")
    if target_id and (transaction.has_attributes(class_id) or transaction.find_menu_keys(class_id)):
        raise ClassNotFound(
            f"the class {label!r} would have attributes or be on a menu, but would be merged "
            f"into {transaction.get_label(target_id)!r}"
        )


def _check_merge_target(transaction: Transaction, source_id: int, target_id: int) -> None:
    """Check a merge, which an undo can repeat after its target has changed."""
    label = transaction.get_label(target_id)
    if not transaction.is_live(target_id):
        raise ClassNotFound(f"there is no class {label!r}")
    allergens, _ = transaction.edits.get(FieldKey("class", source_id, "allergens"), ((), None))
    target_allergens = {name.casefold() for name in transaction.get_attributes(target_id).allergens}
    for name in allergens or ():
        if name.casefold() not in target_allergens:
            raise AttributeConflict(f"the class {label!r} would lack the allergen {name!r}")


def _check_unique_barcodes(transaction: Transaction) -> None:
    edited_ids = dict.fromkeys(transaction.list_edited_keys("class", "barcodes", "state"))
    owner_ids: dict[str, int] = {}
    for class_id in filter(transaction.is_live, edited_ids):
        for barcode in transaction.get_value("class", class_id, "barcodes") or ():
            owner_id = transaction.find_barcode_owner(barcode)
            if owner_id is None or owner_id in edited_ids:
                owner_id = owner_ids.setdefault(normalize_gtin(barcode), class_id)
            if owner_id != class_id:
                raise BadRequest(
                    f"the barcode {barcode} of {transaction.get_label(class_id)!r} already "
                    f"belongs to {transaction.get_label(owner_id)!r}"
                )


def _check_single_currency(transaction: Transaction) -> None:
    edited_ids = dict.fromkeys(transaction.list_edited_keys("class", "currency", "state"))
    class_ids: dict[str, int] = {}
    for class_id in filter(transaction.is_live, edited_ids):
        if currency := transaction.get_value("class", class_id, "currency"):
            class_ids.setdefault(currency, class_id)
    if not class_ids:
        return
    for class_id, value in transaction.db.execute(
        "SELECT class, value FROM attributes JOIN classes ON class = classes.id "
        f"WHERE field = 'currency' AND {IS_LIVE_SQL}"
    ):
        if class_id not in edited_ids:  # The stored currencies are all equal.
            class_ids.setdefault(msgspec.json.decode(value), class_id)
            break
    if len(class_ids) > 1:
        prices = (f"{transaction.get_label(i)!r} in {code}" for code, i in class_ids.items())
        raise BadRequest(
            f"a device has one currency, but would price {' and '.join(prices)}. To change the "
            "currency, change every price in one request"
        )
