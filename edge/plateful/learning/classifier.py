"""The fitted, immutable classifier and its decision rule."""

import json
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from enum import Enum

import numpy as np
import safetensors.numpy

from plateful.domain.arrays import BoolArray, FloatArray, IntArray, NamedArrays
from plateful.learning.ball_cover import BallCover
from plateful.learning.calibration import (
    CalibratedSoftmax,
    OutlierDetector,
    apply_caution,
    compute_cosine_distances,
)
from plateful.learning.fusion import FusedCover
from plateful.learning.online_cover import OnlineCover
from plateful.learning.vocabulary_score import ClassEvidence, VocabularyScorer

_OFF_MENU_PRIOR_RATIO = 0.02
"""The prior probability of a class off the menu, relative to one on it. A heuristic."""
_MIN_CLOSE_RATIO = 0.25
"""A heuristic: a probability is close to another from this fraction of it."""
_EXEMPLAR_MATCH_RANGE = 0.1
"""An image counts as an exemplar's near duplicate while its score is within this of 1."""
_EXEMPLAR_PREFIX = "exemplars."
_SCORER_FIELDS = "root_distributions", "self_overlaps", "implied_names"
_EPSILON = 1e-9


class UnknownReason(Enum):
    """The reason why a prediction has no label. The values mirror the API's."""

    NO_CLASSES = "no_classes"
    UNFAMILIAR = "unfamiliar"
    TOO_CLOSE = "too_close"
    OFF_MENU = "off_menu"


@dataclass(frozen=True)
class Prediction:
    """Class indices in descending order of confidence.

    The first is the predicted class, unless `unknown_reason` is set.
    """

    ranking: IntArray
    confidences: FloatArray
    unknown_reason: UnknownReason | None


def compute_log_priors(menu_mask: BoolArray) -> FloatArray:
    """Return each class's log prior probability, relative to that of a class on the menu."""
    return np.where(menu_mask, 0, np.log(_OFF_MENU_PRIOR_RATIO))


class Predictor(ABC):
    """The decision rule, for any source of calibrated class probabilities."""

    threshold: float
    """The minimum confidence of a label, at zero caution, unless `get_threshold` raises it."""

    @property
    @abstractmethod
    def ball_count(self) -> int:
        """The number of balls in the cover."""

    @abstractmethod
    def predict_probabilities(
        self,
        embeddings: FloatArray,
        menu_mask: BoolArray | None = None,
        groups: IntArray | None = None,
    ) -> FloatArray:
        """Return a probability for each embedding and class. A row's remainder to 1 is unknown."""

    def get_threshold(self, class_index: int) -> float:
        """Return the minimum confidence at which the class is the label, at zero caution."""
        return self.threshold

    def may_predict(self, class_index: int) -> bool:
        """Return whether the class may be a prediction's label, and not only a candidate."""
        return True

    def predict_class(
        self,
        embedding: FloatArray,
        menu_mask: BoolArray | None = None,
        caution: float = 0.0,
        likelihood_ratios: FloatArray | None = None,
        groups: IntArray | None = None,
    ) -> Prediction:
        """Return the prediction for one embedding.

        `menu_mask` marks the classes that may be predicted, and `caution` is added to the log-odds
        that a label needs. `likelihood_ratios` is independent evidence for each class, such as a
        detector's, which is combined with the probabilities by Bayes' rule. Classes with
        equal values in `groups` are interchangeable: the most probable one gets their summed
        probability, and the others get 0.
        """
        probabilities = self.predict_probabilities(embedding[None], menu_mask, groups)[0]
        return self.apply_decision_rule(
            probabilities, menu_mask, caution, likelihood_ratios, groups
        )

    def apply_decision_rule(
        self,
        probabilities: FloatArray,
        menu_mask: BoolArray | None = None,
        caution: float = 0.0,
        likelihood_ratios: FloatArray | None = None,
        groups: IntArray | None = None,
    ) -> Prediction:
        """Return `predict_class` for a row of `predict_probabilities`."""
        probabilities = probabilities.copy()
        if menu_mask is None:
            menu_mask = np.ones(len(probabilities), bool)
        order = np.argsort(-probabilities, kind="stable")
        ranking = order[menu_mask[order]]
        if likelihood_ratios is not None:
            remainder = max(1 - float(probabilities[ranking].sum()), _EPSILON)
            probabilities[ranking] *= likelihood_ratios[ranking]
            probabilities /= probabilities[ranking].sum() + remainder
            ranking = ranking[np.argsort(-probabilities[ranking], kind="stable")]
        if groups is not None:
            group_sums = np.bincount(groups[ranking], probabilities[ranking])
            group_ids, leader_ranks = np.unique(groups[ranking], return_index=True)
            probabilities[ranking] = 0
            probabilities[ranking[leader_ranks]] = group_sums[group_ids]
            ranking = ranking[np.argsort(-probabilities[ranking], kind="stable")]
        confidences = probabilities[ranking]
        threshold = apply_caution(self.get_threshold(ranking[0]), caution)
        if confidences[0] >= threshold and self.may_predict(ranking[0]):
            return Prediction(ranking, confidences, None)
        reason = _select_unknown_reason(confidences, float(probabilities[~menu_mask].sum()))
        return Prediction(ranking, confidences, reason)


