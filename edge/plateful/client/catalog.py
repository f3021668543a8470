"""The client methods of the CatalogService. `plateful.fleet.sync` combines them into a sync."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from plateful.client.connection import Connection, RequestStream
from plateful.client.operator import FilePath, generate_upload_requests
from plateful.v1 import catalog_pb2 as pb
from plateful.v1.catalog_pb2_grpc import CatalogServiceStub
from plateful.v1.common_pb2 import Change

T = TypeVar("T")


class CatalogCalls(Connection):
    """Reading a device's catalog, and making it match another."""

    @property
    def _catalog(self) -> CatalogServiceStub:
        return CatalogServiceStub(self._channel)

    def get_manifest(self) -> pb.GetManifestResponse:
        """Return the device's whole manifest, as JSON in `data`."""
        method, request = self._catalog.GetManifest, pb.GetManifestRequest()
        chunks = self._call_with_retries(lambda: list(self._call_streaming_rpc(method, request)))
        data = b"".join(chunk.data for chunk in chunks)
        return pb.GetManifestResponse(data=data, instance_id=chunks[0].instance_id)

    def get_manifest_image(self, sha256: str) -> bytes:
        """Return the stored JPEG with this digest."""
        request = pb.GetManifestImageRequest(sha256=sha256)
        return self._call_read_rpc(self._catalog.GetManifestImage, request).jpeg

    def get_catalog_index(self, digest: str = "") -> pb.GetCatalogIndexResponse:
        """Return whether the device matches the catalog `digest` and, if not, its index."""
        request = pb.GetCatalogIndexRequest(digest=digest)
        return self._call_read_rpc(self._catalog.GetCatalogIndex, request)

    def send_catalog_delta(
        self, header: pb.SyncCatalogRequest, generate_images: Callable[[], Iterable[bytes]] = tuple
    ) -> pb.SyncCatalogResponse:
        """Send the delta in `header` with the images, and return the report or what is missing."""

        def generate_requests() -> Iterator[pb.SyncCatalogRequest]:
            yield header
            yield from (pb.SyncCatalogRequest(jpeg=jpeg) for jpeg in generate_images())
            yield pb.SyncCatalogRequest(last=True)

        response = self._upload_stream(self._catalog.SyncCatalog, generate_requests)
        return cast(pb.SyncCatalogResponse, response)

    def apply_catalog_file(
        self, file: FilePath, *, force: bool = False, dry_run: bool = False
    ) -> pb.SyncReport:
        """Upload a signed catalog file, which the device verifies and syncs to.

        `force` accepts one that withdraws most of the device's classes, but never an older one.
        """
        header = pb.ApplyCatalogFileRequest(force=force, dry_run=dry_run)
        response = self._upload_stream(
            self._catalog.ApplyCatalogFile, lambda: generate_upload_requests(file, header)
        )
        return cast(pb.SyncReport, response.report)

    def roll_back_catalog(self, change_id: int) -> Change | None:
        """Undo the sync `change_id`, and return the undo; None if it was already undone."""
        request = pb.RollBackCatalogRequest(change_id=change_id)
        response = self._call_write_rpc(self._catalog.RollBackCatalog, request)
        return response.change if response.HasField("change") else None

    def _upload_stream(self, method: Any, generate_requests: Callable[[], Iterator[T]]) -> Any:
        def attempt_upload() -> Any:
            requests = RequestStream(generate_requests())
            with requests.reraise_source_error():
                return self._attempt_change(method, requests)

        return self._call_with_retries(attempt_upload)
