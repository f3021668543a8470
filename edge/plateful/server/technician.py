"""The Technician service."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from operator import attrgetter
from sqlite3 import Connection
from typing import Any, TypeVar

import msgspec

from plateful import limits
from plateful.domain import names
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import AttributesUpdate
from plateful.errors import BadRequest
from plateful.server import messages, paging
from plateful.server.executors import Executors
from plateful.server.export_stream import generate_export
from plateful.server.learn_stream import LearnStreamHandler, build_learn_response
from plateful.server.name_embedder import NameEmbedder
from plateful.services.change_runner import ChangeResult
from plateful.services.changes.base import ChangeRequest
from plateful.services.changes.classes import (
    CreateClass,
    ForgetClass,
    MergeClass,
    RenameClass,
    UpdateAttributes,
)
from plateful.services.changes.menus import DeleteMenu, SetDefaultMenu, SetMenu, UpdateMenu
from plateful.services.changes.samples import DeleteSamples, MoveSamples, PurgeSamples
from plateful.services.changes.undo import UndoChange, build_history_entry
from plateful.services.changes.zero_shot import TeachNames
from plateful.services.container import Services
from plateful.services.learn_report import LearnReport
from plateful.services.name_report import get_name_status
from plateful.storage import history, samples
from plateful.v1 import technician_pb2 as pb
from plateful.v1.common_pb2 import ChangeResponse, Photo
from plateful.v1.technician_pb2_grpc import TechnicianServicer

T = TypeVar("T")


class TechnicianService(TechnicianServicer):
    """The handlers of the methods in technician.proto, which documents them."""

    def __init__(
        self,
        services: Services,
        executors: Executors,
        device_name: str,
        name_embedder: NameEmbedder,
    ) -> None:
        self._name_embedder = name_embedder
        self._device_name = device_name
        self._services, self._executors = services, executors

    async def _run_change(self, change: ChangeRequest[Any], request: Any) -> ChangeResult:
        return await self._name_embedder.apply_change(
            change, messages.parse_change_options(request)
        )

    async def _apply_change(self, change: ChangeRequest[Any], request: Any) -> ChangeResponse:
        return messages.build_change_response(await self._run_change(change, request))

    async def _run_query(self, query: Callable[[Connection], T]) -> tuple[T, int]:
        """Return the result of `query`, and the revision that it read."""

        def run_transaction() -> tuple[T, int]:
            with self._services.database.read_transaction() as db:
                return query(db), history.get_revision(db)

        return await self._executors.read(run_transaction)

    async def Learn(
        self, request_iterator: AsyncIterator[pb.LearnRequest], context: object
    ) -> pb.LearnResponse:
        handler = LearnStreamHandler(self._services, self._executors, self._name_embedder)
        return await handler.handle_stream(request_iterator)

    async def TeachNames(
        self, request: pb.TeachNamesRequest, context: object
    ) -> pb.TeachNamesResponse:
        change = TeachNames(_parse_updates(request.classes), request.menu)
        result = await self._run_change(change, request)
        return pb.TeachNamesResponse(
            change=messages.build_change_response(result).change,
            classes=messages.truncate_to_bytes(
                pb.NameReport(**report) for report in msgspec.json.decode(result.outcome)
            ),
        )

    async def ListClasses(self, request: pb.ListRequest, context: object) -> pb.ListClassesResponse:
        snapshot = self._services.recognizer.snapshot
        class_samples = {record.id: entry for record, entry in snapshot.classes_with_background}
        records = [
            r
            for r in snapshot.catalog
            if r.sample_count or r.attributes.by_name or request.include_empty
        ]
        classes, token = paging.get_class_page(
            request,
            records,
            lambda record: pb.Class(
                id=record.uuid,
                label=record.label,
                samples=record.sample_count,
                attributes=record.attributes.to_message(),
                first_sample_id=record.sample_count
                and int(class_samples[record.id].sample_ids.min()),
                origin=record.origin,
                name_status=pb.NameStatus.Value(get_name_status(snapshot, record)),
            ),
        )
        return pb.ListClassesResponse(
            classes=classes, next_page_token=token, revision=snapshot.revision
        )

    async def CreateClass(
        self, request: pb.CreateClassRequest, context: object
    ) -> pb.CreateClassResponse:
        attributes = Attributes.from_message(request.attributes)
        return pb.CreateClassResponse(
            change=(
                await self._apply_change(CreateClass(request.label, attributes), request)
            ).change
        )

    async def RenameClass(self, request: pb.RenameClassRequest, context: object) -> ChangeResponse:
        return await self._apply_change(RenameClass(request.label, request.new_label), request)

    async def MergeClass(self, request: pb.MergeClassRequest, context: object) -> ChangeResponse:
        return await self._apply_change(
            MergeClass(request.label, request.into, request.force), request
        )

    async def ForgetClass(self, request: pb.ForgetClassRequest, context: object) -> ChangeResponse:
        change = PurgeSamples(request.label) if request.purge else ForgetClass(request.label)
        return await self._apply_change(change, request)

    async def UpdateAttributes(
        self, request: pb.UpdateAttributesRequest, context: object
    ) -> pb.UpdateAttributesResponse:
        result = await self._run_change(UpdateAttributes(_parse_updates(request.updates)), request)
        untaught = msgspec.json.decode(result.outcome or b"[]", type=list[str])
        return pb.UpdateAttributesResponse(
            change=messages.build_change_response(result).change,
            untaught=messages.truncate_to_bytes(untaught),
        )

    async def ListSamples(
        self, request: pb.ListSamplesRequest, context: object
    ) -> pb.ListSamplesResponse:
        sample_filter = messages.parse_sample_filter(request.filter, request.label)
        after_id, count = paging.parse_page_token(request), paging.get_page_size(request) + 1
        remaining, revision = await self._run_query(
            lambda db: samples.list_samples(db, sample_filter, after_id, count)
        )
        page, token = paging.get_page(
            request, remaining, messages.build_sample_message, lambda sample: str(sample.id)
        )
        return pb.ListSamplesResponse(samples=page, next_page_token=token, revision=revision)

    async def GetSamplePhoto(self, request: pb.GetSamplePhotoRequest, context: object) -> Photo:
        verifier = self._services.database.verifier
        jpeg, _ = await self._run_query(
            lambda db: samples.read_jpeg(db, verifier, request.sample_id)
        )
        return Photo(encoded=jpeg)

    async def ExportSamples(
        self, request: pb.ExportSamplesRequest, context: object
    ) -> AsyncIterator[pb.LearnRequest]:
        _check_item_count(request.labels)
        generator = generate_export(self._services.database, request, self._device_name)
        async with aclosing(self._executors.export.run_generator(generator)) as requests:
            async for sample in requests:
                yield sample

    async def MoveSamples(self, request: pb.MoveSamplesRequest, context: object) -> ChangeResponse:
        _check_item_count(request.sample_ids)
        return await self._apply_change(
            MoveSamples(list(request.sample_ids), request.label), request
        )

    async def DeleteSamples(
        self, request: pb.DeleteSamplesRequest, context: object
    ) -> ChangeResponse:
        _check_item_count(request.sample_ids)
        sample_filter = (
            messages.parse_sample_filter(request.filter) if request.HasField("filter") else None
        )
        return await self._apply_change(
            DeleteSamples(list(request.sample_ids), sample_filter), request
        )

    async def ListMenus(self, request: pb.ListRequest, context: object) -> pb.ListMenusResponse:
        snapshot = self._services.recognizer.snapshot
        records = {record.id: record for record in snapshot.catalog}
        menus, token = paging.get_page(
            request,
            [menu for key, menu in snapshot.menus.items() if key > request.page_token],
            lambda menu: pb.Menu(
                name=menu.name,
                labels=[records[class_id].label for class_id in menu.class_ids],
                class_ids=[records[class_id].uuid for class_id in menu.class_ids],
                is_default=menu.name == snapshot.default_menu,
            ),
            attrgetter("key"),
        )
        return pb.ListMenusResponse(menus=menus, next_page_token=token, revision=snapshot.revision)

    async def SetMenu(self, request: pb.SetMenuRequest, context: object) -> ChangeResponse:
        _check_item_count(references := request.menu.labels or request.menu.class_ids)
        return await self._apply_change(SetMenu(request.menu.name, list(references)), request)

    async def UpdateMenu(
        self, request: pb.UpdateMenuRequest, context: object
    ) -> pb.UpdateMenuResponse:
        _check_item_count(request.add)
        _check_item_count(request.remove)
        change = UpdateMenu(request.name, list(request.add), list(request.remove))
        return pb.UpdateMenuResponse(change=(await self._apply_change(change, request)).change)

    async def DeleteMenu(self, request: pb.DeleteMenuRequest, context: object) -> ChangeResponse:
        return await self._apply_change(DeleteMenu(request.name), request)

    async def SetDefaultMenu(
        self, request: pb.SetDefaultMenuRequest, context: object
    ) -> pb.SetDefaultMenuResponse:
        response = await self._apply_change(SetDefaultMenu(request.name), request)
        return pb.SetDefaultMenuResponse(change=response.change)

    async def ListChanges(self, request: pb.ListRequest, context: object) -> pb.ListChangesResponse:
        before_id, count = paging.parse_page_token(request), paging.get_page_size(request) + 1
        (changes, token), revision = await self._run_query(
            lambda db: paging.get_page(
                request,
                history.list_changes(db, before_id, count),
                lambda change: messages.build_change_message(build_history_entry(db, change)),
                lambda change: str(change.id),
            )
        )
        return pb.ListChangesResponse(changes=changes, next_page_token=token, revision=revision)

    async def GetRequestOutcome(
        self, request: pb.GetRequestOutcomeRequest, context: object
    ) -> pb.GetRequestOutcomeResponse:
        names.normalize_name(request.request_id, "request id")
        response, _ = await self._run_query(lambda db: _build_outcome(db, request.request_id))
        return response

    async def Undo(self, request: pb.UndoRequest, context: object) -> ChangeResponse:
        return await self._apply_change(UndoChange(request.change_id), request)

    async def Purge(self, request: pb.PurgeRequest, context: object) -> ChangeResponse:
        return await self._apply_change(PurgeSamples(), request)


def _build_outcome(db: Connection, request_id: str) -> pb.GetRequestOutcomeResponse:
    if not (stored := history.find_outcome(db, request_id)):
        return pb.GetRequestOutcomeResponse()
    change, outcome = stored
    entry, learn_response = build_history_entry(db, change), None
    if change.kind == "lesson":
        report = msgspec.json.decode(outcome or b"{}", type=LearnReport)
        learn_response = build_learn_response(entry, report)
    added_count, active_count = samples.count_added_samples(db, change.id)
    return pb.GetRequestOutcomeResponse(
        change=messages.build_change_message(entry),
        learn=learn_response,
        added_sample_count=added_count,
        active_sample_count=active_count,
    )


def _parse_updates(updates: Sequence[pb.AttributesUpdate]) -> list[AttributesUpdate]:
    _check_item_count(updates)
    return [
        AttributesUpdate(
            update.label, Attributes.from_message(update.attributes), tuple(update.fields)
        )
        for update in updates
    ]


def _check_item_count(items: Sequence[object]) -> None:
    if len(items) > limits.MAX_REQUEST_ITEMS:
        raise BadRequest(
            f"a request lists at most {limits.MAX_REQUEST_ITEMS} classes or samples, "
            f"got {len(items)}"
        )
