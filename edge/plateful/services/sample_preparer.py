"""Turns a request's image into samples: the stored JPEG and its embedding."""

import hashlib
from dataclasses import dataclass, replace

from plateful import limits
from plateful.domain import names
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import BACKGROUND_LABEL, TrayBox
from plateful.domain.detections import Detections
from plateful.errors import BadRequest, NotAnImage, Overloaded
from plateful.imaging.decode import ImageSource
from plateful.imaging.preprocess import (
    SAMPLE_SIDE_PIXELS,
    TRAY_SIDE_PIXELS,
    encode_stored_image,
    encode_stored_tray,
)
from plateful.imaging.tray_annotations import extract_annotations, validate_boxes
from plateful.recognition.recognizer import Recognizer
from plateful.recognition.snapshot import Snapshot
from plateful.storage import caches, spool
from plateful.storage.database import Database
from plateful.storage.samples import NewSample


@dataclass(frozen=True)
class SamplePreparer:
    """Prepares samples outside any transaction. Thread-safe; it does not wait for changes.

    An embedding is computed from the stored JPEG, not the original, so that a rebuild repeats it.
    """

    database: Database
    storage_budget: int
    recognizer: Recognizer

    def prepare_sample(
        self,
        label: str,
        name: str,
        source: ImageSource,
        attributes: Attributes | None = None,
        boxes: tuple[TrayBox, ...] = (),
        is_exported: bool = False,
    ) -> NewSample:
        """Return a sample of the class `label`. `name` is the image's file name.

        An exported tray's boxes are in `boxes`, or else in its JPEG's comment. An image that
        `is_exported` keeps its size, as it may have been moved out of the background class.
        """
        label = names.normalize_name(label)
        validate_boxes(boxes)
        keeps_detail = is_exported or boxes or names.compute_name_key(label) == BACKGROUND_LABEL
        max_side = TRAY_SIDE_PIXELS if keeps_detail else SAMPLE_SIDE_PIXELS
        if is_exported and isinstance(source, bytes) and (cached := self._read_embeddings(source)):
            stored = source  # Only a stored image has embeddings, and it needs no second encoding.
        else:
            stored, cached = encode_stored_image(source, max_side), {}
        jpeg, embedded_boxes = extract_annotations(stored)
        sample = self._embed_sample(label, name, jpeg, attributes, cached)
        return replace(sample, boxes=boxes or tuple(embedded_boxes))

    def prepare_stored(self, jpeg: bytes) -> NewSample:
        """Return a sample with no class for another device's stored image, byte for byte."""
        if not jpeg.startswith(b"\xff\xd8"):
            raise NotAnImage("expected a stored JPEG in the catalog, got another format")
        return self._embed_sample("", "", jpeg)

    def prepare_tray(
        self, detections: Detections, name: str, source: ImageSource
    ) -> list[NewSample]:
        """Return a sample for each labelled box, and the whole image as a background sample."""
        if len(detections) > limits.MAX_DETECTIONS:
            raise BadRequest(
                f"a tray has at most {limits.MAX_DETECTIONS} boxes, got {len(detections)}"
            )
        labels = list(map(names.normalize_name, detections.labels))
        tray_jpeg, crop_jpegs, boxes = encode_stored_tray(source, detections)
        pairs = zip(labels, crop_jpegs, strict=True)
        crops = [self._embed_sample(label, name, jpeg) for label, jpeg in pairs]
        tray = self._embed_sample(BACKGROUND_LABEL, name, tray_jpeg)
        return [*crops, replace(tray, boxes=tuple(boxes))]

    def _read_embeddings(self, jpeg: bytes) -> dict[str, bytes]:
        """Return the cached embeddings of `jpeg` for the served networks, by network key."""
        key = self.recognizer.snapshot.extractor.cache_key
        with self.database.read_transaction() as db:
            return caches.get_network_embeddings(db, hashlib.sha256(jpeg).digest(), key)

    def _embed_sample(
        self,
        label: str,
        name: str,
        jpeg: bytes,
        attributes: Attributes | None = None,
        cached: dict[str, bytes] | None = None,
    ) -> NewSample:
        if (spooled_bytes := spool.get_spooled_bytes()) > self.storage_budget:
            raise Overloaded(
                f"the Learn calls in progress hold {spooled_bytes} bytes, over the storage budget "
                f"of {self.storage_budget}; try again shortly"
            )
        name = name[-limits.MAX_IMAGE_NAME_LENGTH :]

        def create_sample(snapshot: Snapshot) -> NewSample:
            extractor = snapshot.extractor
            embedding = extractor.compute_quantized_embedding(
                jpeg, cached or self._read_embeddings(jpeg)
            )
            return NewSample(label, name, jpeg, embedding, extractor.cache_key, attributes)

        return self.recognizer.run_with_snapshot(create_sample)
