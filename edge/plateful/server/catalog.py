"""The CatalogService."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import cast

import msgspec

from plateful import limits
from plateful.bundles import signing
from plateful.device.updater import Updater
from plateful.domain.catalog_manifest import (
    IndexedManifest,
    ManifestDelta,
    decode_json,
    encode_image_id,
)
from plateful.domain.changes import ChangeOptions
from plateful.domain.zero_shot import build_name_text
from plateful.errors import BadRequest, CannotUndo, SampleNotFound, StorageFull, Unsigned
from plateful.formats.catalog_files import open_catalog_file
from plateful.server import messages
from plateful.server.access import current_authorizer
from plateful.server.admission import RequestStream
from plateful.server.executors import Executors
from plateful.server.name_embedder import NameEmbedder
from plateful.server.uploads import receive_file
from plateful.services.change_runner import ChangeResult
from plateful.services.changes.undo import UndoChange
from plateful.services.name_report import get_name_warning
from plateful.services.sync.change import MissingImages, SyncChange
from plateful.storage import history, manifests, samples
from plateful.storage.manifests import CatalogReader, CatalogVersion
from plateful.storage.spool import SampleSpool
from plateful.storage.transaction import CATALOG_DIGEST, Transaction
from plateful.system.files import create_temporary_path
from plateful.v1 import catalog_pb2 as pb
from plateful.v1.catalog_pb2_grpc import CatalogServiceServicer

_APPLY_FILE_METHOD = "/plateful.v1.CatalogService/ApplyCatalogFile"
_MAX_DIFFERENCE_BYTES = limits.MAX_RESPONSE_LIST_BYTES // 2
"""Leaves room for the change's edits."""


