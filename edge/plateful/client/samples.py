"""The client methods that list and edit samples."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from google.protobuf.timestamp_pb2 import Timestamp

from plateful.client.connection import Connection
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Change

SampleSource = Literal["taught", "corrected"]


class SampleCalls(Connection):
    """The stored samples."""

    def samples(
        self,
        label: str = "",
        *,
        since: datetime | None = None,
        before: datetime | None = None,
        actor: str = "",
        source: SampleSource | None = None,
    ) -> Iterator[pb.Sample]:
        """Yield the samples that meet every given condition, by default all.

        They were added at or after `since` and earlier than `before`; a naive datetime is local
        time. `actor` is the name of the caller that added them.
        """
        request = pb.ListSamplesRequest(
            label=label, filter=_build_sample_filter(label, since, before, actor, source)
        )
        return self._iterate_pages(self._technician.ListSamples, request, "samples")

    def sample_photo(self, sample_id: int) -> bytes:
        """Return a sample's image as JPEG."""
        request = pb.GetSamplePhotoRequest(sample_id=sample_id)
        return self._call_read_rpc(self._technician.GetSamplePhoto, request).encoded

    def move_samples(
        self,
        sample_ids: Sequence[int],
        label: str,
        *,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Move the samples to class `label`."""
        request = pb.MoveSamplesRequest(sample_ids=sample_ids, label=label, request_id=request_id)
        return self._submit_change(
            self._technician.MoveSamples, request, expected_revision, dry_run
        ).change

    def delete_samples(
        self,
        sample_ids: Sequence[int] = (),
        *,
        label: str = "",
        since: datetime | None = None,
        before: datetime | None = None,
        actor: str = "",
        source: SampleSource | None = None,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> Change:
        """Remove `sample_ids`, or else the samples that `samples` yields for the same conditions.

        Their images stay stored until `purge`.
        """
        sample_filter = _build_sample_filter(label, since, before, actor, source)
        request = pb.DeleteSamplesRequest(
            sample_ids=sample_ids, filter=sample_filter, request_id=request_id
        )
        return self._submit_change(
            self._technician.DeleteSamples, request, expected_revision, dry_run
        ).change

    def purge(
        self, *, request_id: str = "", expected_revision: int | None = None, dry_run: bool = False
    ) -> Change:
        """Irreversibly erase the images of all removed samples."""
        request = pb.PurgeRequest(request_id=request_id)
        return self._submit_change(
            self._technician.Purge, request, expected_revision, dry_run
        ).change


def _build_sample_filter(
    label: str,
    since: datetime | None,
    before: datetime | None,
    actor: str,
    source: SampleSource | None,
) -> pb.SampleFilter | None:
    """Return the filter message, or None if there is no condition."""
    sample_filter = pb.SampleFilter(
        label=label,
        since=_to_timestamp(since),
        before=_to_timestamp(before),
        actor=actor,
        source=pb.SampleSource.Value(f"SAMPLE_SOURCE_{(source or 'unspecified').upper()}"),
    )
    return sample_filter if sample_filter.ListFields() else None


def _to_timestamp(time: datetime | None) -> Timestamp | None:
    """Return `time` in whole seconds, which is the resolution of a sample's time."""
    return None if time is None else Timestamp(seconds=int(time.timestamp()))
