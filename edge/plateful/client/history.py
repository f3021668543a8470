"""The client methods that list and undo changes."""

from collections.abc import Iterator

from plateful.client.connection import Connection
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Change

_HISTORY_PAGE_SIZE = 100
"""A heuristic. The daemon tests the undo of each listed change, and most callers read a few."""


class HistoryCalls(Connection):
    """The history of changes."""

    def history(self) -> Iterator[Change]:
        """Yield the changes, newest first."""
        request = pb.ListRequest(page_size=_HISTORY_PAGE_SIZE)
        return self._iterate_pages(self._technician.ListChanges, request, "changes")

    def get_request_outcome(self, request_id: str) -> pb.GetRequestOutcomeResponse:
        """Return what the call with `request_id` did. It has no `change` if it made none yet."""
        request = pb.GetRequestOutcomeRequest(request_id=request_id)
        return self._call_read_rpc(self._technician.GetRequestOutcome, request)

    def undo(
        self,
        change_id: int = 0,
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Revert change `change_id`.

        The default is the latest change in effect that is not a kiosk's correction and, where
        callers have certificates, is the caller's own.
        """
        request = pb.UndoRequest(change_id=change_id, request_id=request_id)
        return self._submit_change(
            self._technician.Undo, request, expected_revision, dry_run
        ).change
