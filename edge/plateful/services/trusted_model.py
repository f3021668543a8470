"""The inputs of `Snapshot.trusted`: the samples that a technician taught or reviewed.

Its base model is fitted at the same revision as that of all samples, so the stored `PendingRefit`
determines both, and a restart changes neither.
"""

from dataclasses import replace
from sqlite3 import Connection

import numpy as np

from plateful.learning import online
from plateful.recognition.snapshot import Snapshot
from plateful.storage import samples


def select_trusted_samples(
    db: Connection, snapshot: Snapshot, previous: Snapshot | None = None
) -> Snapshot:
    """Return `snapshot` with a `trusted` that has its samples but no classifier yet, or None."""
    if not (unreviewed_ids := samples.list_unreviewed_ids(db)):
        return replace(snapshot, trusted=None)
    reusable = {}
    if previous and (source := previous.trusted):  # An unchanged class keeps its `ClassSamples`.
        reusable = {
            previous.gallery[index]: class_samples
            for index, class_samples in zip(previous.trusted_indices, source.gallery, strict=True)
        }
    pairs = []
    for record, class_samples in zip(snapshot.classes, snapshot.gallery, strict=True):
        if class_samples in reusable:
            class_samples = reusable[class_samples]
        elif record.id in unreviewed_ids:
            is_unreviewed = np.isin(class_samples.sample_ids, unreviewed_ids[record.id])
            class_samples = class_samples.drop_rows(np.flatnonzero(is_unreviewed))
        if len(class_samples) or class_samples.name_embedding is not None:
            pairs.append((record, class_samples))
    pairs.sort(key=lambda pair: pair[1].digest)
    classes, gallery = tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
    trusted = replace(snapshot, classes=classes, gallery=gallery, head_weights=None, trusted=None)
    return replace(snapshot, trusted=trusted)


def select_trusted_revision(snapshot: Snapshot, trusted: Snapshot) -> int:
    """Return the revision at which the base model of `trusted` is fitted."""
    base = snapshot.base_model
    if base and len(online.find_base_classes(trusted.gallery, base.revision)):
        return base.revision
    return snapshot.revision
