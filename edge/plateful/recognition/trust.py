"""The rule that keeps customers' corrections from overriding a technician's samples.

A device with unreviewed samples has two classifiers: the full one, fitted to all samples, and the
trusted one, fitted without the unreviewed ones. No correction of a customer changes the trusted
classifier, so whatever their number and order:

1. An image that the trusted classifier labels never gets another label.
2. It keeps that label if it would have it at `CERTAIN_CAUTION` too. Otherwise it may become
   unknown, without which learning could only add to the trusted classifier's false charges.
3. Any other image can get only the label of one of its close candidates in that classifier.

The constants were selected on food10's training images; see benchmarks/corrections.py.
"""

from dataclasses import replace

import numpy as np

from plateful.domain.arrays import IntArray
from plateful.learning.calibration import apply_caution
from plateful.learning.classifier import Prediction, UnknownReason
from plateful.recognition.snapshot import Snapshot

UNREVIEWED_CAUTION = 1.0
"""Added to the full classifier's caution. Its samples omit the claims that were queued, which
include the hardest images, so its cross-validation overestimates its precision."""
_MAX_CLOSE_CANDIDATES = 3
_MIN_CONFIDENCE, _MIN_CONFIDENCE_RATIO = 0.05, 0.1
"""A close candidate's minimum confidence: absolute, and relative to the first candidate's."""
_MIN_LABEL_CONFIDENCE = 0.25
"""The trusted confidence that any label needs. It limits how far false claims for an untaught dish
make the device charge that dish as the claimed class."""
CERTAIN_CAUTION = 1.3
"""The offset of the API's high caution. A trusted label that passes it is never withheld."""
_MIN_SAMPLE_RATIO, _MIN_SAMPLES = 2, 5
"""The full classifier withholds a trusted label only if it has this many times the trusted one's
samples, both of the class and in total. A smaller class counts as `_MIN_SAMPLES`."""


def find_close_candidates(prediction: Prediction) -> IntArray:
    """Return the class indices that a customer may choose from without a review."""
    if not prediction.unknown_reason:
        return prediction.ranking[:1]
    confidences = prediction.confidences[:_MAX_CLOSE_CANDIDATES]
    min_confidence = max(_MIN_CONFIDENCE, _MIN_CONFIDENCE_RATIO * float(confidences[:1].sum()))
    return prediction.ranking[np.flatnonzero(confidences >= min_confidence)]


def select_prediction(
    snapshot: Snapshot, trusted: Prediction, full: Prediction, caution: float
) -> Prediction:
    """Return the prediction to serve at `caution`.

    `trusted` has the class indices of `snapshot.trusted`, and `full` has `UNREVIEWED_CAUTION` too.
    """
    trusted_snapshot = snapshot.trusted
    assert trusted_snapshot
    if not len(trusted.ranking):
        return full
    trusted_count = len(trusted_snapshot.gallery[trusted.ranking[0]])
    trusted = replace(trusted, ranking=snapshot.trusted_indices[trusted.ranking])
    if (
        not full.unknown_reason
        and full.ranking[0] in find_close_candidates(trusted)
        and trusted.confidences[trusted.ranking == full.ranking[0]].sum() >= _MIN_LABEL_CONFIDENCE
    ):
        return full
    if trusted.unknown_reason:
        return full if full.unknown_reason else trusted
    label = trusted.ranking[0]
    is_withheld = (
        trusted.confidences[0] < _compute_threshold(trusted_snapshot, caution + CERTAIN_CAUTION)
        and full.confidences[full.ranking == label].sum() < _compute_threshold(snapshot, caution)
        and len(snapshot.gallery[label]) >= _MIN_SAMPLE_RATIO * max(trusted_count, _MIN_SAMPLES)
        and _count_samples(snapshot) >= _MIN_SAMPLE_RATIO * _count_samples(trusted_snapshot)
    )
    if not is_withheld:
        return trusted
    return replace(full, unknown_reason=full.unknown_reason or UnknownReason.TOO_CLOSE)


def _compute_threshold(snapshot: Snapshot, caution: float) -> float:
    """Return the confidence that a label of the snapshot's classifier needs at `caution`."""
    assert snapshot.classifier
    return apply_caution(snapshot.classifier.threshold, caution)


def _count_samples(snapshot: Snapshot) -> int:
    return sum(map(len, snapshot.gallery))
