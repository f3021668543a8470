"""Receives a Learn stream, and prepares its images while more arrive."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import cast

import msgspec

from plateful import limits
from plateful.domain import names
from plateful.domain.attributes import Attributes
from plateful.domain.changes import HistoryEntry
from plateful.domain.zero_shot import build_name_text, validate_name_embedding
from plateful.errors import BadInput, BadName, BadRequest, PlatefulError, StorageFull
from plateful.imaging.decode import ImageRegion
from plateful.server import failures, messages
from plateful.server.admission import RequestStream, Reservation
from plateful.server.executors import Executors
from plateful.server.name_embedder import NameEmbedder
from plateful.services.changes.learn import LearnSamples
from plateful.services.changes.relabel import RelabelSamples
from plateful.services.container import Services
from plateful.services.learn_report import LearnReport
from plateful.storage.samples import NewSample
from plateful.storage.spool import SampleSpool
from plateful.v1.technician_pb2 import LearnRequest, LearnResponse, SkippedPhoto

_MAX_LIST_BYTES = limits.MAX_RESPONSE_LIST_BYTES // 4
"""For each of the response's four lists."""
_MAX_ERROR_NAME_LENGTH = 200
"""How many trailing characters of an image's name an error message quotes."""
_PrepareResult = list[NewSample] | PlatefulError


def build_learn_response(
    entry: HistoryEntry | None, report: LearnReport, skipped: Sequence[SkippedPhoto] = ()
) -> LearnResponse:
    """Return the response of a Learn call, with its lists truncated."""
    full_response = LearnResponse(**msgspec.to_builtins(report))
    return LearnResponse(
        change=messages.build_change_message(entry) if entry else None,
        classes=messages.truncate_to_bytes(full_response.classes, _MAX_LIST_BYTES),
        flags=messages.truncate_to_bytes(full_response.flags, _MAX_LIST_BYTES),
        skipped=messages.truncate_to_bytes(skipped, _MAX_LIST_BYTES),
        differences=messages.truncate_to_bytes(full_response.differences, _MAX_LIST_BYTES),
        deleted_count=report.deleted_count,
        moved_count=report.moved_count,
        skipped_count=len(skipped),
    )


def _prepare_samples(
    services: Services, request: LearnRequest, attributes: Attributes | None
) -> list[NewSample]:
    """Return the samples of one message: its labelled image, or the boxes of its tray."""
    if request.HasField("tray") and (request.label or attributes):
        raise BadRequest("a request with a tray takes no label or attributes; label its boxes")
    image = messages.parse_image_source(request.photo)
    boxes = tuple(map(messages.parse_tray_box, request.boxes))
    if boxes and (request.HasField("tray") or isinstance(image, ImageRegion)):
        raise BadRequest("a request with boxes takes no tray, photo.box or photo.tighten")
    if request.HasField("tray"):
        return services.preparer.prepare_tray(
            messages.parse_tray(request.tray), request.name, image
        )
    sample = services.preparer.prepare_sample(
        request.label, request.name, image, attributes, boxes, is_exported=bool(request.class_id)
    )
    return [replace(sample, is_unreviewed=request.unreviewed)]


