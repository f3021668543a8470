"""Decides whether a customer's correction applies at once.

A claim is judged by the trusted classifier, which no customer's correction changes. So a series of
small steps cannot make a later claim acceptable. `recognition.trust` bounds the effect of those
that apply.
"""

from collections.abc import Sequence

import numpy as np

from plateful.domain.arrays import FloatArray
from plateful.domain.detections import Box
from plateful.domain.review import QueueReason
from plateful.imaging.boxes import compute_iou
from plateful.recognition.classification import (
    ClassificationResult,
    ClassifyOptions,
    RequestClassifier,
)
from plateful.recognition.snapshot import Snapshot
from plateful.recognition.trust import find_close_candidates

_MIN_BOX_IOU = 0.5
"""The overlap at which two boxes are one item, as in the Pascal VOC challenge."""


def get_labelled_class_id(result: ClassificationResult) -> int | None:
    """Return the class that `result` charges for, or None if it is unknown."""
    return None if result.unknown_reason else result.candidates[0][0].id


def assess_claim(
    snapshot: Snapshot, options: ClassifyOptions, embedding: FloatArray, class_id: int
) -> QueueReason | None:
    """Return why the technician's samples do not support a claim, or None if they do."""
    trusted = snapshot.trusted or snapshot
    classifier = RequestClassifier(trusted, options)
    prediction = classifier.predict_class(embedding)
    if classifier.is_background(embedding, prediction):
        return QueueReason.CONTRADICTS_SAMPLES
    if class_id in {trusted.classes[index].id for index in find_close_candidates(prediction)}:
        return None
    if prediction.unknown_reason:
        return QueueReason.NOT_A_CANDIDATE
    return QueueReason.CONTRADICTS_PREDICTION


def match_boxes(claimed: Sequence[Box], detected: Sequence[Box]) -> list[int] | None:
    """Return the index of each claimed box's detection, or None unless they match one to one."""
    if not claimed or len(claimed) != len(detected):
        return None
    iou = compute_iou(np.array(claimed, np.float32), np.array(detected, np.float32))
    indices: list[int] = iou.argmax(axis=1).tolist()
    is_match = len(set(indices)) == len(indices) and iou.max(axis=1).min() >= _MIN_BOX_IOU
    return indices if is_match else None
