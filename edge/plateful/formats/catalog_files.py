"""A pack as a catalog: its `Manifest`, its images by digest, and the version that is signed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec

from plateful import limits
from plateful.domain.catalog_manifest import (
    Manifest,
    ManifestClass,
    ManifestMenu,
    ManifestSample,
    decode_json,
    remove_site_attributes,
)
from plateful.formats.archives import ArchiveReader, ArchiveWriter
from plateful.formats.packs import (
    PACK_FORMAT,
    PackedBox,
    PackedClass,
    PackedImage,
    PackedMenu,
    PackManifest,
)


class CatalogFile:
    """An open pack, without its unreviewed samples. Thread-safe."""

    def __init__(self, reader: ArchiveReader[PackManifest]) -> None:
        self._reader, pack = reader, reader.manifest
        self._member_names = {digest: name for name, digest in reader.digests.items()}
        self.version = pack.catalog_version
        if not all(packed.id for packed in pack.classes):
            raise ValueError(
                "its classes have no ids; import it into a device, and export it again"
            )
        manifest = Manifest(
            tuple(map(self._build_class, pack.classes)),
            tuple(ManifestMenu(menu.name, tuple(menu.class_ids)) for menu in pack.menus),
            pack.default_menu,
            pack.removed_classes,
        )
        self.manifest = decode_json(msgspec.json.encode(manifest), Manifest)  # Checks each field.
        self.manifest.validate()

    def _build_class(self, packed: PackedClass) -> ManifestClass:
        samples = tuple(
            ManifestSample(
                self._reader.digests[image.part],
                tuple((box.box, box.crop_sha256) for box in image.boxes),
                image.name[-limits.MAX_IMAGE_NAME_LENGTH :],
                image.time,
                image.source,
            )
            for image in packed.photos
            if not image.unreviewed
        )
        attributes = remove_site_attributes(packed.attributes)
        return ManifestClass(packed.id, packed.label, attributes, samples, packed.name_embedding)

    def read_image(self, digest: str) -> bytes:
        """Return the verified JPEG with the SHA-256 `digest`."""
        return self._reader.read_member(self._member_names.get(digest, ""), limits.MAX_IMAGE_BYTES)


@contextmanager
def open_catalog_file(path: Path) -> Iterator[CatalogFile]:
    """Yield the catalog in the pack at `path`, or raise `BadPack`. No signature is verified."""
    with PACK_FORMAT.open_reader(path) as reader:
        with PACK_FORMAT.translate_errors(path):
            catalog_file = CatalogFile(reader)
        yield catalog_file


def write_catalog_file(
    file: IO[bytes],
    manifest: Manifest,
    read_image: Callable[[str], bytes],
    version: int = 0,
    comment: bytes = b"",
) -> None:
    """Write `manifest` and its images to `file` as a pack, which ends with `comment`."""
    class_ids = {sample.sha256: entry.id for entry in manifest.classes for sample in entry.samples}

    def build_image(sample: ManifestSample) -> PackedImage:
        boxes = tuple(PackedBox(box, crop, class_ids.get(crop, "")) for box, crop in sample.boxes)
        part = f"photos/{sample.sha256}.jpg"
        return PackedImage(part, Path(sample.name).name, sample.time, sample.source, boxes)

    pack = PackManifest(
        [
            PackedClass(
                c.label, c.attributes, list(map(build_image, c.samples)), c.id, c.name_embedding
            )
            for c in manifest.classes
        ],
        [PackedMenu(menu.name, list(menu.class_ids)) for menu in manifest.menus],
        default_menu=manifest.default_menu,
        removed_classes=manifest.removed_classes,
        catalog_version=version,
    )
    with ArchiveWriter(PACK_FORMAT, file) as writer:
        for digest in class_ids:
            writer.add_member(f"photos/{digest}.jpg", read_image(digest))
        writer.finish(pack, comment)
