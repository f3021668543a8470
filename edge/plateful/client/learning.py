"""The client methods that add classes and samples, and export them.

The file formats are imported on first use, as they would add a tenth to every command's start-up.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from plateful.client.connection import Connection, RequestStream, generate_request_id
from plateful.client.operator import FilePath
from plateful.client.photos import (
    LabelledBoxes,
    PhotoSource,
    build_label_fields,
    get_source_name,
    to_photo_message,
)
from plateful.errors import BadPhoto
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import Attributes, Photo, PhotoError

if TYPE_CHECKING:
    from plateful.formats.export_trees import ExportSummary


class LearningCalls(Connection):
    """Teaching by photo or by name, and packs and export trees."""

    def learn(
        self,
        samples: Iterable[tuple[str | LabelledBoxes, PhotoSource]],
        *,
        request_id: str = "",
        skip_bad_photos: bool = False,
        move: bool = False,
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> pb.LearnResponse:
        """Add (label, image) pairs as one atomic change, and return its report.

        A list of (label, box) instead of a label annotates a tray, and must include every food
        item.

        An image that is a sample of another class gets a flag with `is_conflict`. With `move`, it
        is removed from that class instead, and no image is added to its class twice.

        The call is retried only if `samples` is a sequence, as an iterator can be consumed only
        once.
        """
        read_errors: dict[int, BadPhoto] = {}

        def generate_requests() -> Iterator[pb.LearnRequest]:
            for index, (label, source) in enumerate(samples):
                name = get_source_name(source)
                try:
                    photo = to_photo_message(source)
                except BadPhoto as error:
                    if not skip_bad_photos:
                        raise type(error)(f"{name or f'image {index}'}: {error}") from None
                    # An empty placeholder preserves the indices; the daemon skips it.
                    photo, read_errors[index] = Photo(), error
                yield pb.LearnRequest(photo=photo, name=name, **build_label_fields(label))

        options = self._build_change_options(expected_revision, dry_run)
        header = pb.LearnRequest(
            request_id=request_id, skip_bad_photos=skip_bad_photos, move=move, options=options
        )
        response = self._call_learn_rpc(
            header, generate_requests, can_retry=isinstance(samples, Sequence)
        )
        for skipped in response.skipped:
            if cause := read_errors.get(skipped.index):
                skipped.error.CopyFrom(PhotoError(reason=cause.reason(), message=str(cause)))
        return response

    def _call_learn_rpc(
        self,
        header: pb.LearnRequest,
        generate_samples: Callable[[], Iterator[pb.LearnRequest]],
        can_retry: bool,
    ) -> pb.LearnResponse:
        header.request_id = header.request_id or generate_request_id()

        def generate_requests() -> Iterator[pb.LearnRequest]:
            yield header
            yield from generate_samples()
            yield pb.LearnRequest(last=True)

        def attempt_learn() -> pb.LearnResponse:
            request_stream = RequestStream(generate_requests())
            with request_stream.reraise_source_error():
                response: pb.LearnResponse = self._attempt_change(
                    self._technician.Learn, request_stream
                )
                return response

        return self._call_with_retries(attempt_learn) if can_retry else attempt_learn()

    def teach_by_name(
        self,
        classes: Mapping[str, str] | Iterable[str | pb.AttributesUpdate],
        *,
        menu: str = "",
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> pb.TeachNamesResponse:
        """Make `classes` recognisable with no samples, and report which of them need photos.

        `classes` has labels or updates of attributes, or maps labels to descriptions. With a
        `menu`, that menu is set to them. If the device must first download the text encoder, the
        call waits, and logs the progress as warnings.
        """
        if isinstance(classes, Mapping):
            classes = [
                pb.AttributesUpdate(label=label, attributes=Attributes(description=description))
                for label, description in classes.items()
            ]
        updates = [
            pb.AttributesUpdate(label=entry) if isinstance(entry, str) else entry
            for entry in ([classes] if isinstance(classes, str) else classes)
        ]
        request = pb.TeachNamesRequest(classes=updates, menu=menu, request_id=request_id)
        return self._submit_change(self._technician.TeachNames, request, expected_revision, dry_run)

    def export_samples(self, labels: Sequence[str] = ()) -> Iterator[pb.LearnRequest]:
        """Yield the samples of `labels`, by default of all classes, as Learn requests."""
        request = pb.ExportSamplesRequest(labels=labels)
        return self._call_streaming_rpc(self._technician.ExportSamples, request)

    def export_pack(self, file: FilePath, labels: Sequence[str] = ()) -> dict[str, int]:
        """Write the classes `labels` to a pack, and return their sample count by label."""
        from plateful.formats import packs

        request = pb.ExportSamplesRequest(labels=labels, include_catalog=True)
        messages = self._call_streaming_rpc(self._technician.ExportSamples, request)
        return packs.write_pack(file, messages)

    def export_directories(
        self, directory: FilePath, labels: Sequence[str] = ()
    ) -> "ExportSummary":
        """Update this device's files of the classes `labels` in the export tree `directory`."""
        from plateful.formats import export_trees

        request = pb.ExportSamplesRequest(labels=labels, include_catalog=True)
        messages = self._call_streaming_rpc(self._technician.ExportSamples, request)
        return export_trees.update_tree(Path(directory), messages, bool(labels), self.target)

    def import_pack(
        self,
        file: FilePath,
        *,
        restore_deleted: bool = False,
        request_id: str = "",
        expected_revision: int | None = None,
        dry_run: bool = False,
    ) -> pb.LearnResponse:
        """Add a pack's new samples. If nothing is new, the response has no `change`.

        Samples that were deleted or moved on the device are skipped, unless `restore_deleted`.
        Where attributes differ, the device's are kept, and `differences` lists them.
        """
        from plateful.formats import packs

        options = self._build_change_options(expected_revision, dry_run)
        header = pb.LearnRequest(
            request_id=request_id, only_new=True, restore_deleted=restore_deleted, options=options
        )
        return self._call_learn_rpc(header, lambda: packs.read_pack(file), can_retry=True)
