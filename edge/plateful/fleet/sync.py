"""Makes one device match a `CatalogSource`, and transfers only the difference."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from plateful.client import Client
from plateful.errors import StaleRevision
from plateful.fleet.sources import CatalogSource
from plateful.v1.catalog_pb2 import SyncCatalogRequest, SyncReport

_MAX_ATTEMPTS = 5
"""An attempt can find missing images, or a concurrent edit of the device. A heuristic."""


@dataclass
class SyncResult:
    """A device's report, and the size of the messages that the sync exchanged with it."""

    report: SyncReport = field(default_factory=SyncReport)
    is_source: bool = False
    sent_images: int = 0
    sent_bytes: int = 0
    received_bytes: int = 0


def sync_device(
    client: Client, source: CatalogSource, *, force: bool = False, dry_run: bool = False
) -> SyncResult:
    """Sync the device of `client` as one change, unless it matches or is the source itself.

    `force` accepts a source that is empty, or withdraws most of the device's classes.
    """
    result = SyncResult(SyncReport(digest=source.digest, version=source.version))
    missing_digests: list[str] = []

    def generate_images() -> Iterator[bytes]:
        for jpeg in map(source.read_image, missing_digests):
            result.sent_images += 1
            result.sent_bytes += len(jpeg)
            yield jpeg

    for _ in range(_MAX_ATTEMPTS):
        # A file's version must be checked and recorded even if the content matches.
        index = client.get_catalog_index("" if source.version else source.digest)
        result.received_bytes += index.ByteSize()
        result.is_source = index.instance_id == source.instance_id
        if index.matches or result.is_source:
            return result
        header = SyncCatalogRequest(
            delta=msgspec.json.encode(source.compute_delta(index.class_index, index.menu_index)),
            force=force,
            dry_run=dry_run,
            version=source.version,
            signing_key=source.signing_key,
        )
        result.sent_bytes += header.ByteSize()
        try:
            response = client.send_catalog_delta(header, generate_images)
        except StaleRevision:
            continue
        result.received_bytes += response.ByteSize()
        if response.HasField("report"):
            result.report = response.report
            return result
        missing_digests += map(source.get_image_digest, response.missing_images)
    raise StaleRevision(
        f"the device's catalog was edited during each of {_MAX_ATTEMPTS} attempts; run it again"
    )