class CatalogService(CatalogServiceServicer):
    """The handlers of the methods in catalog.proto, which documents them."""

    def __init__(self, updater: Updater, executors: Executors, name_embedder: NameEmbedder) -> None:
        self._updater, self._services = updater, updater.services
        self._database = updater.services.database
        self._executors, self._name_embedder = executors, name_embedder
        self._instance_id = str(uuid.uuid4())
        self._sync_lock = asyncio.Lock()

    async def GetManifest(
        self, request: pb.GetManifestRequest, context: object
    ) -> AsyncIterator[pb.GetManifestResponse]:
        def encode_manifest() -> bytes:
            with self._database.read_transaction() as db:
                return msgspec.json.encode(CatalogReader(db).build_full_manifest())

        encoded = await self._executors.export(encode_manifest)
        for start in range(0, len(encoded), limits.CHUNK_BYTES):
            chunk = encoded[start : start + limits.CHUNK_BYTES]
            yield pb.GetManifestResponse(data=chunk, instance_id=self._instance_id)

    async def GetManifestImage(
        self, request: pb.GetManifestImageRequest, context: object
    ) -> pb.GetManifestImageResponse:
        if not (jpeg := await self._executors.read(self._read_stored_image, request.sha256)):
            raise SampleNotFound(f"the image {request.sha256[:64]!r} is corrupt, or was purged")
        return pb.GetManifestImageResponse(jpeg=jpeg)

    async def GetCatalogIndex(
        self, request: pb.GetCatalogIndexRequest, context: object
    ) -> pb.GetCatalogIndexResponse:
        return await self._executors.read(self._build_index, request.digest)

    async def SyncCatalog(
        self, request_iterator: AsyncIterator[pb.SyncCatalogRequest], context: object
    ) -> pb.SyncCatalogResponse:
        requests = cast(RequestStream[pb.SyncCatalogRequest], request_iterator)
        header = request = await _read_request(requests)
        with requests.reserve_last_message(), closing(self._create_spool()) as spool:
            if header.version:
                current_authorizer.get()(_APPLY_FILE_METHOD)
                trusted_keys = await self._executors.read(self._updater.load_trusted_keys)
                signing.check_key_is_trusted(header.signing_key, trusted_keys)
            delta = await self._executors.read(decode_json, header.delta, ManifestDelta)
            while not request.last:
                if (request := await _read_request(requests)).jpeg:
                    with requests.reserve_last_message():
                        await self._spool_image(spool, request.jpeg)
            try:
                report = await self._apply_delta(delta, spool, header, header.version)
            except MissingImages as missing:
                return pb.SyncCatalogResponse(missing_images=map(encode_image_id, missing.digests))
        return pb.SyncCatalogResponse(report=report)

    async def ApplyCatalogFile(
        self, request_iterator: AsyncIterator[pb.ApplyCatalogFileRequest], context: object
    ) -> pb.ApplyCatalogFileResponse:
        updater, executors = self._updater, self._executors
        trusted_keys = await executors.read(updater.load_trusted_keys)
        with ExitStack() as stack:
            path = stack.enter_context(create_temporary_path(updater.data_directory.path))
            header = await receive_file(
                updater, executors, request_iterator, path, pb.ApplyCatalogFileRequest
            )
            await executors.export(signing.verify_signature, path, trusted_keys)
            catalog_file = await executors.export(stack.enter_context, open_catalog_file(path))
            if not catalog_file.version:
                raise Unsigned("the catalog file has no version; see `plateful catalog sign`")

            def compute_delta() -> ManifestDelta:
                index = self._build_index()
                source = IndexedManifest(catalog_file.manifest)
                return source.compute_delta(index.class_index, index.menu_index)

            delta = await executors.export(compute_delta)
            spool = stack.enter_context(closing(self._create_spool()))
            report = await self._apply_delta(
                delta, spool, header, catalog_file.version, catalog_file.read_image
            )
        return pb.ApplyCatalogFileResponse(report=report)

    async def RollBackCatalog(
        self, request: pb.RollBackCatalogRequest, context: object
    ) -> pb.RollBackCatalogResponse:
        def check_is_in_effect() -> bool:
            with self._database.read_transaction() as db:
                change = history.get_change(db, request.change_id)
            if change.kind != "sync":
                raise CannotUndo(f"change {change.id} is not a sync; see `plateful undo`")
            return not change.undone_by

        async with self._sync_lock:
            if not await self._executors.read(check_is_in_effect):
                return pb.RollBackCatalogResponse()
            undo = UndoChange(request.change_id)
            result = await self._name_embedder.apply_change(undo, ChangeOptions())
        return pb.RollBackCatalogResponse(change=messages.build_change_response(result).change)

    def _build_index(self, digest: str = "") -> pb.GetCatalogIndexResponse:
        with self._database.read_transaction() as db:
            reader = CatalogReader(db)
            synced = IndexedManifest(reader.build_synced_manifest())
            response = pb.GetCatalogIndexResponse(
                matches=digest == synced.digest == Transaction(db).get_value(*CATALOG_DIGEST),
                instance_id=self._instance_id,
                catalog_version=manifests.get_catalog_version(db).number,
            )
        if not response.matches:
            site_ids = (record.uuid for record in reader.list_site_classes())
            response.class_index, response.menu_index = synced.encode_index(site_ids)
        return response

    def _read_stored_image(self, digest: str) -> bytes | None:
        try:
            raw_digest = bytes.fromhex(digest)
        except ValueError:
            raise BadRequest(f"sha256={digest[:64]!r} is not hexadecimal") from None
        with self._database.read_transaction() as db:
            return samples.read_jpeg_by_digest(db, self._database.verifier, raw_digest)

    def _create_spool(self) -> SampleSpool:
        return SampleSpool(self._database.path.parent)

    async def _spool_image(self, spool: SampleSpool, jpeg: bytes) -> None:
        if len(spool) >= limits.MAX_LEARN_IMAGES:
            raise BadRequest(f"a sync has at most {limits.MAX_LEARN_IMAGES} images")
        spool.append(await self._executors.prepare(self._services.preparer.prepare_stored, jpeg))
        if spool.size_bytes > (budget := self._services.storage_budget):
            raise StorageFull(
                f"the catalog's new images alone exceed the storage budget of "
                f"{budget // limits.MIB} MiB; see --storage-mib"
            )

    async def _apply_delta(
        self,
        delta: ManifestDelta,
        spool: SampleSpool,
        options: pb.SyncCatalogRequest | pb.ApplyCatalogFileRequest,
        version: int,
        read_image: Callable[[str], bytes] | None = None,
    ) -> pb.SyncReport:
        """Run the sync. Raise `MissingImages` for those that are not spooled, stored or read."""
        change = SyncChange(delta, None if options.dry_run else spool, options.force, version)
        while True:  # A concurrent change can delete a sample between two attempts.
            try:
                result = await self._run_change(change, options.dry_run)
                break
            except MissingImages as missing:
                digests = missing.digests
            if not read_image and (
                absent := await self._executors.read(self._list_absent, digests)
            ):
                raise MissingImages(absent)
            for digest in digests:
                jpeg = await self._executors.read(read_image or self._read_stored_image, digest)
                if jpeg:
                    await self._spool_image(spool, jpeg)
        differences = (pb.CatalogDifference(**asdict(entry)) for entry in change.differences)
        return pb.SyncReport(
            change=messages.build_change_message(result.entry) if result.entry else None,
            digest=delta.digest,
            version=version,
            differences=messages.truncate_to_bytes(differences, _MAX_DIFFERENCE_BYTES),
            difference_count=len(change.differences),
            warnings=filter(None, [get_name_warning(self._services.recognizer.snapshot)]),
        )

    def _list_absent(self, digests: list[str]) -> list[str]:
        with self._database.read_transaction() as db:
            return [
                digest
                for digest in digests
                if not samples.read_jpeg_by_digest(
                    db, self._database.verifier, bytes.fromhex(digest)
                )
            ]

    async def _run_change(self, change: SyncChange, dry_run: bool) -> ChangeResult:
        def store_version() -> None:
            with self._database.write_transaction() as db:
                version = CatalogVersion(change.version, change.delta.digest)
                manifests.raise_catalog_version(db, version)

        embeddings = {
            build_name_text(entry.label, entry.attributes.description): entry.name_embedding
            for entry in change.delta.changed.classes
            if entry.name_embedding
        }
        async with self._sync_lock:
            options = ChangeOptions(dry_run=dry_run)
            result = await self._name_embedder.apply_change(change, options, embeddings)
            if change.version and not (result.entry or dry_run):  # An empty change is rolled back.
                await self._executors.change(store_version)
        return result


async def _read_request(requests: AsyncIterator[pb.SyncCatalogRequest]) -> pb.SyncCatalogRequest:
    if (request := await anext(requests, None)) is None:
        raise BadRequest("the stream ended without a message marked `last`; nothing was changed")
    return request