def _select_unknown_reason(confidences: FloatArray, off_menu_probability: float) -> UnknownReason:
    """Return why the first of the sorted `confidences` gives no label."""
    unknown_probability = 1 - confidences.sum() - off_menu_probability
    second_confidence = confidences[1:2].sum()
    if off_menu_probability > max(unknown_probability, second_confidence):
        return UnknownReason.OFF_MENU
    is_close = second_confidence >= _MIN_CLOSE_RATIO * confidences[0]
    if is_close and confidences.sum() >= _MIN_CLOSE_RATIO * unknown_probability + _EPSILON:
        return UnknownReason.TOO_CLOSE
    return UnknownReason.UNFAMILIAR


@dataclass(frozen=True)
class Classifier(Predictor):
    """An open-set classifier: a ball cover with calibration and outlier detection."""

    cover: BallCover | FusedCover | OnlineCover
    class_means: FloatArray
    class_counts: FloatArray
    """The number of samples in each class mean."""
    softmax: CalibratedSoftmax
    outlier_detector: OutlierDetector
    threshold: float
    validation_results: IntArray
    """A row for each held-out sample: its class, the top-1 class, and 1 if that was a label."""
    vocabulary_scorer: VocabularyScorer | None = None
    """If set, it gives the probabilities, instead of `softmax` and `outlier_detector`."""

    @property
    def ball_count(self) -> int:
        """The number of balls in the cover."""
        return len(self.cover.labels)

    @property
    def byte_count(self) -> int:
        """The approximate length of `to_bytes`."""
        return sum(array.nbytes for array in self._to_arrays().values())

    def compute_scores(self, embeddings: FloatArray) -> FloatArray:
        """Return an uncalibrated similarity score for each embedding and class."""
        return self.cover.compute_scores(embeddings)

    def predict_probabilities(
        self,
        embeddings: FloatArray,
        menu_mask: BoolArray | None = None,
        groups: IntArray | None = None,
    ) -> FloatArray:
        """Return a probability for each embedding and class. A row's remainder to 1 is unknown."""
        log_priors = np.zeros(1) if menu_mask is None else compute_log_priors(menu_mask)
        if self.vocabulary_scorer:
            evidence = self._compute_evidence(embeddings)
            return self.vocabulary_scorer.compute_probabilities(
                embeddings, evidence, log_priors, groups
            )
        scores = self.compute_scores(embeddings) + log_priors / self.softmax.sharpness
        top_indices = scores.argmax(axis=1)
        distances = compute_cosine_distances(embeddings, self.class_means[top_indices])
        inlier_probabilities = self.outlier_detector.compute_inlier_probability(
            distances, self.class_counts[top_indices]
        )
        # The floor keeps the ranking of an outlier's probabilities.
        return self.softmax(scores) * np.maximum(inlier_probabilities, _EPSILON**2)[:, None]

    def _compute_evidence(self, embeddings: FloatArray) -> ClassEvidence:
        base = self.cover.base if isinstance(self.cover, OnlineCover) else self.cover
        assert isinstance(base, BallCover)
        cosines = base.compute_cosines(embeddings)
        matches: FloatArray | float = 0.0
        if isinstance(self.cover, OnlineCover):
            exemplar_scores = self.cover.added.compute_scores(embeddings)
            matches = np.clip(1 - (1 - exemplar_scores) / _EXEMPLAR_MATCH_RANGE, 0, 1)
            cosines = self.cover.merge_scores(cosines, exemplar_scores)
        return ClassEvidence(
            cosines, matches, not base.projection.size, self.class_means, self.class_counts
        )

    def to_bytes(self) -> bytes:
        """Return the classifier as safetensors. A new key needs a new `MODEL_CACHE_VERSION`."""
        arrays = self._to_arrays()
        return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})

    def _to_arrays(self) -> NamedArrays:
        cover, arrays = self.cover, {}
        if isinstance(cover, OnlineCover):
            assert np.array_equal(cover.class_indices, range(len(self.class_means))), "not fitted"
            arrays, cover = cover.added.to_arrays(_EXEMPLAR_PREFIX), cover.base
        if scorer := self.vocabulary_scorer:
            arrays["text_aligned_columns"] = np.array(scorer.columns)
            arrays |= {name: getattr(scorer, name) for name in _SCORER_FIELDS}
        parameters = {
            "softmax": asdict(self.softmax),
            "outlier_detector": asdict(self.outlier_detector),
            "threshold": self.threshold,
        }
        return (cover.to_arrays() | arrays) | {
            "class_means": self.class_means,
            "class_counts": self.class_counts,
            "validation_results": self.validation_results,
            "parameters": np.frombuffer(json.dumps(parameters).encode(), np.uint8),
        }

    @classmethod
    def from_bytes(cls, data: bytes) -> "Classifier":
        """Return the classifier that `to_bytes` serialised."""
        arrays = safetensors.numpy.load(data)
        parameters = json.loads(arrays["parameters"].tobytes())
        class_count, exemplars, scorer = len(arrays["class_means"]), None, None
        base = (FusedCover if "rule" in arrays else BallCover).from_arrays(arrays, class_count)
        if _EXEMPLAR_PREFIX + "labels" in arrays:
            exemplars = BallCover.from_arrays(arrays, class_count, _EXEMPLAR_PREFIX)
        if "text_aligned_columns" in arrays:
            start, stop = arrays["text_aligned_columns"].tolist()
            scorer = VocabularyScorer((start, stop), *(arrays[name] for name in _SCORER_FIELDS))
        return cls(
            OnlineCover(base, np.arange(class_count), exemplars) if exemplars else base,
            arrays["class_means"],
            arrays["class_counts"],
            CalibratedSoftmax(**parameters["softmax"]),
            OutlierDetector(**parameters["outlier_detector"]),
            parameters["threshold"],
            arrays["validation_results"],
            scorer,
        )
