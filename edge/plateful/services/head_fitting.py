"""Fits the detection head to the stored trays, with a cache of each tray's training cells."""

from contextlib import nullcontext
from sqlite3 import Connection

import numpy as np

from plateful.detection.training_cells import TrainingCells, sample_training_cells
from plateful.domain.arrays import FloatArray
from plateful.domain.catalog import Tray
from plateful.errors import DetectorUnavailable, WrongState
from plateful.imaging.decode import decode_image
from plateful.imaging.preprocess import TRAY_SIDE_PIXELS
from plateful.recognition.snapshot import HEAD_CACHE_VERSION, Snapshot
from plateful.storage import boxes, samples, trays
from plateful.storage.database import Database, measure_used_bytes


class HeadFitter:
    """Fits detection heads, and holds new trays' cells in memory until `store_cells`.

    It is thread-safe: at worst, concurrent calls compute the cells of a tray twice.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unstored_cells: dict[tuple[bytes, str], bytes] = {}
        """By `Tray.digest` and cache key."""

    @property
    def unstored_byte_count(self) -> int:
        """The size of the cells that `store_cells` would write."""
        return sum(map(len, self._unstored_cells.copy().values()))

    def fit_head(
        self, snapshot: Snapshot, db: Connection | None = None, may_load: bool = True
    ) -> FloatArray:
        """Return the weights for the background of `snapshot`.

        Without `db`, each tray is read in a short transaction, and closing the database cancels.
        Raise `DetectorUnavailable` if a tray's cells are not cached, and the detector network is
        unavailable or, without `may_load`, not loaded yet.
        """
        from plateful.detection import detection_head  # It imports SciPy.

        background, extractor, key = snapshot.background, snapshot.extractor, _get_key(snapshot)
        assert background
        database, known_cells = self._database, self._unstored_cells
        self._unstored_cells = unstored_cells = {
            (tray.digest, key): known_cells[tray.digest, key]
            for tray in background.training_trays
            if (tray.digest, key) in known_cells
        }

        def load_cells(tray: Tray) -> bytes:
            if cells := unstored_cells.get((tray.digest, key)):
                return cells
            if not db and database.closed_event.is_set():
                raise WrongState("the database was closed during the fit of the detection head")
            with nullcontext(db) if db else database.read_transaction() as reader:
                if cells := trays.get_cell_samples(reader, tray, key):
                    return cells
                jpeg = samples.read_jpeg(reader, database.verifier, tray.sample_id)
                fractions = [box.box for box in boxes.list_boxes(reader, tray.sample_id)]
            if not (may_load or extractor.detector.network):
                raise DetectorUnavailable("the detector is not loaded yet")
            network = extractor.detector.get_network()
            outputs = network.compute_outputs(decode_image(jpeg, TRAY_SIDE_PIXELS))
            cells = sample_training_cells(outputs, np.reshape(fractions, (-1, 4))).to_bytes()
            unstored_cells[tray.digest, key] = cells
            return cells

        examples = [
            (TrainingCells.from_bytes(load_cells(tray)), background.get_head_channels(tray))
            for tray in background.training_trays
        ]
        return detection_head.fit_head(examples, len(background.head_class_ids))

    def store_cells(self, db: Connection, snapshot: Snapshot, storage_budget: int) -> None:
        """Cache the new cells of the training trays, while they fit in `storage_budget`."""
        unstored_cells, self._unstored_cells, key = self._unstored_cells, {}, _get_key(snapshot)
        for tray in snapshot.background.training_trays if snapshot.background else []:
            cells = unstored_cells.get((tray.digest, key))
            if cells and measure_used_bytes(db) + len(cells) <= storage_budget:
                trays.put_cell_samples(db, tray, key, cells)


def _get_key(snapshot: Snapshot) -> str:
    return f"{HEAD_CACHE_VERSION} {snapshot.extractor.detector.cache_key}"
