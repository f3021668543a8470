"""Classifies regions of one image, from each one's crop and from the detector's features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from plateful.detection.candidates import compute_candidates
from plateful.domain.arrays import FloatArray, IntArray
from plateful.imaging.boxes import crop_box
from plateful.learning.classifier import Prediction
from plateful.recognition.classification import (
    ClassificationResult,
    ClassifyOptions,
    RequestClassifier,
)
from plateful.recognition.snapshot import Snapshot

# Chosen by cross-validation on the `teach` images of the benchmarks' tray data sets.
_MAX_CROP_EVIDENCE, _MIN_CROP_EVIDENCE = 2.0, -0.75
"""Added to an item's log-odds for a crop that is certainly of a known class, or of none."""
_ITEM_CAUTION = -0.7
"""An item needs less confidence for a label than a lone image does: its bill is checked too."""
_SHELF_THRESHOLD, _SHELF_ITEM_COUNTS = 0.4, (8, 16)
"""The confidence that a label needs falls to this threshold between these counts."""
_CLASS_LOGIT_SCALE, _NEUTRAL_CLASS_SCORE = 5.0, 0.4
"""A class score under the neutral one is evidence of untaught food."""
_MAX_LOG_LIKELIHOOD_RATIO = 2.0
"""The head has no out-of-distribution class, so it must not override the classifier's rejection."""
_HALF_WEIGHT_BOX_COUNT = 2
"""A class channel that was fitted to this many boxes has half of its full effect."""
_MIN_BACKGROUND_SCORE = 0.5
_MIN_DISPUTING_PROBABILITY = 0.5
"""Background that is more likely of a known class than not may have been taught by mistake."""
_MIN_CONFIRMING_SAMPLE_COUNT = 3
"""This many matching background samples are taken as deliberate. A heuristic."""
_BATCH_SIZE = 8
"""Crops that are held in memory at once."""
_FULL_BOX = np.array([[0, 0, 1, 1]], np.float32)


@dataclass(frozen=True, eq=False)
class Region:
    """A classified box. No field depends on the request's menu or caution."""

    box: FloatArray
    """In fractions of the image."""
    embedding: FloatArray
    likelihood_ratios: FloatArray
    """The detection head's evidence for each class."""
    prediction: Prediction
    is_background: bool
    logit: float
    """The log-odds that the region is an item."""
    is_disputed: bool = False
    """Whether it is background by only a few samples, although it resembles a known class."""

    @property
    def class_index(self) -> int | None:
        """The predicted class, or None if the region is unknown."""
        return None if self.prediction.unknown_reason else int(self.prediction.ranking[0])


