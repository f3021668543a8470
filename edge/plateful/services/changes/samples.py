"""Changes to stored samples: move, delete and purge."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from plateful.domain import names
from plateful.domain.catalog import SampleFilter
from plateful.errors import BadRequest, CannotUndo, SampleNotFound
from plateful.services.changes.base import ChangeRequest
from plateful.storage import catalog, purge, samples
from plateful.storage.transaction import Transaction

_MAX_PURGED_LABELS = 200
"""A heuristic."""


@dataclass(frozen=True)
class MoveSamples(ChangeRequest[tuple[int, str]]):
    """Moves samples to another class, which is created if necessary. That counts as a review."""

    kind = "move"
    reverts_class_state = False
    sample_ids: Sequence[int]
    reference: str

    def apply(self, transaction: Transaction) -> tuple[int, str]:
        sample_ids = _require_samples(transaction, self.sample_ids)
        class_id = catalog.ensure_class(transaction, self.reference)
        for sample_id in sample_ids:
            transaction.set_value("sample", sample_id, "class", class_id)
            transaction.set_value("sample", sample_id, "is_unreviewed", False)
        return len(sample_ids), transaction.get_label(class_id)

    def describe(self, result: tuple[int, str]) -> str:
        return f"moved {names.format_count(result[0], 'sample')} to {result[1]!r}"


@dataclass(frozen=True)
class DeleteSamples(ChangeRequest[tuple[int, list[str]]]):
    """Removes the samples `sample_ids`, or else those that match `sample_filter`."""

    kind = "delete"
    reverts_class_state = False
    sample_ids: Sequence[int] = ()
    sample_filter: SampleFilter | None = None

    def apply(self, transaction: Transaction) -> tuple[int, list[str]]:
        sample_ids = self.sample_ids
        if self.sample_filter:
            if sample_ids or self.sample_filter == SampleFilter():
                raise BadRequest("expected either sample ids or a filter with a condition")
            sample_ids = [s.id for s in samples.list_samples(transaction.db, self.sample_filter)]
            if not sample_ids:
                raise SampleNotFound("no sample matches the filter")
        class_ids = []
        for sample_id in _require_samples(transaction, sample_ids):
            transaction.set_value("sample", sample_id, "is_deleted", True)
            class_ids.append(transaction.get_value("sample", sample_id, "class"))
        return len(class_ids), list(map(transaction.get_label, dict.fromkeys(class_ids)))

    def describe(self, result: tuple[int, list[str]]) -> str:
        count, labels = result
        return f"deleted {names.format_count(count, 'sample')} of {names.format_labels(labels)}"

    def get_fingerprint_fields(self) -> Iterable[object]:
        return filter(None, [self.sample_ids, self.sample_filter])


@dataclass(frozen=True)
class PurgeSamples(ChangeRequest[purge.PurgeResult]):
    """Erases one class, or else every removed sample and forgotten class, irreversibly."""

    kind = "purge"
    reference: str | None = None

    def apply(self, transaction: Transaction) -> purge.PurgeResult:
        if self.reference is None:
            return purge.purge_removed(transaction)
        return purge.purge_class(transaction, self.reference)

    def describe(self, result: purge.PurgeResult) -> str:
        summary = f"purged {names.format_count(result.sample_count, 'removed sample')}"
        if result.sample_labels:
            summary += f" of {_format_purged_labels(result.sample_labels)}"
        if result.forgotten_labels:
            summary += f"; the attributes of {_format_purged_labels(result.forgotten_labels)}"
        if result.label:
            count = names.format_count(result.sample_count, "sample")
            summary = f"purged {result.label!r} and its {count}"
        if result.review_entry_count:
            summary += f", and {result.review_entry_count} pending in the review queue"
        if sample_ids := {i for residual in result.residuals for i in residual.sample_ids}:
            count = names.format_count(len(sample_ids), "other sample")
            summary += f"; their image data remains in {count}"
        return summary

    @classmethod
    def revert(cls, transaction: Transaction, change_id: int) -> None:
        raise CannotUndo("a purge is irreversible")

    def get_outcome(self, result: purge.PurgeResult) -> list[purge.Residual]:
        return result.residuals

    def get_fingerprint_fields(self) -> Iterable[object]:
        return [] if self.reference is None else [self.reference]


def _format_purged_labels(labels: Sequence[str]) -> str:
    """Return more of `labels` than other summaries list, as a dry run is a purge's only preview."""
    text = ", ".join(map(repr, labels[:_MAX_PURGED_LABELS]))
    unlisted_count = len(labels) - _MAX_PURGED_LABELS
    return f"{text} and {unlisted_count} more" if unlisted_count > 0 else text


def _require_samples(transaction: Transaction, sample_ids: Sequence[int]) -> list[int]:
    """Return `sample_ids` without repeats, or raise if one is not in use."""
    if not sample_ids:
        raise BadRequest("expected at least one sample id, got 0")
    for sample_id in sample_ids:
        if not transaction.is_in_use(sample_id):
            raise SampleNotFound(f"there is no sample {sample_id}")
    return list(dict.fromkeys(sample_ids))
