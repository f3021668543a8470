"""Atomic, durable file writes, and file locks that are released when a process dies."""

import errno
import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from plateful.errors import FileExists, StorageFailed, StorageFull

TEMPORARY_FILE_PATTERN = ".*.draft"
"""The glob of temporary files. A crash leaves them on disk, so the suffix must not change."""
_HASH_BLOCK_BYTES = 1 << 20


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk with fsync."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_directory(directory: Path, mode: int = 0o777) -> None:
    """Durably create `directory` and its missing parents, all with `mode`."""
    if not directory.is_dir():
        create_directory(directory.parent, mode)
        directory.mkdir(mode, exist_ok=True)
        sync_directory(directory.parent)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to `StorageFull` or `StorageFailed`, with `path` in the message."""
    try:
        yield
    except OSError as error:
        error_type = StorageFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageFailed
        raise error_type(f"cannot write to {path}: {error.strerror}") from error


@contextmanager
def create_temporary_path(directory: Path, directory_mode: int = 0o777) -> Iterator[Path]:
    """Yield an unused temporary path in `directory`; unlink it on exit."""
    create_directory(directory, directory_mode)
    temporary_path = directory / TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8))
    try:
        yield temporary_path
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def replace_file_durably(temporary_path: Path, path: Path) -> None:
    """Rename the complete file `temporary_path` to `path`, and flush both file and directory."""
    with temporary_path.open("rb") as file:
        os.fsync(file.fileno())
    temporary_path.replace(path)
    sync_directory(path.parent)


@contextmanager
def write_file_atomically(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Yield a file that atomically replaces `path` if the block succeeds.

    If `mode` is owner-only, so are the directories that this creates.
    """
    with (
        translate_write_errors(path),
        create_temporary_path(path.parent, 0o777 if mode & 0o077 else 0o700) as temporary_path,
    ):
        temporary_path.touch(mode, exist_ok=False)
        with temporary_path.open("r+b") as file:
            yield file
        replace_file_durably(temporary_path, path)


def create_new_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Write `content` to `path`, or raise `FileExists`. For keys, which are never overwritten."""
    if path.exists():
        raise FileExists(f"{path} already exists and was not overwritten; choose another name")
    with write_file_atomically(path, mode) as file:
        file.write(content)


def compute_file_sha256(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait for an exclusive lock on `directory`, and hold it until exit."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def try_lock_file(path: Path) -> IO[bytes] | None:
    """Return an open file that holds an exclusive lock until closed, or None if already locked."""
    # O_RDONLY, so that a file on a read-only file system can be locked too.
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600), "rb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file
