"""A camera's state directory: its lock, and the bill of the tray that is on the counter."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from plateful.errors import FolderInUse, PlatefulError
from plateful.system import files
from plateful.v1.kiosk_pb2 import ClassifyItemsResponse

log = logging.getLogger(__name__)
_BILL_FILE_NAME = "open-bill.binpb"
"""The bill's revision in 4 bytes, then its response. It contains no image."""


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Create `directory` for its owner alone, and hold its lock."""
    with files.translate_write_errors(directory):
        files.create_directory(directory, 0o700)
        lock = files.try_lock_file(directory / "lock")
    if not lock:
        raise FolderInUse(
            f"another `plateful watch` uses {directory}; give this one another --name"
        )
    with lock:
        yield


def load_open_bill(directory: Path) -> tuple[int, ClassifyItemsResponse] | None:
    """Return the revision and response of the tray that had not left at the last shutdown."""
    with suppress(OSError, DecodeError):
        data = (directory / _BILL_FILE_NAME).read_bytes()
        response = ClassifyItemsResponse.FromString(data[4:])
        if response.items and response.transaction_id and response.width and response.height:
            return int.from_bytes(data[:4], "big"), response
    return None


def save_open_bill(directory: Path, bill: tuple[int, ClassifyItemsResponse] | None) -> None:
    """Store the current tray's revision and response, or None once it has left."""
    try:
        with files.write_file_atomically(directory / _BILL_FILE_NAME, 0o600) as file:
            file.write(bill[0].to_bytes(4, "big") + bill[1].SerializeToString() if bill else b"")
    except PlatefulError as error:
        log.warning("a restart may bill the current tray again: %s", error)
