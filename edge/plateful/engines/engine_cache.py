"""The disk cache of compiled engines. A failure here causes a rebuild, never an exception.

Each file starts with a SHA-256 of its name and content, because the runtimes load files unchecked.
That detects corrupt and misnamed files; only the directory's permissions prevent tampering.
"""

import hashlib
import logging
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from plateful.errors import StorageFailed, StorageFull
from plateful.limits import CHUNK_BYTES
from plateful.system.files import write_file_atomically

log = logging.getLogger(__name__)

MAX_FILES_PER_KIND = 4
"""The LRU capacity for files with the same prefix and suffix, per network. A heuristic."""
DIGEST_BYTES = hashlib.sha256().digest_size


def compute_cache_key(*parts: object) -> str:
    """Return a digest of `parts`. It must stay stable: bundles name prebuilt plans by it."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _compute_digest(path: Path, chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


def _is_intact(path: Path, digest: bytes, chunks: Iterable[bytes]) -> bool:
    if not (is_intact := digest == _compute_digest(path, chunks)):
        log.warning("%s is corrupt, so it will be rebuilt", path)
    return is_intact


def map_cache_file(path: Path) -> mmap.mmap | None:
    """Return a private map of the file and mark it as used, or None if it is missing or corrupt.

    The content starts at `DIGEST_BYTES`. The map outlives the file's eviction or replacement.
    """
    with suppress(OSError):
        os.utime(path)
    try:
        with path.open("rb") as file:
            # Not through the map, where a bad sector would raise SIGBUS.
            if _is_intact(
                path, file.read(DIGEST_BYTES), iter(partial(file.read, CHUNK_BYTES), b"")
            ):
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except FileNotFoundError:
        pass
    except OSError as error:  # Log only text: see `tensorrt.diagnostics.format_error`.
        log.warning("Cannot read %s, so it will be rebuilt: %s", path, error.strerror)
    return None


def read_cache_file(path: Path) -> bytes:
    """Return the content of `map_cache_file`, or b"" if there is none."""
    mapping = map_cache_file(path)
    return mapping[DIGEST_BYTES:] if mapping else b""


def verify_cache_content(path: Path, stored: bytes) -> bytes:
    """Return `stored` without its digest, or b"" if the digest does not match."""
    digest, content = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return content if _is_intact(path, digest, [content]) else b""


def write_cache_file(path: Path, content: bytes, network_count: int = 1) -> None:
    """Write `content` atomically, and evict the least recently used files of the same kind."""
    with suppress(OSError):
        other_paths = set(path.parent.glob(f"{path.name.partition('-')[0]}-*{path.suffix}")) - {
            path
        }
        newest_first = sorted(other_paths, key=lambda file: -file.stat().st_mtime)
        for evicted_path in newest_first[MAX_FILES_PER_KIND * network_count - 1 :]:
            evicted_path.unlink()
    try:
        with write_file_atomically(path) as file:
            file.write(_compute_digest(path, [content]))
            file.write(content)
    except (StorageFull, StorageFailed) as error:
        log.warning("Cannot write %s, so it will be built again: %s", path.name, str(error))