class LearnStreamHandler:
    """The state of one Learn call, from its first message to its commit."""

    def __init__(
        self, services: Services, executors: Executors, name_embedder: NameEmbedder
    ) -> None:
        self._services, self._executors = services, executors
        self._name_embedder, self._name_embeddings = name_embedder, dict[str, bytes]()
        self._spool = SampleSpool(services.database.path.parent)
        self._pending: deque[tuple[str, asyncio.Task[_PrepareResult], Reservation]] = deque()
        self._skipped: list[SkippedPhoto] = []
        self._collected_count = 0

    async def handle_stream(self, requests: AsyncIterator[LearnRequest]) -> LearnResponse:
        """Store the samples of `requests` as one change, and return the report."""
        try:
            options = await self._receive_samples(cast(RequestStream[LearnRequest], requests))
            entry, report = None, LearnReport()
            if self._spool:
                result = await self._name_embedder.apply_change(
                    RelabelSamples(self._spool)
                    if options.move
                    else LearnSamples(self._spool, options.only_new, options.restore_deleted),
                    messages.parse_change_options(options),
                    self._name_embeddings,
                )
                entry, report = result.entry, msgspec.json.decode(result.outcome, type=LearnReport)
            elif not self._skipped:
                raise BadRequest("the Learn stream has no images")
            return build_learn_response(entry, report, self._skipped)
        finally:
            while self._pending:
                self._pending.pop()[1].cancel()
            self._spool.close()

    async def _receive_samples(self, requests: RequestStream[LearnRequest]) -> LearnRequest:
        """Return the options of the first message, without its image."""
        options = None
        async for request in requests:
            options = options or LearnRequest(
                request_id=request.request_id,
                only_new=request.only_new,
                restore_deleted=request.restore_deleted,
                move=request.move,
                options=request.options,
                skip_bad_photos=request.skip_bad_photos,
            )
            if request.HasField("photo") or request.label or request.HasField("tray"):
                self._submit_request(request, requests.reserve_last_message())
            is_last = request.last
            del request  # Otherwise it lives until the next message arrives.
            while self._pending and (is_last or self._is_pipeline_full()):
                await self._collect_next_result(options.skip_bad_photos)
            if is_last:
                return options
        raise BadRequest("the stream ended without a message marked `last`; nothing was stored")

    def _submit_request(self, request: LearnRequest, reservation: Reservation) -> None:
        task = asyncio.create_task(self._prepare_request(request))
        task.add_done_callback(lambda _: reservation.release())
        self._pending.append((request.name[-limits.MAX_IMAGE_NAME_LENGTH :], task, reservation))

    def _is_pipeline_full(self) -> bool:
        """Return whether to stop reading, so that one stream cannot overload the daemon."""
        pending_bytes = sum(reservation.size for *_, reservation in self._pending)
        is_over_thread_count = len(self._pending) > self._executors.prepare.thread_count
        return is_over_thread_count or pending_bytes > limits.MAX_IMAGE_BYTES

    async def _prepare_request(self, request: LearnRequest) -> _PrepareResult:
        """Return an error instead of raising it: a failed task's traceback keeps `request`."""
        try:
            has_attributes = request.HasField("attributes")
            attributes = Attributes.from_message(request.attributes) if has_attributes else None
            if request.name_embedding:
                self._add_name_embedding(request)
            if (
                attributes
                and request.label
                and not (request.HasField("photo") or request.HasField("tray"))
            ):
                samples = [
                    NewSample(names.normalize_name(request.label), "", b"", b"", "", attributes)
                ]
            else:
                samples = await self._executors.prepare(
                    _prepare_samples, self._services, request, attributes
                )
            time = request.time.seconds if request.HasField("time") else None
            if not 0 <= (time or 0) <= limits.MAX_TIME_SECONDS:
                raise BadRequest(f"expected 0 <= time <= {limits.MAX_TIME_SECONDS} s, got {time}")
            source = messages.parse_sample_source(request.source)
            class_uuid = "" if request.HasField("tray") else request.class_id
            return [replace(s, class_uuid=class_uuid, time=time, source=source) for s in samples]
        except PlatefulError as error:
            failures.clear_tracebacks(error)
            return error

    def _add_name_embedding(self, request: LearnRequest) -> None:
        validate_name_embedding(request.name_embedding)
        if len(self._name_embeddings) >= limits.MAX_NAMED_CLASSES:
            raise BadRequest(
                f"a Learn stream has at most {limits.MAX_NAMED_CLASSES} name embeddings"
            )
        text = build_name_text(names.normalize_name(request.label), request.attributes.description)
        self._name_embeddings[text] = request.name_embedding

    async def _collect_next_result(self, skip_bad_images: bool) -> None:
        name, task, _ = self._pending.popleft()
        index, self._collected_count = self._collected_count, self._collected_count + 1
        if len(self._spool) + len(self._skipped) >= limits.MAX_LEARN_IMAGES:
            raise BadRequest(f"a Learn stream has at most {limits.MAX_LEARN_IMAGES} images")
        try:
            if isinstance(result := await task, PlatefulError):
                raise result
            for sample in result:
                self._spool.append(sample)
        except BadInput as error:
            if not skip_bad_images:
                if isinstance(error, BadName) and not name:
                    raise  # The message identifies the label, so it needs no image index.
                source = name[-_MAX_ERROR_NAME_LENGTH:] or f"image {index}"
                raise type(error)(f"{source}: {error}") from None
            self._skipped.append(
                SkippedPhoto(index=index, name=name, error=messages.build_image_error(error))
            )
        if self._spool.size_bytes > self._services.storage_budget:
            raise StorageFull(
                "the images of this Learn stream alone exceed the storage budget of "
                f"{self._services.storage_budget // limits.MIB} MiB; see --storage-mib"
            )
