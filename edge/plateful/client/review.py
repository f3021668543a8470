"""The client methods of the ReviewService."""

from collections.abc import Iterable, Iterator

from plateful.client.connection import Connection
from plateful.client.photos import LabelledBoxes, build_label_fields
from plateful.v1 import review_pb2 as pb
from plateful.v1.common_pb2 import Change
from plateful.v1.review_pb2_grpc import ReviewServiceStub


class ReviewCalls(Connection):
    """The review queue. `Client` documents `request_id`, `expected_revision` and `dry_run`."""

    @property
    def _review(self) -> ReviewServiceStub:
        return ReviewServiceStub(self._channel)

    def list_review_entries(self, cluster_id: int = 0) -> Iterator[pb.ReviewEntry]:
        """Yield the pending entries, or those of one cluster, oldest first."""
        request = pb.ListReviewEntriesRequest(cluster_id=cluster_id)
        return self._iterate_pages(self._review.ListReviewEntries, request, "entries")

    def get_review_image(self, entry_id: int) -> bytes:
        """Return a pending entry's image, as a JPEG."""
        request = pb.GetReviewImageRequest(entry_id=entry_id)
        return self._call_read_rpc(self._review.GetReviewImage, request).jpeg

    def accept_review_entries(
        self,
        entry_ids: Iterable[int],
        label: str | LabelledBoxes = "",
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Store the entries as samples, and return the change.

        `label` replaces their claims, and may be new. For one whole tray it can be a list of
        (label, box), in pixels of the entry's image.
        """
        request = pb.AcceptReviewEntriesRequest(
            entry_ids=entry_ids, request_id=request_id, **build_label_fields(label)
        )
        method = self._review.AcceptReviewEntries
        return self._submit_change(method, request, expected_revision, dry_run).change

    def reject_review_entries(
        self,
        entry_ids: Iterable[int],
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Remove the entries from the queue, and return the change."""
        request = pb.RejectReviewEntriesRequest(entry_ids=entry_ids, request_id=request_id)
        method = self._review.RejectReviewEntries
        return self._submit_change(method, request, expected_revision, dry_run).change
