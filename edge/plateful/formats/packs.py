"""The pack: exported samples, for other devices or the trainer.

A pack has no image embeddings, so it is independent of the model. docs/formats.md specifies
it; the fields of the dataclasses here are its manifest's JSON keys.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec
from google.protobuf.timestamp_pb2 import Timestamp

from plateful import limits
from plateful.domain.attributes import Attributes
from plateful.domain.catalog import SampleSource
from plateful.domain.detections import Box
from plateful.errors import BadPack, BadRequest
from plateful.formats.archives import ArchiveFormat, ArchiveWriter
from plateful.system.files import write_file_atomically
from plateful.v1 import common_pb2
from plateful.v1.technician_pb2 import ExportSource, LearnRequest, SampleBox
from plateful.v1.technician_pb2 import SampleSource as SourceEnum

UnixSeconds = Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_TIME_SECONDS)]
_SOURCE_VALUES: dict[SampleSource | None, SourceEnum.ValueType] = {
    None: SourceEnum.SAMPLE_SOURCE_UNSPECIFIED,
    "taught": SourceEnum.SAMPLE_SOURCE_TAUGHT,
    "corrected": SourceEnum.SAMPLE_SOURCE_CORRECTED,
}
_SOURCE_NAMES = {value: name for name, value in _SOURCE_VALUES.items()}


@dataclass(frozen=True)
class PackedBox:
    """One box of a tray, linked to the image of its crop in the class `class_id`."""

    box: Box
    """As fractions of the image's width and height."""
    crop_sha256: str
    class_id: str = ""
    """Empty if the crop was deleted."""


@dataclass(frozen=True)
class PackedImage:
    """A sample: its archive member (`part`), original file name, provenance and boxes."""

    part: str
    name: str = ""
    time: UnixSeconds | None = None
    source: SampleSource | None = None
    boxes: tuple[PackedBox, ...] = ()
    unreviewed: bool = False


@dataclass(frozen=True)
class PackedClass:
    """A class with its attributes and images. Format 1 has no `id`."""

    label: str
    attributes: Attributes = field(default_factory=Attributes)
    photos: list[PackedImage] = field(default_factory=list)
    id: str = ""
    name_embedding: bytes = b""
    """As in `LearnRequest`."""


@dataclass(frozen=True)
class PackedMenu:
    """A menu. An import does not apply it."""

    name: str
    class_ids: list[str]


@dataclass(frozen=True)
class PackSource:
    """The device that a pack was exported from, and its revision at that time."""

    device_name: str = ""
    revision: int = 0
    time: UnixSeconds = 0
    device_id: str = ""

    @classmethod
    def from_message(cls, message: ExportSource) -> "PackSource":
        return cls(message.device_name, message.revision, message.time.seconds, message.device_id)


@dataclass(frozen=True)
class PackManifest:
    """The content of a pack."""

    classes: list[PackedClass]
    menus: list[PackedMenu] = field(default_factory=list)
    source: PackSource | None = None
    default_menu: str = ""
    removed_classes: dict[str, str] = field(default_factory=dict)
    """As in `Manifest`. Only a sync reads this, `default_menu` and `catalog_version`."""
    catalog_version: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0
    """Positive in a signed catalog file."""

    def __post_init__(self) -> None:
        if not self.classes:
            raise BadRequest("there are no classes, so there is nothing to export or import")
        entry_count = sum(len(packed.photos) or 1 for packed in self.classes)
        if entry_count > limits.MAX_LEARN_IMAGES:
            raise BadRequest(
                f"expected at most {limits.MAX_LEARN_IMAGES} images and empty classes in a pack, "
                f"got {entry_count}"
            )


PACK_FORMAT = ArchiveFormat("lesson pack", 2, PackManifest, BadPack)


def write_pack(path: str | os.PathLike[str], messages: Iterable[LearnRequest]) -> dict[str, int]:
    """Write an export's `messages` to an owner-only pack, and return the sample count by label."""
    classes: dict[str, PackedClass] = {}
    menus, source, header = [], None, ExportSource()
    with (
        write_file_atomically(Path(path), 0o600) as file,
        ArchiveWriter(PACK_FORMAT, file) as writer,
    ):
        for message in messages:
            if message.HasField("export_source"):
                header = message.export_source
                source = PackSource.from_message(header)
            if message.HasField("menu"):
                menus.append(PackedMenu(message.menu.name, list(message.menu.class_ids)))
            if message.label and message.label not in classes:
                attributes = Attributes.from_message(message.attributes)
                classes[message.label] = PackedClass(
                    message.label,
                    attributes,
                    id=message.class_id,
                    name_embedding=message.name_embedding,
                )
            if message.label and message.HasField("photo"):
                writer.add_member(
                    part := f"photos/{len(writer.digests)}.jpg", message.photo.encoded
                )
                classes[message.label].photos.append(build_packed_image(part, message))
        removed_classes = dict(sorted(header.removed_classes.items()))
        writer.finish(
            PackManifest(
                list(classes.values()), menus, source, header.default_menu, removed_classes
            )
        )
    return {label: len(packed.photos) for label, packed in classes.items()}


def build_packed_image(part: str, message: LearnRequest) -> PackedImage:
    """Return the entry of the sample in `message`, whose image is in the member `part`."""
    return PackedImage(
        part,
        Path(message.name).name,
        message.time.seconds if message.HasField("time") else None,
        _SOURCE_NAMES.get(message.source),
        tuple(
            PackedBox((box.left, box.top, box.right, box.bottom), box.crop_sha256, box.class_id)
            for box in message.boxes
        ),
        message.unreviewed,
    )


def read_pack(path: str | os.PathLike[str]) -> Iterator[LearnRequest]:
    """Yield a request for each image and each empty class. A class's first has its attributes."""
    with PACK_FORMAT.open_reader(Path(path)) as pack:
        for packed in pack.manifest.classes:
            attributes: common_pb2.Attributes | None
            attributes = replace(packed.attributes, pinned_price="").to_message()
            if not packed.photos:
                yield LearnRequest(
                    label=packed.label,
                    class_id=packed.id,
                    attributes=attributes,
                    name_embedding=packed.name_embedding,
                )
            for entry in packed.photos:
                jpeg = pack.read_member(entry.part, limits.MAX_IMAGE_BYTES)
                yield LearnRequest(
                    photo=common_pb2.Photo(encoded=jpeg),
                    label=packed.label,
                    class_id=packed.id,
                    attributes=attributes,
                    name_embedding=packed.name_embedding if attributes else b"",
                    name=entry.name[-limits.MAX_IMAGE_NAME_LENGTH :],
                    time=None if entry.time is None else Timestamp(seconds=entry.time),
                    source=_SOURCE_VALUES[entry.source],
                    boxes=map(_build_box_message, entry.boxes),
                    unreviewed=entry.unreviewed,
                )
                attributes = None


def _build_box_message(packed: PackedBox) -> SampleBox:
    left, top, right, bottom = packed.box
    return SampleBox(
        left=left,
        top=top,
        right=right,
        bottom=bottom,
        crop_sha256=packed.crop_sha256,
        class_id=packed.class_id,
    )
