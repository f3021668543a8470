"""The container format of bundles, packs and backups: a ZIP file with a manifest.

The manifest has the file's kind, its format version and the SHA-256 of every other member. Nothing
is extracted to disk, and each member is verified when it is read.
"""

import hashlib
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Generic, TypeVar

import msgspec

from plateful import limits
from plateful.errors import BadInput, NewerFormat

ManifestT = TypeVar("ManifestT")
_MANIFEST_NAME = "manifest.json"
_MEMBER_NAME_PATTERN = re.compile(r"([a-z_]+/)?\w[\w.-]*", re.ASCII)
_READ_ERRORS = (
    *(OSError, EOFError, KeyError, ValueError, RuntimeError, OverflowError),
    *(struct.error, zlib.error, zipfile.BadZipFile, msgspec.MsgspecError, BadInput),
)


@dataclass(frozen=True)
class _ManifestHeader:
    """The manifest keys that every version of every format has."""

    kind: str
    format: int


@dataclass(frozen=True)
class _ManifestDigests:
    """The manifest key with the hex digest of each member, by name."""

    sha256: dict[str, str]


@dataclass(frozen=True)
class ArchiveFormat(Generic[ManifestT]):
    """One kind of archive, with the latest format version that this release reads and writes."""

    kind: str
    version: int
    manifest_type: type[ManifestT]
    error_type: type[BadInput]

    @contextmanager
    def translate_errors(self, path: Path) -> Iterator[None]:
        """Re-raise I/O and parse errors from the block as `error_type`, with `path`."""
        try:
            yield
        except self.error_type:
            raise
        except _READ_ERRORS as error:
            cause = getattr(error, "strerror", None) or error
            raise self.error_type(f"{path} is not a usable {self.kind}: {cause}") from None

    @contextmanager
    def open_reader(self, path: Path) -> Iterator["ArchiveReader[ManifestT]"]:
        """Yield a reader of the archive at `path`, with its manifest parsed."""
        with self.translate_errors(path):
            archive = zipfile.ZipFile(path)
        with archive:
            with self.translate_errors(path):
                reader = ArchiveReader(self, path, archive)
            yield reader


class ArchiveReader(Generic[ManifestT]):
    """An open archive whose kind, format version and member names are validated."""

    def __init__(
        self, archive_format: ArchiveFormat[ManifestT], path: Path, archive: zipfile.ZipFile
    ) -> None:
        self._format, self._path, self._archive = archive_format, path, archive
        manifest_json = self._read_unverified(_MANIFEST_NAME, limits.MAX_MANIFEST_BYTES)
        header = msgspec.json.decode(manifest_json, type=_ManifestHeader)
        if header.kind != archive_format.kind:
            raise ValueError(f"it is a {header.kind[:30]}")
        if header.format > archive_format.version:
            raise NewerFormat(
                f"{path} is in {archive_format.kind} format {header.format}; "
                "upgrade Plateful to read it"
            )
        self.manifest = msgspec.json.decode(manifest_json, type=archive_format.manifest_type)
        self.digests = msgspec.json.decode(manifest_json, type=_ManifestDigests).sha256
        for name in [*archive.namelist(), *self.digests]:
            if not _MEMBER_NAME_PATTERN.fullmatch(name) or not (
                name in self.digests or name == _MANIFEST_NAME
            ):
                raise ValueError(
                    f"the member {name[:60]!r} does not belong in it: its name is invalid or "
                    "is not in the manifest"
                )

    def read_member(self, name: str, max_bytes: int = limits.MAX_BUNDLE_BYTES) -> bytes:
        """Return the content of member `name`, verified against its SHA-256."""
        with self._format.translate_errors(self._path):
            data = self._read_unverified(name, max_bytes)
            self._check_digest(name, hashlib.sha256(data).hexdigest())
            return data

    def verify_member(self, name: str) -> None:
        """Verify member `name` against its SHA-256, without holding it in memory."""
        with (
            self._format.translate_errors(self._path),
            self._open_member(name, limits.MAX_BUNDLE_BYTES) as member,
        ):
            digest = hashlib.sha256()
            while block := member.read(limits.CHUNK_BYTES):
                digest.update(block)
            self._check_digest(name, digest.hexdigest())

    def _check_digest(self, name: str, digest: str) -> None:
        if digest != self.digests[name]:
            raise ValueError(f"{name} does not match its SHA-256 digest in the manifest")

    def _read_unverified(self, name: str, max_bytes: int) -> bytes:
        with self._open_member(name, max_bytes) as member:
            return member.read(self._archive.getinfo(name).file_size)

    def _open_member(self, name: str, max_bytes: int) -> IO[bytes]:
        entry = self._archive.getinfo(name)
        if entry.file_size > max_bytes:
            raise ValueError(
                f"{name} has {entry.file_size:,} bytes, over the limit of "
                f"{max_bytes // limits.MIB} MiB"
            )
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} has the unsupported compression method {entry.compress_type}")
        return self._archive.open(entry)


class ArchiveWriter(Generic[ManifestT]):
    """A deterministic writer: equal members and manifests give equal bytes.

    `file` need not be seekable.
    """

    def __init__(self, archive_format: ArchiveFormat[ManifestT], file: IO[bytes]) -> None:
        self._format, self._archive = archive_format, zipfile.ZipFile(file, "w")
        self.digests: dict[str, str] = {}

    def add_member(self, name: str, data: bytes) -> None:
        """Write an uncompressed member, and record its SHA-256."""
        self.digests[name] = hashlib.sha256(data).hexdigest()
        self._archive.writestr(zipfile.ZipInfo(name), data)

    def finish(self, manifest: ManifestT, comment: bytes = b"") -> None:
        """Write the manifest and close the archive. `comment` becomes the file's last bytes.

        The format version is the latest, unless `manifest` has its own `format`.
        """
        fields = {"kind": self._format.kind, "format": self._format.version}
        fields |= msgspec.to_builtins(manifest) | {"sha256": self.digests}
        manifest_json = msgspec.json.format(msgspec.json.encode(fields))
        self._archive.writestr(zipfile.ZipInfo(_MANIFEST_NAME), manifest_json)
        self._archive.comment = comment
        self._archive.close()

    def __enter__(self) -> "ArchiveWriter[ManifestT]":
        return self

    def __exit__(self, *_: object) -> None:
        # Otherwise `ZipFile.__del__` writes a central directory to an unfinished archive.
        self._archive.fp = None
