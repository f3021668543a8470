"""Prepares a correction outside any transaction: its samples, its prediction and its image."""

from contextlib import suppress
from dataclasses import dataclass, replace

from plateful.domain.arrays import FloatArray
from plateful.domain.detections import Detections
from plateful.errors import DetectorUnavailable
from plateful.imaging.decode import ImageRegion, ImageSource
from plateful.recognition.bill import Bill
from plateful.recognition.classification import (
    ClassificationResult,
    ClassifyOptions,
    RequestClassifier,
)
from plateful.recognition.snapshot import Snapshot
from plateful.services.review import images
from plateful.services.review.clustering import decode_stored_embeddings
from plateful.services.sample_preparer import SamplePreparer
from plateful.storage.samples import NewSample

_SAMPLE_NAME = "correction"


@dataclass(frozen=True)
class Evidence:
    """What a customer's correction is judged by, and what its entry would store."""

    snapshot: Snapshot
    options: ClassifyOptions
    embeddings: list[FloatArray]
    """Of each claimed item, by the extractor of `snapshot`."""
    image: images.QueuedImage
    result: ClassificationResult | None = None
    """The prediction for a single item."""
    bill: Bill | None = None
    """The prediction for a tray, unless the detector is unavailable."""
    tighten: bool = False


@dataclass(frozen=True)
class Correction:
    """A prepared correction of one image."""

    samples: list[NewSample]
    """One for each claimed item and, after those of a tray, the tray's own."""
    image_key: bytes
    tray: Detections | None
    evidence: Evidence | None
    """None if a technician has reviewed the correction."""

    @property
    def item_samples(self) -> list[NewSample]:
        """The sample of each claimed item."""
        return self.samples if self.tray is None else self.samples[:-1]


def prepare_correction(
    preparer: SamplePreparer,
    source: ImageSource,
    claim: str | Detections,
    menu: str,
    is_reviewed: bool,
) -> Correction:
    """Return the correction of `source` to a class reference, or to the boxes of a tray."""
    if isinstance(claim, str):
        tray, image_key = None, images.compute_image_key(source)
        # The boxes in an exported tray's JPEG comment are not part of the claim.
        samples = [replace(preparer.prepare_sample(claim, _SAMPLE_NAME, source), boxes=())]
    else:
        tray, samples = claim, preparer.prepare_tray(claim, _SAMPLE_NAME, source)
        image_key = images.compute_image_key(images.get_whole_image(source))
    samples = [replace(sample, correction_key=image_key) for sample in samples]
    correction = Correction(samples, image_key, tray, None)
    if is_reviewed:
        return correction

    def collect_evidence(snapshot: Snapshot) -> Evidence:
        extractor, options = snapshot.extractor, ClassifyOptions(menu=menu)
        stored_embeddings = [
            sample.quantized_embedding
            if sample.extractor_key == extractor.cache_key
            else extractor.compute_quantized_embedding(sample.jpeg)
            for sample in correction.item_samples
        ]
        embeddings = decode_stored_embeddings(extractor.cache_key, stored_embeddings)
        if tray is None:
            classifier = RequestClassifier(snapshot, options)
            result = classifier.classify_embedding(embeddings[0], [source])
            return Evidence(
                snapshot, options, embeddings, images.QueuedImage(samples[0].jpeg), result
            )
        bill = None
        with suppress(DetectorUnavailable):
            bill = preparer.recognizer.compute_bill(
                images.get_whole_image(source), ClassifyOptions()
            )
        tighten = isinstance(source, ImageRegion) and source.tighten
        return Evidence(
            snapshot, options, embeddings, images.encode_tray(source), None, bill, tighten
        )

    return replace(correction, evidence=preparer.recognizer.run_with_snapshot(collect_evidence))
