"""Classification of one embedding against a snapshot, under a request's options."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plateful import limits
from plateful.domain.arrays import FloatArray
from plateful.domain.catalog import ClassRecord
from plateful.errors import BadRequest
from plateful.imaging.decode import ImageSource
from plateful.learning.classifier import Prediction, UnknownReason
from plateful.learning.gallery import dequantize_embeddings
from plateful.recognition import trust
from plateful.recognition.snapshot import Snapshot

_MAX_COMPARED_SAMPLES = 64
"""The samples of a class that an embedding is compared with; the bound keeps it O(1)."""
_MAX_BACKGROUND_SPREADS = 2
"""Beyond this multiple of the within-class spread, a background sample does not match."""
_MAX_LOOK_ALIKE_SPREADS = 1.2
"""A barcode's class may be this multiple of the spread less similar than the top-1 class.

On the grocery set's training images, a package's own class always is, and under 15% of packages
are for fruit and vegetables.
"""
_EMPTY_PREDICTION = Prediction(np.zeros(0, int), np.zeros(0), UnknownReason.NO_CLASSES)


@dataclass(frozen=True)
class ClassifyOptions:
    """The options of a `ClassifyRequest`."""

    max_candidates: int = 5
    menu: str = ""
    caution: float = 0.0
    """Added to the log-odds that a label needs."""
    max_matches: int = 0
    rerank: bool = False
    """For a bill: whether to apply the co-occurrence prior."""

    def __post_init__(self) -> None:
        if self.max_candidates > limits.MAX_CANDIDATES or self.max_matches > limits.MAX_MATCHES:
            raise BadRequest(
                f"expected at most {limits.MAX_CANDIDATES} candidates and {limits.MAX_MATCHES} "
                f"matches, got max_candidates={self.max_candidates}, max_matches={self.max_matches}"
            )


@dataclass(frozen=True)
class ClassificationResult:
    """The result for one item. The first candidate is its label, unless `unknown_reason` is set."""

    revision: int
    unknown_reason: UnknownReason | None
    candidates: list[tuple[ClassRecord, float]] = field(default_factory=list)
    """Classes with their probabilities, in descending order."""
    matches: list[tuple[int, float]] = field(default_factory=list)
    """The ids of the first candidate's nearest samples, with their cosine similarities."""
    barcode: str = ""
    """The 14-digit GTIN on the item, if it decided the label."""


