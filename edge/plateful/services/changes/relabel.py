"""A Learn call that takes its images out of the other classes that they are samples of."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from plateful.domain import names
from plateful.services.changes.learn import LearnResult, LearnSamples
from plateful.services.learn_report import LearnReport
from plateful.storage import samples
from plateful.storage.transaction import Transaction


@dataclass
class RelabelResult(LearnResult):
    """What `RelabelSamples.apply` did."""

    moved_count: int = 0
    """The samples of other classes that were deleted."""


@dataclass(frozen=True)
class RelabelSamples(LearnSamples):
    """Adds each image that its class lacks, and deletes the image's samples in other classes."""

    only_new: bool = True
    restore_deleted: bool = True

    def apply(self, transaction: Transaction) -> LearnResult:
        result = RelabelResult(**vars(super().apply(transaction)))
        # A request may give one image several labels, and then keeps all of them.
        class_ids_by_sample: defaultdict[tuple[int, int], set[int | None]] = defaultdict(set)
        for sample in self.new_samples:
            class_id = self._resolve_class(transaction, sample, LearnResult())
            for stored_sample in samples.list_same_image_samples(transaction.db, sample):
                class_ids_by_sample[stored_sample].add(class_id)
        for (sample_id, stored_class_id), class_ids in class_ids_by_sample.items():
            if stored_class_id not in class_ids:
                transaction.set_value("sample", sample_id, "is_deleted", True)
                result.moved_count += 1
        return result

    def describe(self, result: LearnResult) -> str:
        clauses = [super().describe(result)]
        if moved_count := _get_moved_count(result):
            clauses.append(f"removed {names.format_count(moved_count, 'photo')} from other classes")
        return "; ".join(filter(None, clauses))

    def get_outcome(self, result: LearnResult) -> LearnReport:
        return replace(super().get_outcome(result), moved_count=_get_moved_count(result))

    def is_empty(self, result: LearnResult) -> bool:
        return super().is_empty(result) and not _get_moved_count(result)

    def get_fingerprint_fields(self) -> Iterable[object]:
        yield "move"
        yield from super().get_fingerprint_fields()


def _get_moved_count(result: LearnResult) -> int:
    assert isinstance(result, RelabelResult)
    return result.moved_count
