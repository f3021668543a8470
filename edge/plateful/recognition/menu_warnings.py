"""The status's warnings about menus."""

from plateful.recognition.snapshot import Snapshot

_MAX_LISTED_NAMES = 5


def list_menu_warnings(snapshot: Snapshot) -> list[str]:
    """Return at most one warning each for empty menus, untaught menus and missing prices."""
    menus = snapshot.menus.values()
    listed_ids = {class_id for menu in menus for class_id in menu.class_ids}
    unpriced_labels = [
        record.label
        for record in snapshot.catalog
        if record.id in listed_ids
        and not (record.attributes.price or record.attributes.pinned_price)
    ]
    untaught_menus = [m.name for m in menus if m.class_ids and not snapshot.get_menu_indices(m)]
    return [
        f"{problem}: {_format_names(subjects)}"
        for problem, subjects in (
            ("a menu is empty", [menu.name for menu in menus if not menu.class_ids]),
            ("a menu has no class that can be recognised", untaught_menus),
            ("a class on a menu has no price", unpriced_labels),
        )
        if subjects
    ]


def _format_names(names: list[str]) -> str:
    text, omitted_count = (
        ", ".join(map(repr, names[:_MAX_LISTED_NAMES])),
        len(names) - _MAX_LISTED_NAMES,
    )
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
