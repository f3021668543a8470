"""Changes to the review queue: a correction, and accepting or rejecting entries."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from plateful.domain import names
from plateful.domain.catalog import BACKGROUND_LABEL
from plateful.domain.review import CorrectionOutcome, QueueReason, ReviewContent, ReviewItem
from plateful.errors import CannotUndo, ReviewEntryNotFound, StorageFull
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.learn import (
    CorrectSamples,
    LearnResult,
    LearnSamples,
    resolve_corrected_class,
)
from plateful.services.review import images, policy
from plateful.services.review.corrections import Correction, Evidence
from plateful.services.review.queue import Relabelling, ReviewQueue
from plateful.storage import catalog, review_queue, samples
from plateful.storage.review_queue import NewEntry
from plateful.storage.samples import NewSample, StoredSample
from plateful.storage.transaction import Transaction

_REASON_PHRASES = {
    QueueReason.CONTRADICTS_PREDICTION: "contradicts a confident prediction",
    QueueReason.CONTRADICTS_SAMPLES: "contradicts a technician's samples",
    QueueReason.NOT_A_CANDIDATE: "is not a close candidate",
    QueueReason.TEACHES_BACKGROUND: "teaches background",
    QueueReason.CHANGES_BOXES: "differs from the detected boxes",
}


@dataclass(frozen=True)
class SubmitCorrection(ChangeRequest[tuple[CorrectionOutcome, str]]):
    """Applies a correction or queues it, and withdraws the earlier corrections of its image.

    A queued correction is a change too, so it has an id to undo, a retry and a dry run.
    """

    kind = "correction"
    correction: Correction
    queue: ReviewQueue
    decision_id: str = ""
    creates_classes: bool = False

    def apply(self, transaction: Transaction) -> tuple[CorrectionOutcome, str]:
        correction, evidence = self.correction, self.correction.evidence
        class_ids = [
            resolve_corrected_class(transaction, sample.label, self.creates_classes)
            for sample in correction.item_samples
        ]
        stored = _list_samples_of_image(transaction, correction.samples)
        is_replacement = _withdraw_corrections(
            transaction, correction.image_key, stored, is_reviewed=not evidence
        )
        selection: list[NewSample] | QueueReason = correction.samples
        if evidence:
            selection = self._select_samples(evidence, class_ids, stored, is_replacement)
        suffix = "; it replaces an earlier correction of the image" if is_replacement else ""
        class_uuids = tuple(catalog.get_uuid(transaction.db, i) for i in class_ids)
        outcome = CorrectionOutcome(is_replacement=is_replacement, class_uuids=class_uuids)
        if not isinstance(selection, QueueReason):
            request = CorrectSamples(selection, creates_classes=self.creates_classes)
            return outcome, request.describe(request.apply(transaction)) + suffix

        assert evidence
        content = self._build_content(transaction, evidence, class_ids)
        entry = NewEntry(selection, correction.image_key, content, evidence.image.jpeg)
        entry_id = review_queue.insert_entry(transaction.db, entry, transaction.change_id)
        if entry_id in self.queue.enforce_bounds(transaction.db):
            raise StorageFull(
                f"the image of {len(entry.jpeg)} bytes exceeds the review queue's limit of "
                f"{self.queue.bounds.max_bytes}; start the daemon with a larger --storage-mib"
            )
        labels = list(map(transaction.get_label, dict.fromkeys(class_ids)))
        claim = names.format_labels(labels) if labels else "an empty tray"
        summary = f"queued a correction to {claim} for review, as it {_REASON_PHRASES[selection]}"
        return replace(outcome, queue_reason=selection, entry_id=entry_id), summary + suffix

    def _select_samples(
        self,
        evidence: Evidence,
        class_ids: list[int],
        stored: list[StoredSample],
        is_replacement: bool,
    ) -> list[NewSample] | QueueReason:
        """Return the samples of a customer's correction that apply at once, or why it must wait.

        A tray's own sample is never among them, because it trains the detector.
        """
        item_samples, tray = self.correction.item_samples, self.correction.tray
        if not item_samples or any(map(_is_background, item_samples)):
            return QueueReason.TEACHES_BACKGROUND
        claims = {(_compute_digest(s), i) for s, i in zip(item_samples, class_ids, strict=True)}
        if any((s.digest, s.class_id) not in claims for s in stored if not s.is_unreviewed):
            return QueueReason.CONTRADICTS_SAMPLES
        if tray is None:
            assert evidence.result
            results = [evidence.result]
        else:
            bill_items = evidence.bill.items if evidence.bill else []
            indices = policy.match_boxes(tray.boxes, [item.box for item in bill_items])
            if indices is None:
                return QueueReason.CHANGES_BOXES
            results = [bill_items[index].result for index in indices]
        selected = []
        for sample, embedding, class_id, result in zip(
            item_samples, evidence.embeddings, class_ids, results, strict=True
        ):
            labelled_id = policy.get_labelled_class_id(result)
            # A replaced correction can be the cause of the prediction.
            if labelled_id not in (None, class_id) and not is_replacement:
                return QueueReason.CONTRADICTS_PREDICTION
            reason = policy.assess_claim(evidence.snapshot, evidence.options, embedding, class_id)
            if not reason:
                selected.append(replace(sample, is_unreviewed=True))
            elif labelled_id != class_id:
                return reason
        return selected or QueueReason.NOT_A_CANDIDATE

    def _build_content(
        self, transaction: Transaction, evidence: Evidence, class_ids: list[int]
    ) -> ReviewContent:
        tray, image = self.correction.tray, evidence.image
        boxes = [None] if tray is None else list(map(image.scale_box, tray.boxes))
        claimed = [
            ReviewItem(
                i,
                "0" if _is_background(s) else transaction.get_attributes(i).resolve_price().price,
                box,
            )
            for s, i, box in zip(self.correction.item_samples, class_ids, boxes, strict=True)
        ]
        predicted = image.build_predicted_items(evidence.bill) if evidence.bill else None
        if evidence.result:
            predicted = [images.build_predicted_item(evidence.result)]
        return ReviewContent(
            *image.size,
            predicted,
            claimed,
            is_tray=tray is not None,
            tighten=evidence.tighten,
            currency=evidence.snapshot.currency,
            decision_id=self.decision_id,
        )

    def describe(self, result: tuple[CorrectionOutcome, str]) -> str:
        return result[1]

    def get_outcome(self, result: tuple[CorrectionOutcome, str]) -> CorrectionOutcome:
        return result[0]

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        _check_entries_are_unresolved(transaction)
        LearnSamples.revert(transaction, change_id)

    def get_fingerprint_fields(self) -> Iterable[object]:
        yield from CorrectSamples(self.correction.samples).get_fingerprint_fields()
        if not self.correction.evidence:
            yield "reviewed"
        if self.decision_id:
            yield {"decision_id": self.decision_id}


@dataclass(frozen=True)
class AcceptEntries(ChangeRequest[LearnResult]):
    """Adds the samples of pending entries as a technician's. A new label creates a class."""

    kind = "accept"
    entry_ids: Sequence[int]
    relabelling: Relabelling
    new_samples: Iterable[NewSample]
    """From `ReviewQueue.prepare_samples`; iterated twice."""
    prepared_ids: Collection[int]
    """The entries that were pending when `new_samples` were prepared."""

    def apply(self, transaction: Transaction) -> LearnResult:
        _resolve_entries(transaction, self.entry_ids)
        if len(self.prepared_ids) < len(self.entry_ids):
            raise ReviewEntryNotFound("an entry was not pending when the call began; try again")
        for sample in self.new_samples:
            stored = _list_samples_of_image(transaction, [sample])
            _withdraw_corrections(transaction, sample.correction_key, stored, is_reviewed=True)
        return LearnSamples(self.new_samples).apply(transaction)

    def describe(self, result: LearnResult) -> str:
        return f"accepted {_format_entries(self.entry_ids)}: {LearnSamples(()).describe(result)}"

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        SubmitCorrection.revert(transaction, change_id)

    def get_fingerprint_fields(self) -> Iterable[object]:
        tray = self.relabelling.tray
        return self.entry_ids, self.relabelling.label, None if tray is None else list(tray)


