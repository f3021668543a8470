"""Compares two releases by grouped cross-validation on the device's samples and trays.

Each fold refits every model without the held-out images, and classifies them by the rule that
serves. Both releases get the same folds. Images that either network was trained on stay in the
fits, as they do in service, but are never scored.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Set
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest

import numpy as np

from plateful.domain.arrays import BoolArray
from plateful.domain.catalog import Tray
from plateful.errors import DetectorUnavailable
from plateful.learning.charge_rates import ChargeComparison, Outcomes, compare_charges
from plateful.learning.gallery import FOLD_COUNT, ClassSamples, dequantize_embeddings
from plateful.recognition.bill import Bill, ReviewReason
from plateful.recognition.billing import compute_bill
from plateful.recognition.classification import ClassifyOptions, RequestClassifier
from plateful.recognition.snapshot import Snapshot
from plateful.services.gate.snapshots import get_product_labels, select_samples
from plateful.services.head_fitting import HeadFitter
from plateful.services.snapshot_builder import attach_classifiers
from plateful.storage import boxes, samples
from plateful.storage.database import Database
from plateful.system import scheduling

MAX_SCORED_SAMPLES, MAX_SCORED_TRAYS = 2048, 48
"""Heuristic bounds on the time. A tray costs each release a whole ClassifyItems call."""

_Score = tuple[bool, bool]
"""Whether a prediction is correct, and whether it is charged."""


def is_bill_charged(bill: Bill) -> bool:
    """Return whether `bill` needs no review, apart from a missing price, which no model causes."""
    return set(bill.totals.review_reasons) <= {ReviewReason.MISSING_PRICE}


@dataclass(frozen=True)
class _ScoredTray:
    tray: Tray
    crop_ids: list[int]


class CrossValidation:
    """The comparison of two snapshots that have the same samples and no models.

    The samples `trained_ids` are not scored. The attributes are complete once `run_folds` ends.
    """

    def __init__(
        self, database: Database, active: Snapshot, staged: Snapshot, trained_ids: Set[int]
    ) -> None:
        self._database, self._products = database, get_product_labels(active)
        self._snapshots = [replace(snapshot, default_menu="") for snapshot in (active, staged)]
        if _describe_model(active) == _describe_model(staged):
            del self._snapshots[1]
        # A poor network fails to group the images of a scene, so its own folds would leak.
        self._folds = {
            sample_id: fold
            for class_samples in filter(len, active.gallery)
            for sample_id, fold in zip(
                class_samples.sample_ids.tolist(), class_samples.folds.tolist(), strict=True
            )
        }
        ids_by_class = [
            [
                i
                for i in class_samples.sample_ids.tolist()
                if self._folds[i] >= 0 and i not in trained_ids
            ]
            for class_samples in active.gallery
        ]
        interleaved = filter(None, chain.from_iterable(zip_longest(*ids_by_class)))
        scored_ids = set(islice(interleaved, MAX_SCORED_SAMPLES))
        self._scored_classes = {
            sample_id: record
            for record, sample_ids in zip(active.classes, ids_by_class, strict=True)
            for sample_id in scored_ids.intersection(sample_ids)
        }
        self._trays = self._select_trays(active, trained_ids)
        self.trained_count = len(self._folds.keys() & trained_ids)
        self.items = compare_charges(_build_outcomes([]), _build_outcomes([]))
        self.bills: ChargeComparison | None = None

    def _select_trays(self, snapshot: Snapshot, trained_ids: Set[int]) -> list[_ScoredTray]:
        """Return the newest trays outside `trained_ids` whose boxes all have a class."""
        trays = {
            tray.image_digest: tray
            for tray in reversed(snapshot.background.trays if snapshot.background else [])
            if tray.class_ids and all(tray.class_ids) and tray.sample_id not in trained_ids
        }
        with self._database.read_transaction() as db:
            return [
                _ScoredTray(tray, [box.sample_id for box in boxes.list_boxes(db, tray.sample_id)])
                for tray in list(trays.values())[-MAX_SCORED_TRAYS:]
            ]

    def run_folds(self) -> Iterator[tuple[int, int]]:
        """Yield the completed and total step counts. A step is a fold or a tray of one release."""
        total_count = len(self._snapshots) * (FOLD_COUNT + len(self._trays))
        for done_count, _ in enumerate(self._run_steps(), 1):
            yield done_count, total_count

    def _run_steps(self) -> Iterator[None]:
        item_outcomes, bill_scores = [], []
        for snapshot in self._snapshots:
            item_outcomes.append((yield from self._score_items(snapshot)))
        labels = [record.label for record in self._scored_classes.values()]
        self.items = compare_charges(item_outcomes[0], item_outcomes[-1], labels)
        try:
            for snapshot in self._snapshots:
                bill_scores.append((yield from self._score_bills(snapshot)))
        except DetectorUnavailable:  # The status reports it, or else the release's checks do.
            return
        if tray_ids := sorted(bill_scores[0].keys() & bill_scores[-1].keys()):
            outcomes = [_build_outcomes([scores[i] for i in tray_ids]) for scores in bill_scores]
            self.bills = compare_charges(outcomes[0], outcomes[-1])

    def _score_items(self, snapshot: Snapshot) -> Generator[None, None, Outcomes]:
        """Score each sample without its fold, and again as an untaught item, without its class."""
        taught, untaught = dict[int, _Score](), dict[int, _Score]()
        class_ids = sorted({record.id for record in snapshot.classes})
        for fold in range(FOLD_COUNT):
            taught |= self._score_held_out_samples(
                snapshot, {i for i, f in self._folds.items() if f == fold}
            )
            if len(class_ids) > 1:
                indices = [snapshot.class_indices[i] for i in class_ids[fold::FOLD_COUNT]]
                sample_ids = {
                    i for index in indices for i in snapshot.gallery[index].sample_ids.tolist()
                }
                untaught |= self._score_held_out_samples(snapshot, sample_ids)
            yield
        # Another class of the same product is a correct charge, even for an untaught class.
        flags = [
            is_charged and not is_correct
            for _, (is_correct, is_charged) in sorted(untaught.items())
        ]
        outcomes = _build_outcomes([taught[sample_id] for sample_id in self._scored_classes])
        return replace(outcomes, is_untaught_charged=np.array(flags, bool))

    def _score_held_out_samples(
        self, snapshot: Snapshot, sample_ids: Set[int]
    ) -> dict[int, _Score]:
        if not (scored_ids := self._scored_classes.keys() & sample_ids):
            return {}
        classifier, scores = (
            RequestClassifier(_fit_without_samples(snapshot, sample_ids), ClassifyOptions()),
            {},
        )
        for record, class_samples in zip(snapshot.classes, snapshot.gallery, strict=True):
            for row, sample_id in enumerate(class_samples.sample_ids.tolist()):
                if sample_id in scored_ids:
                    embedding = dequantize_embeddings(class_samples.quantized_embeddings[row])
                    result = classifier.classify_embedding(embedding)
                    top_products = [self._products[top.id] for top, _ in result.candidates[:1]]
                    is_correct = top_products == [self._products[record.id]]
                    scores[sample_id] = is_correct, not result.unknown_reason
        return scores

    def _score_bills(self, snapshot: Snapshot) -> Generator[None, None, dict[int, _Score]]:
        """Score each tray without its fold's trays and crops. A deleted tray is omitted."""
        head_fitter, scores = HeadFitter(self._database), {}
        for held_out in filter(None, (self._trays[f::FOLD_COUNT] for f in range(FOLD_COUNT))):
            fitted = _fit_without_samples(
                snapshot, {i for scored in held_out for i in scored.crop_ids}
            )
            assert fitted.background
            held_out_digests = {scored.tray.image_digest for scored in held_out}
            head_trays = [
                (
                    tray.digest,
                    tuple(i if i in fitted.class_indices else None for i in tray.class_ids),
                )
                for tray in fitted.background.training_trays
                if tray.image_digest not in held_out_digests
            ]
            fitted = fitted.pin_head_trays(head_trays) or fitted
            if head_trays:
                fitted = replace(fitted, head_weights=head_fitter.fit_head(fitted))
            for tray in (scored.tray for scored in held_out):
                with self._database.read_transaction() as db:
                    jpeg = samples.read_jpeg_by_digest(
                        db, self._database.verifier, tray.image_digest
                    )
                if jpeg:
                    bill = scheduling.run_background_task(
                        compute_bill, fitted, jpeg, ClassifyOptions()
                    )
                    actual = [
                        top.id for item in bill.items for top, _ in item.result.candidates[:1]
                    ]
                    counts = [
                        Counter(self._products[i] for i in ids if i)
                        for ids in (actual, tray.class_ids)
                    ]
                    scores[tray.sample_id] = counts[0] == counts[1], is_bill_charged(bill)
                yield
        return scores


def _fit_without_samples(snapshot: Snapshot, sample_ids: Set[int]) -> Snapshot:
    """Return `snapshot` fitted without `sample_ids`. A class that loses all loses its name too."""

    def select_rows(class_samples: ClassSamples) -> BoolArray | None:
        mask = np.array([i not in sample_ids for i in class_samples.sample_ids.tolist()], bool)
        return mask if mask.any() or not len(mask) else None

    return attach_classifiers(select_samples(snapshot, select_rows), snapshot.revision)


def _describe_model(snapshot: Snapshot) -> tuple[object, ...]:
    """Return a value that is equal for two releases only if they predict alike."""
    return snapshot.extractor.cache_key, snapshot.settings, snapshot.extractor.detector


def _build_outcomes(scores: list[_Score]) -> Outcomes:
    is_correct, is_charged = np.array(scores, bool).reshape(-1, 2).T
    return Outcomes(is_correct, is_charged)
