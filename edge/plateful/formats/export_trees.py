"""An export tree: class directories that several devices share, with a manifest for each device.

A file belongs to every device whose manifest lists it, and is removed when none does.
docs/formats.md specifies the manifest; the fields of the dataclasses here are its JSON keys.
"""

import hashlib
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from plateful.domain import names
from plateful.domain.catalog import SampleSource, TrayBox
from plateful.errors import BadPack, NewerFormat
from plateful.formats.packs import (
    PackedBox,
    PackedImage,
    PackSource,
    UnixSeconds,
    build_packed_image,
)
from plateful.imaging.tray_annotations import embed_annotations
from plateful.system import files
from plateful.v1.technician_pb2 import LearnRequest

MANIFEST_SUFFIX = ".manifest.json"
_ID_LENGTH = 12
_MANIFEST_GLOB = f"[!.]*-{'[0-9a-f]' * _ID_LENGTH}{MANIFEST_SUFFIX}"
_FORMAT = 1
_STAGING_DIRECTORY_NAME = ".plateful-staging"
_IMAGE_PATTERN = r"\A[^/.\x00][^/\x00]*/[0-9a-f]{16}\.jpg\Z"
_ImagePath = Annotated[str, msgspec.Meta(pattern=_IMAGE_PATTERN)]
"""A class directory and a file name. The pattern keeps a removal inside the tree."""
_HexDigest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]


@dataclass(frozen=True)
class ExportedImage:
    """One sample of a device."""

    file: _ImagePath
    sha256: _HexDigest
    """That of the stored JPEG, without the comment that holds a tray's boxes."""
    label: str
    class_id: str = ""
    name: str = ""
    time: UnixSeconds | None = None
    source: SampleSource | None = None
    unreviewed: bool = False
    boxes: tuple[PackedBox, ...] = ()

    @classmethod
    def from_packed(
        cls, packed: PackedImage, file: str, jpeg: bytes, label: str, class_id: str
    ) -> "ExportedImage":
        details = packed.name, packed.time, packed.source, packed.unreviewed, packed.boxes
        return cls(file, hashlib.sha256(jpeg).hexdigest(), label, class_id, *details)


@dataclass(frozen=True)
class ExportManifest:
    """One device's files in a tree."""

    source: PackSource
    images: list[ExportedImage]
    stale_files: tuple[_ImagePath, ...] = ()
    """The files that an interrupted export had yet to remove."""
    format: int = _FORMAT


@dataclass(frozen=True)
class ExportSummary:
    """What an export changed in a tree."""

    sample_counts: dict[str, int]
    """By label."""
    removed_count: int
    unlisted_count: int
    """The files of an export with no manifest, which remain because their device is unknown."""


def read_manifests(root: Path) -> dict[Path, ExportManifest]:
    """Return the manifests in the directory `root` by path. Raise `BadPack` if one is corrupt."""
    return {path: _read_manifest(path) for path in sorted(root.glob(_MANIFEST_GLOB))}


def _read_manifest(path: Path) -> ExportManifest:
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict[str, object])
        if isinstance(version := content.get("format"), int) and version > _FORMAT:
            raise NewerFormat(f"{path} has format {version}; expected at most {_FORMAT}")
        return msgspec.convert(content, ExportManifest)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadPack(
            f"{path} is not a usable export manifest ({error}); export into a new directory"
        ) from None


def get_image_path(root: Path, file: str) -> Path:
    """Return the path of a manifest's `file`, whose name is in UTF-8 under every locale."""
    return root / os.fsdecode(file.encode())


def update_tree(
    root: Path, messages: Iterable[LearnRequest], is_partial: bool, address: str
) -> ExportSummary:
    """Make one device's files in `root` match its export `messages`, which include the catalog.

    If the export `is_partial`, the device's other classes remain. `address` identifies a device
    that sends no id. An interrupted stream changes nothing.
    """
    with files.translate_write_errors(root), _open_staging_directory(root) as staging_directory:
        manifests = read_manifests(root)
        manifest, class_keys = _stage_images(root, staging_directory, messages, address)
        exported, path = manifest.images, root / _get_manifest_name(manifest.source)
        is_first_export = path not in manifests
        previous = manifests.pop(path, ExportManifest(manifest.source, []))
        if is_partial:
            unselected = _select_other_classes(previous.images, exported, class_keys)
            manifest = replace(manifest, images=exported + unselected)
        listed = {image.file for m in (manifest, *manifests.values()) for image in m.images}
        obsolete = {*previous.stale_files, *(image.file for image in previous.images)} - listed
        unlisted = set(_list_image_files(root)) - listed - obsolete
        moved = _find_moved_files(root, unlisted, exported) if is_first_export else set()
        stale_files = tuple(sorted(obsolete | moved))

        _write_manifest(path, replace(manifest, stale_files=stale_files))
        for staged_directory in staging_directory.glob("*"):
            files.create_directory(target_directory := root / staged_directory.name, 0o700)
            for staged_path in sorted(staged_directory.iterdir()):
                staged_path.replace(target_directory / staged_path.name)
            files.sync_directory(target_directory)
        removed_count = _remove_files(root, stale_files, listed)
        _write_manifest(path, manifest)
    counts = Counter(image.label for image in exported)
    return ExportSummary(dict(counts), removed_count, len(unlisted - moved))