class RegionClassifier:
    """The candidates of one upright RGB image, which are classified on demand.

    The constructor runs the detector network, and raises `MenuNotFound` and `DetectorUnavailable`.
    """

    def __init__(self, snapshot: Snapshot, options: ClassifyOptions, image: Image.Image) -> None:
        self.snapshot, self.image = snapshot, image
        self._options = options
        self.request_classifier = self.create_request_classifier(item_count=1)
        self._classifier = RequestClassifier(snapshot, ClassifyOptions(caution=_ITEM_CAUTION))
        self.outputs = snapshot.extractor.detector.get_network().compute_outputs(image)
        self.candidates = compute_candidates(self.outputs, snapshot.head_weights)
        box_counts = snapshot.background.head_box_counts if snapshot.background else {}
        self._head_classes = [snapshot.class_indices[class_id] for class_id in box_counts]
        counts = np.array(list(box_counts.values()))
        self._head_class_weights = counts / (counts + _HALF_WEIGHT_BOX_COUNT)

    def classify_cells(self, indices: Sequence[int] | IntArray) -> list[Region]:
        """Return a region for each of the `candidates` at `indices`. Each costs one embedding."""
        candidates, regions = self.candidates, []
        boxes = candidates.boxes[np.asarray(indices, int)]
        rows = zip(indices, boxes, self._embed_boxes(boxes), strict=True)
        for index, box, embedding in rows:
            scores = candidates.compute_region_scores(box[None])[0]
            region = self._create_region(box, embedding, scores)
            logit = float(candidates.logits[index])
            if region.class_index is not None and region.class_index not in self._head_classes:
                # The head has seen this class only unboxed, if at all.
                logit = max(logit, float(candidates.prior_logits[index]) - _MAX_CROP_EVIDENCE)
            regions.append(replace(region, logit=region.logit + logit))
        return regions

    @cached_property
    def full_image(self) -> Region:
        """The region of the whole image, which is embedded as Classify embeds it."""
        return self._create_region(_FULL_BOX[0], self._embed_images([self.image])[0], np.zeros(0))

    def create_request_classifier(self, item_count: int) -> RequestClassifier:
        """Return the classifier with the request's options, for a bill of `item_count` items.

        A full shelf has so many look-alikes that its bill is flagged anyway, and a likely label is
        then of more use than none. So the threshold falls with the count.
        """
        classifier, caution = self.snapshot.classifier, _ITEM_CAUTION
        if classifier:
            odds_ratio = (1 / classifier.threshold - 1) / (1 / _SHELF_THRESHOLD - 1)
            caution = float(
                np.interp(item_count, _SHELF_ITEM_COUNTS, (caution, np.log(odds_ratio)))
            )
        options = replace(self._options, caution=self._options.caution + caution)
        return RequestClassifier(self.snapshot, options)

    def build_result(self, region: Region) -> ClassificationResult:
        """Return the result for a single region, under the request's options."""
        classifier = self.request_classifier
        prediction = classifier.predict_class(region.embedding, region.likelihood_ratios)
        return classifier.build_result(region.embedding, prediction)

    def _create_region(self, box: FloatArray, embedding: FloatArray, scores: FloatArray) -> Region:
        """Return the region whose `logit` is the crop's evidence. `scores` may be empty."""
        ratios = self._compute_likelihood_ratios(scores[1:])
        prediction = self._classifier.predict_class(embedding, ratios)
        match_count = self._classifier.count_background_matches(embedding, prediction)
        is_background = match_count > 0 or bool(
            prediction.unknown_reason and scores[:1].sum() > _MIN_BACKGROUND_SCORE
        )
        known_probability = float(prediction.confidences.sum())
        evidence = (
            _MIN_CROP_EVIDENCE + (_MAX_CROP_EVIDENCE - _MIN_CROP_EVIDENCE) * known_probability**2
        )
        is_disputed = (
            is_background
            and match_count < _MIN_CONFIRMING_SAMPLE_COUNT
            and known_probability > _MIN_DISPUTING_PROBABILITY
        )
        return Region(box, embedding, ratios, prediction, is_background, evidence, is_disputed)

    def _compute_likelihood_ratios(self, class_scores: FloatArray) -> FloatArray:
        log_ratios = np.zeros(len(self.snapshot.classes))
        if len(class_scores):
            evidence = _CLASS_LOGIT_SCALE * (class_scores.clip(0, 1) - _NEUTRAL_CLASS_SCORE)
            evidence *= self._head_class_weights
            evidence -= max(evidence.max() - _MAX_LOG_LIKELIHOOD_RATIO, 0)
            # A class with no channel must not lose to a similar class that has one.
            log_ratios[:] = max(evidence.max(), 0)
            log_ratios[self._head_classes] = evidence
        return np.exp(log_ratios)

    def _embed_boxes(self, boxes: FloatArray) -> list[FloatArray]:
        """Return the embedding of each box, which is cropped as a sample's box is."""
        image, side = self.image, self.snapshot.extractor.bundle.min_image_side
        pixel_boxes, embeddings = (boxes * (image.size * 2)).tolist(), list[FloatArray]()
        for start in range(0, len(boxes), _BATCH_SIZE):
            batch = pixel_boxes[start : start + _BATCH_SIZE]
            embeddings += list(self._embed_images([crop_box(image, box, side) for box in batch]))
        return embeddings

    def _embed_images(self, images: list[Image.Image]) -> FloatArray:
        extractor = self.snapshot.extractor
        features = extractor.compute_features(extractor.bundle.preprocess_images(images))
        return extractor.bundle.compute_embeddings(features)
