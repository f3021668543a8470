"""The report on a TeachNames call. Its fields are those of `NameReport`, and are stored as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass

from plateful.domain import names
from plateful.domain.catalog import ClassRecord
from plateful.domain.zero_shot import build_name_text
from plateful.recognition.snapshot import Snapshot


@dataclass(frozen=True)
class NameReport:
    """Whether a class's name is enough to recognise it."""

    class_id: str
    label: str
    status: str
    """The name of a value of the API's `NameStatus`."""
    samples: int
    needs_photos: bool


def get_name_status(snapshot: Snapshot, record: ClassRecord) -> str:
    """Return the name of the API's `NameStatus` value for a class of `snapshot`."""
    if not record.attributes.by_name:
        return "NAME_STATUS_UNSPECIFIED"
    if not build_name_text(record.label, record.attributes.description):
        return "NAME_STATUS_UNRECOGNIZED"
    index = snapshot.class_indices.get(record.id)
    status = None if index is None else snapshot.name_statuses[index]
    return f"NAME_STATUS_{status.name}" if status else "NAME_STATUS_UNAVAILABLE"


def build_name_report(snapshot: Snapshot, record: ClassRecord) -> NameReport:
    """Return the report on one class of `snapshot`."""
    status = get_name_status(snapshot, record)
    needs_photos = not record.sample_count and status != "NAME_STATUS_SUFFICIENT"
    return NameReport(record.uuid, record.label, status, record.sample_count, needs_photos)


def build_name_reports(
    previous: Snapshot, snapshot: Snapshot, class_ids: Sequence[int]
) -> list[NameReport]:
    """Return the reports on `class_ids`, and then on other classes that now need photos."""
    reports = {record.id: build_name_report(snapshot, record) for record in snapshot.catalog}
    affected_ids = [
        record.id
        for record in previous.classes
        if reports[record.id].needs_photos and not build_name_report(previous, record).needs_photos
    ]
    return [reports[i] for i in dict.fromkeys([*class_ids, *affected_ids]) if i in reports]


def get_name_warning(snapshot: Snapshot) -> str:
    """Return the status's warning about names that cannot be used, or "" if there are none."""
    labels = [
        record.label
        for record in snapshot.catalog
        if get_name_status(snapshot, record) == "NAME_STATUS_UNAVAILABLE"
    ]
    cause = (
        "the stored embedding is corrupt; repeat `plateful teach --by-name`"
        if snapshot.settings.text_aligned_columns
        else "that needs the accurate model"
    )
    return f"{names.format_labels(labels)} cannot be recognised by name: {cause}" if labels else ""
