"""Reads a `Snapshot` from the database, extracting the embeddings that are not cached."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from sqlite3 import Connection

import numpy as np

from plateful.domain.catalog import BACKGROUND_LABEL, ClassRecord
from plateful.inference.extractor import Extractor
from plateful.learning.gallery import ClassSamples
from plateful.recognition.background import Background
from plateful.recognition.snapshot import Snapshot
from plateful.storage import caches, catalog, history, name_embeddings, samples, trays
from plateful.storage.database import Database
from plateful.system import scheduling

_BATCH_SIZE = 128
"""Images per transaction, which bounds both memory and the work that a crash loses."""


class SnapshotLoader:
    """Loads the samples with the embeddings of one extractor."""

    def __init__(self, database: Database, extractor: Extractor) -> None:
        self._database, self._extractor = database, extractor
        self.extracted_count = 0

    def extract_missing_embeddings(self, thread_count: int) -> Iterator[tuple[int, int]]:
        """Yield the completed and total image counts. Changes may run concurrently.

        Each batch is stored when it completes, so a restart resumes the work.
        """
        key = self._extractor.cache_key
        with self._database.read_transaction() as db:
            image_digests = caches.list_images_without_embedding(db, key)
        with ThreadPoolExecutor(thread_count) as pool:
            for start in range(0, len(image_digests), _BATCH_SIZE):
                batch = image_digests[start : start + _BATCH_SIZE]
                with self._database.read_transaction() as db:
                    read_jpeg = partial(samples.read_jpeg_by_digest, db, self._database.verifier)
                    jpegs = {
                        image_digest: jpeg
                        for image_digest in batch
                        if (jpeg := read_jpeg(image_digest))
                    }
                    cached = [caches.get_network_embeddings(db, digest, key) for digest in jpegs]
                embeddings = list(
                    pool.map(
                        partial(
                            scheduling.run_background_task,
                            self._extractor.compute_quantized_embedding,
                        ),
                        jpegs.values(),
                        cached,
                    )
                )
                with self._database.write_transaction() as db:
                    for image_digest, embedding in zip(jpegs, embeddings, strict=True):
                        caches.put_embedding(db, image_digest, key, embedding)
                self.extracted_count += len(embeddings)
                yield start + len(batch), len(image_digests)

    def load_snapshot(
        self,
        db: Connection,
        previous: Snapshot | None = None,
        changed_class_ids: Iterable[int] = (),
    ) -> Snapshot:
        """Return the state that `db` sees, with no models.

        A class of `previous` is read again only if it is in `changed_class_ids`.
        """
        extractor, reusable = self._extractor, dict[int, ClassSamples]()
        if previous and previous.extractor.cache_key == extractor.cache_key:
            changed_ids = set(changed_class_ids)
            reusable = {
                record.id: class_samples
                for record, class_samples in previous.classes_with_background
                if record.id not in changed_ids
            }
        records = catalog.list_classes(db)
        pairs = [
            (record, entry)
            for record in records
            if (entry := self._load_class(db, record, reusable.get(record.id))) is not None
        ]
        background = None
        for record, class_samples in pairs:
            if record.key == BACKGROUND_LABEL:
                background = Background(record, class_samples, trays.list_trays(db, record.id))
        pairs = [pair for pair in pairs if pair[0].key != BACKGROUND_LABEL]
        # The classes of the fit come first, so that their indices are the fitted model's.
        pairs.sort(key=lambda pair: (not len(pair[1]), pair[1].digest))
        return Snapshot(
            extractor,
            history.get_revision(db),
            tuple(record for record, _ in pairs),
            tuple(class_samples for _, class_samples in pairs),
            {menu.key: menu for menu in catalog.list_menus(db)},
            background=background,
            catalog=tuple(records),
            default_menu=catalog.get_default_menu(db),
        )

    def _load_class(
        self, db: Connection, record: ClassRecord, entry: ClassSamples | None
    ) -> ClassSamples | None:
        """Return a class's samples and name, or None if it has neither. `entry` is reusable."""
        extractor, name_embedding = self._extractor, None
        if extractor.bundle.manifest.learner.text_aligned_columns and (
            encoded := name_embeddings.get_class_embedding(db, record)
        ):
            name_embedding = name_embeddings.decode_embedding(encoded)
        if not record.sample_count:
            if name_embedding is None:
                return None
            return ClassSamples.from_name(name_embedding, extractor.embedding_size)
        if not entry:
            extract = partial(self._extract_embedding, db)
            entry = caches.load_class_samples(db, record.id, extractor.cache_key, extract)
        if name_embedding is None or entry.name_embedding is None:
            is_unchanged = name_embedding is entry.name_embedding
        else:
            is_unchanged = np.array_equal(name_embedding, entry.name_embedding)
        # A copy would lose its cached properties.
        return entry if is_unchanged else replace(entry, name_embedding=name_embedding)

    def _extract_embedding(self, db: Connection, image_digest: bytes, sample_id: int) -> bytes:
        embedding = self._extractor.compute_quantized_embedding(
            samples.read_jpeg(db, self._database.verifier, sample_id),
            caches.get_network_embeddings(db, image_digest, self._extractor.cache_key),
        )
        self.extracted_count += 1
        with self._database.suppress_write_errors(), self._database.write_transaction() as writer:
            caches.put_embedding(writer, image_digest, self._extractor.cache_key, embedding)
        return embedding
