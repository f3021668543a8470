"""The records of a device's history."""

from dataclasses import dataclass
from typing import Literal

ChangeKind = Literal[
    "lesson",
    "correction",
    "create",
    "forget",
    "delete",
    "rename",
    "merge",
    "move",
    "attributes",
    "names",
    "menu",
    "undo",
    "purge",
    "update",
    "revocation",
    "accept",
    "reject",
    "sync",
]
"""These values are stored, and are those of the API's `Change.kind`."""

LEARN_KINDS = ("lesson", "correction", "accept")
"""The kinds of change that add samples."""


@dataclass(frozen=True)
class Change:
    """One atomic mutation of a device. The fields are those of the API's `Change`."""

    id: int
    kind: ChangeKind
    summary: str
    time: int
    """Unix time, in seconds."""
    actor: str
    undone_by: int = 0


@dataclass(frozen=True)
class FieldEdit:
    """One field that a change edited, as text. The fields are those of the API's `FieldEdit`."""

    field: str
    old_value: str
    new_value: str
    class_id: str
    label: str
    menu: str = ""
    sample_id: int = 0

    def describe(self) -> str:
        """Return the edit as a phrase, such as "price of 'Rice': '3.50' -> '3.80'"."""
        if not (self.sample_id or self.label or self.menu):
            return f"{self.field}: {self.old_value!r} -> {self.new_value!r}"
        subject = f"sample {self.sample_id}" if self.sample_id else repr(self.label or self.menu)
        menu = f" {self.menu!r}" if self.menu and self.label else ""
        return f"{self.field}{menu} of {subject}: {self.old_value!r} -> {self.new_value!r}"


@dataclass(frozen=True)
class HistoryEntry:
    """A change with its edits, and whether it can be undone now."""

    change: Change
    edits: list[FieldEdit]
    """At most `limits.MAX_LISTED_EDITS` of `edit_count`."""
    edit_count: int
    class_ids: list[str]
    undo_error: str
    """Why an undo would fail; empty if it would succeed."""


@dataclass(frozen=True)
class ChangeOptions:
    """How a change is submitted."""

    request_id: str = ""
    """A repeat with the same id changes nothing, and gets the first result."""
    expected_revision: int | None = None
    """The change fails with `StaleRevision` if the device is at another revision (AIP-154)."""
    dry_run: bool = False
    """The change is validated and described, and then rolled back (AIP-163)."""