@dataclass(frozen=True)
class RejectEntries(ChangeRequest[None]):
    """Removes pending entries from the queue, and learns nothing from them."""

    kind = "reject"
    entry_ids: Sequence[int]

    def apply(self, transaction: Transaction) -> None:
        _resolve_entries(transaction, self.entry_ids)

    def describe(self, result: None) -> str:
        return f"rejected {_format_entries(self.entry_ids)}"

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        _check_entries_are_unresolved(transaction)
        original_id = min(transaction.toggled_changes)
        if not review_queue.list_change_entries(transaction.db, original_id, has_queued=False):
            raise CannotUndo("its entries were erased")


def _is_background(sample: NewSample) -> bool:
    return names.compute_name_key(sample.label) == BACKGROUND_LABEL


def _compute_digest(sample: NewSample) -> bytes:
    return hashlib.sha256(sample.jpeg).digest()


def _format_entries(entry_ids: Sequence[int]) -> str:
    return f"{len(entry_ids)} review entries" if entry_ids[1:] else f"review entry {entry_ids[0]}"


def _list_samples_of_image(
    transaction: Transaction, new_samples: list[NewSample]
) -> list[StoredSample]:
    digests = list(map(_compute_digest, new_samples))
    return samples.list_samples_of_image(transaction.db, new_samples[0].correction_key, digests)


def _withdraw_corrections(
    transaction: Transaction, image_key: bytes, stored: list[StoredSample], is_reviewed: bool
) -> bool:
    """Resolve an image's pending entries, and delete the samples of its earlier corrections.

    Only a reviewed correction deletes a reviewed one. Return whether there was a correction.
    """
    db = transaction.db
    entries = review_queue.list_entries_of_image(db, image_key)
    review_queue.resolve_entries(db, [entry.id for entry in entries], transaction.change_id)
    replaced = [s for s in stored if s.is_unreviewed or (is_reviewed and s.is_correction)]
    for sample in replaced:
        transaction.set_value("sample", sample.id, "is_deleted", True)
    return bool(replaced) or any(entry.change_id for entry in entries)


def _resolve_entries(transaction: Transaction, entry_ids: Sequence[int]) -> None:
    """Resolve the entries, or raise `ReviewEntryNotFound` if one is not pending."""
    for entry_id in entry_ids:
        review_queue.require_entry(transaction.db, entry_id)
    review_queue.resolve_entries(transaction.db, entry_ids, transaction.change_id)


def _check_entries_are_unresolved(transaction: Transaction) -> None:
    """Raise `CannotUndo` if another change has resolved an entry that this undo would affect."""
    original_id = min(transaction.toggled_changes)
    is_redo = transaction.toggled_changes[original_id]
    entries = review_queue.list_change_entries(transaction.db, original_id, has_queued=not is_redo)
    for entry_id, resolver_id in entries.items():
        if resolver_id:
            raise CannotUndo(f"change {resolver_id} has resolved review entry {entry_id} since")