@contextmanager
def _open_staging_directory(root: Path) -> Iterator[Path]:
    """Wait for other exports into `root`, and yield an empty directory that is deleted on exit."""
    files.create_directory(root, 0o700)
    with files.lock_directory(root):
        shutil.rmtree(directory := root / _STAGING_DIRECTORY_NAME, ignore_errors=True)
        directory.mkdir(0o700, exist_ok=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _stage_images(
    root: Path, staging_directory: Path, messages: Iterable[LearnRequest], address: str
) -> tuple[ExportManifest, set[str]]:
    """Write the files that `root` lacks; return the manifest, and the classes' ids and keys."""
    source, images, class_keys = PackSource(time=int(time.time())), [], set()
    for message in messages:
        if message.HasField("export_source"):
            source = PackSource.from_message(message.export_source)
        if message.label:
            class_keys |= {message.class_id, names.compute_name_key(message.label)} - {""}
        if not message.HasField("photo"):
            continue
        packed, jpeg = build_packed_image("", message), message.photo.encoded
        boxes = [TrayBox(box.box, bytes.fromhex(box.crop_sha256)) for box in packed.boxes]
        content = embed_annotations(jpeg, boxes)
        directory_name = os.fsencode(names.encode_directory_name(message.label)).decode()
        file = f"{directory_name}/{hashlib.sha256(content).hexdigest()[:16]}.jpg"
        if not (path := get_image_path(root, file)).is_file() or path.read_bytes() != content:
            _write_staged_file(get_image_path(staging_directory, file), content)
        images.append(
            ExportedImage.from_packed(packed, file, jpeg, message.label, message.class_id)
        )
    source = replace(source, device_id=source.device_id or address)
    return ExportManifest(source, images), class_keys


def _write_staged_file(path: Path, content: bytes) -> None:
    """Write and flush an owner-only file. Its directory entry need not be durable."""
    path.parent.mkdir(0o700, exist_ok=True)
    path.touch(0o600)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _select_other_classes(
    previous: Sequence[ExportedImage], exported: Sequence[ExportedImage], class_keys: set[str]
) -> list[ExportedImage]:
    """Return the `previous` images whose class is not in `class_keys`, unless they have moved."""
    previous_files = {image.file for image in previous}
    moved_digests = {image.sha256 for image in exported if image.file not in previous_files}
    return [
        image
        for image in previous
        if class_keys.isdisjoint((image.class_id, names.compute_name_key(image.label)))
        and image.sha256 not in moved_digests
    ]


def _find_moved_files(root: Path, unlisted: set[str], exported: list[ExportedImage]) -> set[str]:
    """Return the `unlisted` files that an export with no manifest left under a sample's old label.

    A user's edited file is not one, nor is a copy in a directory that is not one of the classes.
    """
    file_by_name = {Path(image.file).name: image.file for image in exported}
    class_directories = {Path(image.file).parent for image in exported}
    return {
        file
        for file in unlisted
        if (new_file := file_by_name.get(Path(file).name))
        and (Path(file).parent in class_directories or not get_image_path(root, new_file).exists())
        and files.compute_file_sha256(get_image_path(root, file)).startswith(Path(file).stem)
    }


def _get_manifest_name(source: PackSource) -> str:
    """Return a name that differs for devices with one host name, and for renamed clones."""
    digest = hashlib.sha256(f"{source.device_id} {source.device_name}".encode()).hexdigest()
    name = re.sub(r"[^\w-]+", "_", source.device_name, flags=re.ASCII)[:64] or "device"
    return f"{name}-{digest[:_ID_LENGTH]}{MANIFEST_SUFFIX}"


def _write_manifest(path: Path, manifest: ExportManifest) -> None:
    with files.write_file_atomically(path, 0o600) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1))


def _list_image_files(root: Path) -> Iterator[str]:
    """Yield the files below `root` that are named as an export names them."""
    for path in root.glob("*/*.jpg"):
        with suppress(UnicodeError):
            if re.match(_IMAGE_PATTERN, file := os.fsencode(path.relative_to(root)).decode()):
                yield file


def _remove_files(root: Path, stale_files: Iterable[str], listed: Collection[str]) -> int:
    """Remove `stale_files` and the directories that this empties; return the file count."""
    # On a case-insensitive file system, a class's old spelling names the current files too.
    listed_by_key, removed_count = {file.casefold(): file for file in listed}, 0
    for file in stale_files:
        path, alias = get_image_path(root, file), listed_by_key.get(file.casefold())
        with suppress(FileNotFoundError):
            if alias and path.samefile(get_image_path(root, alias)):
                continue
        with suppress(FileNotFoundError):
            path.unlink()
            removed_count += 1
        with suppress(OSError):
            path.parent.rmdir()
    return removed_count
