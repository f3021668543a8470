"""Receives a file that a client streams in chunks."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import TypeVar

from plateful import limits
from plateful.device.updater import Updater
from plateful.errors import BadRequest, BundleTooLarge, StorageFull
from plateful.server import admission
from plateful.server.executors import Executors
from plateful.server.status import RESERVED_DISK_BYTES, get_free_disk_bytes
from plateful.system.files import translate_write_errors
from plateful.v1.catalog_pb2 import ApplyCatalogFileRequest
from plateful.v1.operator_pb2 import StageRequest

M = TypeVar("M", StageRequest, ApplyCatalogFileRequest)


async def receive_file(
    updater: Updater,
    executors: Executors,
    requests: AsyncIterator[M],
    path: Path,
    request_type: type[M],
) -> M:
    """Write the upload to `path`, and return its first message without the data."""
    request: M | None
    request = await anext(requests, None) or request_type()
    options = {field.name: value for field, value in request.ListFields() if field.name != "data"}
    size = request.size
    if size > limits.MAX_BUNDLE_BYTES:
        raise BundleTooLarge(
            f"a bundle or a catalog file is at most {limits.MAX_BUNDLE_BYTES // limits.MIB} MiB, "
            f"got size={size}"
        )
    if size + RESERVED_DISK_BYTES > get_free_disk_bytes(updater):
        raise StorageFull(f"the device's disk has no space for {size / 1e6:.0f} MB more")
    with translate_write_errors(path.parent), path.open("xb") as file:
        while request is not None and file.tell() + len(request.data) <= size:
            chunk, request = request.data, None
            with admission.default_budget.reserve(len(chunk)):
                await executors.read(file.write, chunk)
            del chunk  # An idle stream holds no chunk.
            request = await anext(requests, None)
        if request is not None or file.tell() != size:
            raise BadRequest(f"the stream's length differs from its declared size={size}")
    return request_type(**options)
