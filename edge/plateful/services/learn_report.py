"""The report on a Learn call. Its fields are those of `LearnResponse`, and are stored as JSON."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from sqlite3 import Connection
from typing import Literal

import numpy as np

from plateful import limits
from plateful.learning.diagnostics import diagnose_class, diagnose_online_update
from plateful.learning.fitting import FitResult
from plateful.recognition.snapshot import Snapshot
from plateful.storage import samples

_MAX_CONFUSIONS = 3
"""Reported for each class."""


@dataclass(frozen=True)
class Confusion:
    """The fraction of held-out samples that were predicted as the class `label`."""

    label: str
    share: float


@dataclass(frozen=True)
class ClassReport:
    """The sample counts and cross-validated recall of a class that gained samples."""

    label: str
    added: int
    samples: int
    expected_recall: float | None
    """The fraction of held-out samples that the decision rule labelled correctly."""
    confused_with: list[Confusion]
    class_id: str = ""


@dataclass(frozen=True)
class Flag:
    """A new sample that duplicates another, or is confidently predicted as another class."""

    kind: Literal["DUPLICATE", "LOOKS_LIKE"]
    sample_id: int
    name: str
    other_label: str
    other_sample_id: int = 0
    is_conflict: bool = False
    """Whether the other sample is the same image in another class."""


@dataclass(frozen=True)
class Difference:
    """A value in the request that differs from the device's, which is kept."""

    class_id: str
    label: str
    field: str
    device_value: str
    request_value: str


@dataclass(frozen=True)
class LearnReport:
    """The reports and flags of one change."""

    classes: list[ClassReport] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    deleted_count: int = 0
    moved_count: int = 0


def build_learn_report(
    db: Connection, snapshot: Snapshot, fit_result: FitResult | None, report: LearnReport
) -> LearnReport:
    """Return `report` with the classes and flags of the change that produced `snapshot`.

    `fit_result` is None if the change did not fit the classifier.
    """
    labels = [record.label for record in snapshot.classes]
    sampled_class_count = sum(record.sample_count > 0 for record in snapshot.classes)
    labels_by_id = {record.id: record.label for record, _ in snapshot.classes_with_background}
    new_names_by_class: defaultdict[int, dict[int, str]] = defaultdict(dict)
    classes, flags, background_count = [], [], 0
    for sample_id, class_id, name, duplicate_id, duplicate_class_id in samples.list_added_samples(
        db, snapshot.revision
    ):
        if class_id in snapshot.class_indices:
            new_names_by_class[snapshot.class_indices[class_id]][sample_id] = name
        else:
            background_count += 1
        if duplicate_id and duplicate_class_id:
            other_label = labels_by_id[duplicate_class_id]
            is_conflict = duplicate_class_id != class_id
            flags.append(Flag("DUPLICATE", sample_id, name, other_label, duplicate_id, is_conflict))
    groups = snapshot.class_groups
    for class_index, new_names in new_names_by_class.items():
        class_samples, label = snapshot.gallery[class_index], labels[class_index]
        sample_ids = class_samples.sample_ids.tolist()
        new_rows = np.flatnonzero(np.isin(sample_ids, list(new_names)))
        assert snapshot.base_model
        diagnostics = (
            diagnose_class(fit_result, class_index, class_samples, new_rows, groups)
            if fit_result
            else diagnose_online_update(
                snapshot.base_model, snapshot.gallery, class_index, new_rows, groups
            )
        )
        for row, other in diagnostics.suspected_labels.items():
            flags.append(
                Flag("LOOKS_LIKE", sample_ids[row], new_names[sample_ids[row]], labels[other])
            )
        for row, other in diagnostics.near_duplicates.items():
            flags.append(
                Flag(
                    "DUPLICATE",
                    sample_ids[row],
                    new_names[sample_ids[row]],
                    label,
                    sample_ids[other],
                )
            )
        confusion_counts = diagnostics.confusion_counts
        recall = (
            diagnostics.charged_count / diagnostics.validated_count
            if diagnostics.validated_count and sampled_class_count > 1
            else None
        )
        confusions = [
            Confusion(labels[c], n / diagnostics.validated_count)
            for c, n in confusion_counts.most_common(_MAX_CONFUSIONS)
        ]
        sample_count = snapshot.classes[class_index].sample_count
        classes.append(
            ClassReport(
                label,
                len(new_names),
                sample_count,
                recall,
                confusions,
                snapshot.classes[class_index].uuid,
            )
        )
    if background_count and snapshot.background:
        record = snapshot.background.class_record
        classes.append(
            ClassReport(record.label, background_count, record.sample_count, None, [], record.uuid)
        )
    flags.sort(key=lambda flag: flag.sample_id)
    return replace(report, classes=classes, flags=flags[: limits.MAX_FLAGS])