class RequestClassifier:
    """A snapshot's classifier under one request's options.

    The constructor raises `MenuNotFound`.
    """

    def __init__(self, snapshot: Snapshot, options: ClassifyOptions) -> None:
        self._snapshot, self._options = snapshot, options
        self._menu_mask = snapshot.get_menu_mask(options.menu)
        self.class_count = len(snapshot.classes)
        self._trusted = RequestClassifier(snapshot.trusted, options) if snapshot.trusted else None

    def classify_embedding(
        self, embedding: FloatArray, views: Sequence[ImageSource] = ()
    ) -> ClassificationResult:
        """Return the result for one item, which is unknown if it shows background.

        `views` are the item's images, which are searched for barcodes if any class has one.
        """
        prediction = self.predict_class(embedding)
        reads_barcodes = views and self._snapshot.classes_by_barcode
        is_background = (reads_barcodes or not prediction.unknown_reason) and self.is_background(
            embedding, prediction
        )
        if is_background and not prediction.unknown_reason:
            prediction = replace(prediction, unknown_reason=UnknownReason.UNFAMILIAR)
        result = self.build_result(embedding, prediction)
        if is_background or not reads_barcodes:
            return result
        from plateful.imaging.barcodes import read_item_barcodes  # Importing OpenCV is slow.

        gtins = {gtin for view in views for gtin in read_item_barcodes(view)}
        return self._apply_item_barcodes(result, embedding, gtins)

    def apply_barcodes(
        self,
        source: ImageSource,
        boxes: FloatArray,
        embeddings: FloatArray,
        results: list[ClassificationResult],
    ) -> list[ClassificationResult]:
        """Return the `results` of a bill's items, each decided by the barcode in its box, if any.

        `boxes` are in fractions of the image `source`.
        """
        if not (results and self._snapshot.classes_by_barcode):
            return results
        from plateful.imaging.barcodes import read_box_barcodes

        items = zip(results, embeddings, read_box_barcodes(source, boxes), strict=True)
        return [self._apply_item_barcodes(*item) for item in items]

    def _apply_item_barcodes(
        self, result: ClassificationResult, embedding: FloatArray, gtins: set[str]
    ) -> ClassificationResult:
        """Return `result` with the class of `gtins`, if they have one and the item resembles it."""
        snapshot, options = self._snapshot, self._options
        owners = snapshot.classes_by_barcode
        known_gtins = sorted(gtins & owners.keys())
        if len({owners[gtin].id for gtin in known_gtins}) != 1:
            return result
        record, top_class = owners[known_gtins[0]], next((c for c, _ in result.candidates), None)
        similarity = self._compute_max_similarity(embedding, record)
        top_similarity = self._compute_max_similarity(embedding, top_class) if top_class else None
        if similarity is not None and top_similarity is not None:
            if top_similarity - similarity > _MAX_LOOK_ALIKE_SPREADS * snapshot.settings.spread:
                return result
        elif top_class and not (result.unknown_reason or top_class.attributes.barcodes):
            # No samples show whether the image or the barcode is misleading.
            return replace(result, unknown_reason=UnknownReason.TOO_CLOSE)
        if (menu := snapshot.get_menu(options.menu)) and record.id not in menu.class_ids:
            return replace(result, unknown_reason=UnknownReason.OFF_MENU)
        others = [(other, 0.0) for other, _ in result.candidates if other.id != record.id]
        candidates = [(record, 1.0), *others][: options.max_candidates]
        matches = self._find_matches(embedding, snapshot.class_indices.get(record.id))
        return ClassificationResult(snapshot.revision, None, candidates, matches, known_gtins[0])

    def _compute_max_similarity(self, embedding: FloatArray, record: ClassRecord) -> float | None:
        """Return the similarity to a class's nearest trusted sample, or None if it has none."""
        snapshot = self._snapshot.trusted or self._snapshot
        index = snapshot.class_indices.get(record.id)
        if index is None or not len(samples := snapshot.gallery[index]):
            return None
        compared = dequantize_embeddings(samples.quantized_embeddings[:_MAX_COMPARED_SAMPLES])
        return float((compared @ embedding).max(initial=-1))

    def predict_class(
        self, embedding: FloatArray, likelihood_ratios: FloatArray | None = None
    ) -> Prediction:
        """Return the classifier's prediction, or an empty one if no class may be predicted."""
        classifier, mask = self._snapshot.classifier, self._menu_mask
        if classifier is None or (mask is not None and not mask.any()):
            return _EMPTY_PREDICTION
        caution = self._options.caution + (trust.UNREVIEWED_CAUTION if self._trusted else 0)
        prediction = classifier.predict_class(
            embedding, mask, caution, likelihood_ratios, self._snapshot.class_groups
        )
        if not self._trusted:
            return prediction
        indices = self._snapshot.trusted_indices
        ratios = None if likelihood_ratios is None else likelihood_ratios[indices]
        trusted = self._trusted.predict_class(embedding, ratios)
        return trust.select_prediction(self._snapshot, trusted, prediction, self._options.caution)

    def is_background(self, embedding: FloatArray, prediction: Prediction) -> bool:
        """Return whether a background sample is nearer than the samples of the top-1 class."""
        return self.count_background_matches(embedding, prediction) > 0

    def count_background_matches(self, embedding: FloatArray, prediction: Prediction) -> int:
        """Return how many background samples are nearer than the samples of the top-1 class."""
        background = self._snapshot.background
        if not background or not len(background.embeddings):
            return 0
        similarities = background.embeddings @ embedding
        min_similarity = 1 - _MAX_BACKGROUND_SPREADS * self._snapshot.settings.spread
        similarities = similarities[similarities >= min_similarity]
        if len(similarities) and len(prediction.ranking):
            top_class = self._snapshot.classes[prediction.ranking[0]]
            class_similarity = self._compute_max_similarity(embedding, top_class) or -1
            similarities = similarities[similarities > class_similarity]
        return len(similarities)

    def build_result(self, embedding: FloatArray, prediction: Prediction) -> ClassificationResult:
        """Return `prediction` with class records in place of indices, and the nearest samples."""
        snapshot, options = self._snapshot, self._options
        top_indices = prediction.ranking[: options.max_candidates]
        candidates = [
            (snapshot.classes[index], float(confidence))
            for index, confidence in zip(top_indices, prediction.confidences, strict=False)
        ]
        matches = self._find_matches(embedding, next(iter(prediction.ranking), None))
        return ClassificationResult(
            snapshot.revision, prediction.unknown_reason, candidates, matches
        )

    def _find_matches(
        self, embedding: FloatArray, class_index: int | None
    ) -> list[tuple[int, float]]:
        """Return the id and similarity of the nearest `max_matches` samples of a class."""
        if not self._options.max_matches or class_index is None:
            return []
        samples = self._snapshot.gallery[class_index]
        similarities = dequantize_embeddings(samples.quantized_embeddings) @ embedding
        nearest_rows = np.argsort(-similarities)[: self._options.max_matches]
        return [(int(samples.sample_ids[r]), float(similarities[r])) for r in nearest_rows]
